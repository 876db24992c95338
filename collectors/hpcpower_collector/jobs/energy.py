"""Each PBS job's energy on this node so far, in ID.energy beside its notice, where the hook reads it."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from hpcpower_collector.system import text_or_empty
from hpcpower_proto.v1 import telemetry_pb2 as pb


class EnergyNotes:
    """A file holds joules, and the seconds that they cover. The totals live there, so they outlast a restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, samples: Iterable[pb.NodeSample]) -> None:
        for sample in samples:
            for job in sample.jobs if sample.scope == pb.POWER_SCOPE_NODE else ():
                # Only PBS's ids have a run number; Slurm gathers its own energy.
                if "-" in job.job_id:
                    with contextlib.suppress(OSError, ValueError):
                        self._add(self._folder / f"{job.job_id}.energy", job)

    def _add(self, path: Path, job: pb.JobSample) -> None:
        if job.last:
            path.unlink(missing_ok=True)
            return
        joules, seconds = map(float, text_or_empty(path).split() or (0, 0))
        # Once a job has been held back its mean is no label, which negative seconds say from then on.
        seconds = -1 if job.capped or job.frozen or seconds < 0 else seconds + job.present_s
        draft = path.with_suffix(".tally")
        draft.write_text(f"{joules + job.power_w * job.present_s:.3f} {seconds:.3f}\n")
        draft.replace(path)
