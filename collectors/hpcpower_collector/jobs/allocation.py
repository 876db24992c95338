"""Which CPUs and GPUs each job holds."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from hpcpower_collector.config import Config
from hpcpower_collector.jobs.tracker import Job
from hpcpower_collector.sensors.base import Gpu
from hpcpower_collector.system import text_or_empty


class Cpus:
    def __init__(self, config: Config) -> None:
        self._package_of = {
            int(file.parts[-3].removeprefix("cpu")): f"package-{text_or_empty(file)}"
            for file in config.sysfs_root.glob("devices/system/cpu/cpu[0-9]*/topology/physical_package_id")
        }
        self.count = len(self._package_of) or os.cpu_count() or 1
        self._slurm_count = config.cpus

    def shares(self, jobs: Sequence[Job]) -> dict[str, float]:
        """Each job's part of the CPUs. Jobs of unknown size divide what the others leave."""
        known = {job.id: share for job in jobs if (share := self._share(job)) is not None}
        unknown = [job.id for job in jobs if job.id not in known]
        free = 1 - sum(known.values())
        each = free / len(unknown) if unknown and free > 0 else 1 / self.count
        return known | dict.fromkeys(unknown, each)

    def _share(self, job: Job) -> float | None:
        if job.frozen_now:
            return 0.0  # its CPUs are lent to the job that preempted it
        allocated = job.notice.cpus if job.notice else None
        if job.cpus and not (allocated and self._slurm_count):
            return min(1.0, len(job.cpus) / self.count)
        return min(1.0, allocated / (self._slurm_count or self.count)) if allocated else None

    def sole_packages(self, jobs: Sequence[Job], packages: set[str]) -> dict[str, set[str]]:
        """The packages that each job has to itself. A job that is not confined may be on any."""
        used = {}
        for job in jobs:
            known = job.cpus and job.cpus <= self._package_of.keys()
            used[job.id] = {self._package_of[cpu] for cpu in job.cpus} & packages if known else packages
        users = Counter(package for held in used.values() for package in held)
        return {job_id: {package for package in held if users[package] == 1} for job_id, held in used.items()}


def named_gpus(jobs: Sequence[Job], gpus: Mapping[str, Gpu]) -> dict[str, dict[str, float]]:
    """By the prolog's word: for each GPU, the part of it that each job was given."""
    units = [(name, uuid, 1 / (len(gpu.slices) or 1)) for uuid, gpu in gpus.items() for name in gpu.slices or (uuid,)]
    by_name = {key: unit[1:] for number, unit in enumerate(units) for key in (str(number), unit[0])}
    numbered = all(gpu.numbered for gpu in gpus.values())
    holders: dict[str, dict[str, float]] = defaultdict(dict)
    for job in jobs:
        names = set(job.notice.gpus if job.notice else ()) & by_name.keys()
        # In an unknown order, numbers tell something only when the job has them all.
        if not numbered and len(names) < len(units):
            names = {name for name in names if not name.isdecimal()}
        for name in names:
            uuid, part = by_name[name]
            holders[uuid][job.id] = holders[uuid].get(job.id, 0) + part
    return holders


def gpu_holders(jobs: Sequence[Job], gpus: Mapping[str, Gpu]) -> dict[str, dict[str, float]]:
    """As named_gpus, but a job whose process was seen on a GPU outranks one that only has its number."""
    named = named_gpus(jobs, gpus)
    holders = {}
    for uuid, gpu in gpus.items():
        seen = {job.id: 1 / (len(gpu.slices) or 1) for job in jobs if uuid in job.seen_on_gpus}
        parts = seen | named[uuid] if gpu.slices else seen or named[uuid]
        total = max(1.0, sum(parts.values()))
        holders[uuid] = {job_id: part / total for job_id, part in parts.items()}
    return holders


def sole_gpus(jobs: Sequence[Job], gpus: Mapping[str, Gpu]) -> dict[str, set[str]]:
    """The whole GPUs that each job holds and no other has any claim to."""
    named = named_gpus(jobs, gpus)
    held: dict[str, set[str]] = {job.id: set() for job in jobs}
    for uuid, gpu in gpus.items():
        claims = named[uuid].keys() | {job.id for job in jobs if uuid in job.seen_on_gpus}
        if len(claims) == 1 and not gpu.slices:
            held[claims.pop()].add(uuid)
    return held
