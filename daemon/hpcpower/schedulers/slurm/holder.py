"""The holder: one idle job whose licences are the watts that no other job may have.

A standing licence reservation would be simpler, but backfill cannot plan around one, so large jobs starve.
"""

import contextlib
import time
from collections.abc import Mapping, Sequence

from hpcpower.domain.queue import Holder
from hpcpower.schedulers.commands import RefusedError, Runner
from hpcpower.schedulers.slurm.queue import HOLDER_NAME
from hpcpower.schedulers.slurm.text import write_licences

START_WAIT_S = 3


def hold(run: Runner, partition: str, holders: Sequence[Holder], licences: Mapping[str, int]) -> list[Holder]:
    if not licences:
        _cancel(run, holders)
        return []
    holder, *spare = sorted(holders, key=lambda each: (not each.running, int(each.job_id))) or [_start(run, partition)]
    if holder.running and holder.licences != licences:
        # Slurm lets a running job's count go above what is free, and an administrator pass the partition's limit.
        limit = [] if holder.licences else ["timelimit=UNLIMITED"]
        run(["scontrol", "update", f"jobid={holder.job_id}", f"licenses={write_licences(licences)}", *limit])
    _cancel(run, spare)
    return [holder._replace(licences=licences) if holder.running else holder]


def _cancel(run: Runner, holders: Sequence[Holder]) -> None:
    if holders:
        run(["scancel", *(holder.job_id for holder in holders)])


def _start(run: Runner, partition: str) -> Holder:
    """It asks for no licence, so that it starts even when all are taken."""
    submitted = run(
        [
            *("sbatch", "--parsable", f"--job-name={HOLDER_NAME}", f"--partition={partition}", "--priority=TOP"),
            *("--ntasks=1", "--mem=16M", "--no-requeue", "--export=NIL", "--chdir=/", "--output=/dev/null"),
            "--wrap=exec /bin/sleep 2147483647",
        ]
    )
    job_id = submitted.strip().partition(";")[0]
    deadline_s = time.monotonic() + START_WAIT_S
    while time.monotonic() < deadline_s:
        with contextlib.suppress(RefusedError):
            if run(["squeue", "--all", "--noheader", f"--jobs={job_id}", "--format=%T"]).strip() == "RUNNING":
                return Holder(job_id, True, {})
        time.sleep(0.25)
    return Holder(job_id, False, {})
