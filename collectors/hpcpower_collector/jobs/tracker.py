"""A job is here from its prolog or its first cgroup, until its epilog or, with no notices, its cgroup's removal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hpcpower_collector.config import Config
from hpcpower_collector.jobs.cgroups import Cgroups, JobCgroup
from hpcpower_collector.jobs.notices import Notice, Notices
from hpcpower_collector.jobs.usage import JobUsage, Usage

# A job has no cgroup between steps, but after this long the likelier story is an epilog that never ran.
ORPHAN_S = 900.0
_RECHECK_S = 10.0
_LEAST_PRESENCE_S = 0.001


@dataclass
class Job:
    id: str
    start_s: float
    meter: JobUsage
    notice: Notice | None = None
    cgroup: JobCgroup | None = None
    end_s: float | None = None
    cpus: frozenset[int] = frozenset()  # empty when it is not confined
    usage: Usage = field(default_factory=Usage)
    frozen: bool = False  # at either end of the last interval
    frozen_now: bool = False
    seen_on_gpus: set[str] = field(default_factory=set)

    def present_s(self, start_s: float, end_s: float) -> float:
        return max(0.0, min(end_s, end_s if self.end_s is None else self.end_s) - max(start_s, self.start_s))


class Tracker:
    def __init__(self, config: Config, notice_folder: Path) -> None:
        self.jobs: dict[str, Job] = {}
        self.cgroups = Cgroups(config.cgroup_root, config.proc_root, config.node)
        self._proc_root = config.proc_root
        self._notices = Notices(notice_folder)
        self._scanned_s: float | None = None
        self._recheck_at_s = 0.0
        self._without_cgroup_since_s: dict[str, float] = {}
        self._leftovers: set[str] = set()  # cgroups that outlive their job's epilog

    def scan(self, now_s: float) -> bool:
        """Whether a job came or went. One that went stays in `jobs`, with its end, until the next scan."""
        self.jobs = {job_id: job for job_id, job in self.jobs.items() if job.end_s is None}
        ended = self._notices.refresh()
        started = self._notices.started
        cgroups = self.cgroups.scan({notice.cgroup: job_id for job_id, notice in started.items() if notice.cgroup})
        # One that the collector already closed, or that ended while it was down, has nothing to measure.
        closed = self._leftovers & ended.keys()
        self._leftovers = ((self._leftovers | ended.keys()) & cgroups.keys()) - started.keys()
        here = self._here(cgroups, now_s)
        brief = {job_id for job_id, notice in ended.items() if notice.started_s and self._scanned_s is not None}
        arrived = (here - ended.keys() | brief - closed) - self.jobs.keys()
        for job_id in sorted(arrived):
            self._arrive(job_id, ended.get(job_id) or started.get(job_id), now_s)
        left = self.jobs.keys() - here | self.jobs.keys() & ended.keys()
        for job_id, job in self.jobs.items():
            job.cgroup = cgroups.get(job_id)
            job.notice = job.notice or started.get(job_id)
            if job_id in left:
                end_s = self._within_scan(ended[job_id].ended_s if job_id in ended else None, now_s)
                job.end_s = max(end_s, max(job.start_s, self._scanned_s or 0) + _LEAST_PRESENCE_S)
        self._scanned_s = now_s
        return bool(arrived or left)

    def measure(self, now_s: float) -> None:
        for job in self.jobs.values():
            was_frozen = job.frozen_now
            if job.cgroup:
                job.usage = job.meter.read(job.cgroup, now_s)
                job.cpus = job.cgroup.cpus() or job.cpus
                job.frozen_now = job.cgroup.frozen()
            else:
                job.usage, job.frozen_now = Usage(), False
            job.frozen = was_frozen or job.frozen_now

    def note_gpu_users(self, uuid: str, pids: Iterable[int]) -> None:
        for pid in pids:
            if job := self.jobs.get(self.cgroups.job_of_process(pid) or ""):
                job.seen_on_gpus.add(uuid)

    def _here(self, cgroups: dict[str, JobCgroup], now_s: float) -> set[str]:
        started = self._notices.started
        since_s = self._without_cgroup_since_s
        waiting = started.keys() - cgroups.keys() if self.cgroups.hierarchy else ()
        self._without_cgroup_since_s = since_s = {job_id: since_s.get(job_id, now_s) for job_id in waiting}
        orphans = {job_id for job_id in waiting if now_s - since_s[job_id] > ORPHAN_S}
        # Slurm sometimes leaves an empty cgroup behind. Looking inside is too costly to repeat for every sample.
        trusted = set(self.jobs)
        if now_s >= self._recheck_at_s:
            trusted, self._recheck_at_s = set(), now_s + _RECHECK_S
        unannounced = cgroups.keys() - started.keys() - self._leftovers
        return started.keys() - orphans | {job for job in unannounced if job in trusted or cgroups[job].populated()}

    def _arrive(self, job_id: str, notice: Notice | None, now_s: float) -> None:
        if self._scanned_s is None:
            self.jobs[job_id] = Job(job_id, now_s, JobUsage(self._proc_root, None), notice)
        else:
            start_s = min(self._within_scan(notice.started_s if notice else None, now_s), now_s - _LEAST_PRESENCE_S)
            self.jobs[job_id] = Job(job_id, start_s, JobUsage(self._proc_root, start_s), notice)

    def _within_scan(self, time_s: float | None, now_s: float) -> float:
        """With no notice to say when, the middle is the best guess."""
        previous_s = now_s if self._scanned_s is None else self._scanned_s
        return (previous_s + now_s) / 2 if time_s is None else min(max(time_s, previous_s), now_s)
