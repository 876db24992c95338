"""Finished runs from sacct, a short interval at a time."""

from hpcpower.domain.job import Job
from hpcpower.domain.queue import Accounted
from hpcpower.formats.slurm_fields import expand_nodes
from hpcpower.schedulers.commands import Runner
from hpcpower.schedulers.slurm.queue import HOLDER_NAME
from hpcpower.schedulers.slurm.text import new_delimiter, utc


class AccountingReader:
    """An interval hides the neighbours that left a long job's nodes before it, so they are remembered here."""

    def __init__(self, run: Runner) -> None:
        self._run = run
        self._known_since_s: int | None = None
        self._last_seen: list[Job] = []
        self._busy_until_s: dict[str, int] = {}  # by node, of the runs that are no longer shown

    def read(self, since_s: int, until_s: int) -> list[Accounted]:
        from hpcpower.formats.sacct import SACCT_FIELDS, parse_sacct

        mark = new_delimiter()
        text = self._run(
            [
                *("sacct", "--allusers", "--duplicates", "--local", "--parsable2", f"--delimiter={mark}"),
                # Those that ran at any time in the interval: without this, the whole queue comes too.
                *("--state=RUNNING", f"--starttime={utc(since_s)}", f"--endtime={utc(until_s)}"),
                f"--format={','.join(SACCT_FIELDS)}",
            ]
        )
        runs = parse_sacct(text.encode(errors="surrogateescape").decode(errors="replace"), mark)
        if self._known_since_s is None:
            self._known_since_s = since_s
        shown = {run.job.key for run in runs}
        for job in self._last_seen:
            if job.key not in shown:
                for node in expand_nodes(job.node_list):
                    self._busy_until_s[node] = max(self._busy_until_s.get(node, 0), job.end_s or 0)
        self._last_seen = [run.job for run in runs]
        return [
            self._judged(run.job, run.energy_j, " ".join(run.comments), self._known_since_s)
            for run in runs
            if run.job.request.name != HOLDER_NAME and (run.job.end_s or 0) <= until_s
        ]

    def _judged(self, job: Job, energy_j: float | None, comment: str, known_since_s: int) -> Accounted:
        start_s = job.start_s or 0
        if job.label is None or any(self._busy_until_s.get(node, 0) > start_s for node in expand_nodes(job.node_list)):
            return Accounted(job._replace(label=None), None, comment)
        return Accounted(job, energy_j, comment, may_have_shared=start_s < known_since_s)
