"""The job cgroups of Slurm and of PBS's cgroups hook.

v1: CONTROLLER/slurm[_NODE]/uid_U/job_J/step_S
v2: system.slice/[NODE_]slurmstepd.scope/job_J/step_S/{slurm,user}, with an opaque id (SLUID) for job_J from 26.05
PBS: CONTROLLER/pbs_jobs.service/jobid/J.SERVER
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hpcpower_collector.system import names_in, number_or_none, text_or_empty

_V1_CONTROLLERS = ("freezer", "cpuset", "cpuacct", "memory", "devices")
_PBS_BASE = "pbs_jobs.service/jobid"
_JOB = re.compile(r"job_([0-9]+)")
_SLUID = re.compile(r"s[0-9A-Z]{13}")
_MEMORY = re.compile(r"^(?:anon|shmem) (\d+)", re.MULTILINE)
_V1_MEMORY = re.compile(r"^total_(?:rss|shmem) (\d+)", re.MULTILINE)


def parse_cpu_list(text: str) -> frozenset[int]:
    spans = re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    return frozenset(cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1))


class JobCgroup(NamedTuple):
    root: str
    path: str  # below the root, or below each v1 controller
    controller: str  # the v1 controller that it was found in; empty for v2

    def cpu_s(self) -> float | None:
        if self.controller:
            return number_or_none(f"{self._folder('cpuacct')}/cpuacct.usage", 1e-9)
        match = re.search(r"usage_usec (\d+)", self._read("cpu", "stat"))
        return int(match[1]) / 1e6 if match else None

    def memory_bytes(self) -> int | None:
        """Without the page cache, which says little about the job."""
        sizes = (_V1_MEMORY if self.controller else _MEMORY).findall(self._read("memory", "stat"))
        return sum(map(int, sizes)) if sizes else None

    def io_bytes(self) -> tuple[int, int] | None:
        """Read and written. Slurm turns the io controller on only where the site asks for it."""
        pairs = [] if self.controller else re.findall(r"rbytes=(\d+) wbytes=(\d+)", self._read("io", "stat"))
        return (sum(int(pair[0]) for pair in pairs), sum(int(pair[1]) for pair in pairs)) if pairs else None

    def cpus(self) -> frozenset[int]:
        return parse_cpu_list(self._read("cpuset", "cpus"))

    def frozen(self) -> bool:
        """Slurm suspends a job by freezing its steps."""
        folder = self._folder("freezer")
        steps = [f"{folder}/{name}" for name in names_in(folder) if name.startswith("step_")]
        if self.controller:
            return any(text_or_empty(f"{step}/freezer.state").startswith("F") for step in steps)
        return any("frozen 1" in text_or_empty(f"{step}/user/cgroup.events") for step in steps)

    def populated(self) -> bool:
        if self.controller:
            return any(self.pids())
        return "populated 0" not in self._read("cgroup", "events")

    def pids(self) -> Iterator[int]:
        folders = [self._folder(self.controller)]
        while folders:
            folder = folders.pop()
            yield from map(int, text_or_empty(f"{folder}/cgroup.procs").split())
            try:
                if os.stat(folder).st_nlink != 2:  # noqa: PTH116 - two links mean no subfolder, so nothing to list
                    folders += [entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]
            except OSError:
                continue  # the step has just ended

    def _folder(self, controller: str) -> str:
        return f"{self.root}/{controller}/{self.path}" if self.controller else f"{self.root}/{self.path}"

    def _read(self, controller: str, name: str) -> str:
        return text_or_empty(f"{self._folder(controller)}/{controller}.{name}")


class Cgroups:
    def __init__(self, root: Path, proc_root: Path, node: str) -> None:
        self._root = str(root)
        self._proc_root = proc_root
        # Builds that allow several slurmd on a host, as Debian's does, put the node's name in the path.
        self._scopes = f"{node}_slurmstepd.scope", "slurmstepd.scope"
        self._usual_places = [
            candidate
            for scope, slurm in zip(self._scopes, (f"slurm_{node}", "slurm"), strict=True)
            for candidate in (("", f"system.slice/{scope}"), *((name, slurm) for name in _V1_CONTROLLERS))
        ] + [(name, _PBS_BASE) for name in ("cpuacct", "cpuset", "memory")]
        self._known: dict[str, tuple[str, JobCgroup]] = {}
        self.hierarchy = ""  # where jobs are found, once Slurm has made it

    def scan(self, job_of_name: Mapping[str, str]) -> dict[str, JobCgroup]:
        controller, paths = self._paths()
        known, self._known = self._known, {}
        for path in paths:
            if path in known:
                self._known[path] = known[path]
            elif job_id := self._job_id(path, job_of_name):
                self._known[path] = job_id, JobCgroup(self._root, path, controller)
        return dict(self._known.values())

    def job_of_process(self, pid: int) -> str | None:
        text = text_or_empty(f"{self._proc_root}/{pid}/cgroup")
        text = text.replace("\n", "/") + "/"
        return next((job_id for path, (job_id, _) in self._known.items() if f":/{path}/" in text), None)

    def _places(self) -> Iterator[tuple[str, str]]:
        yield from self._usual_places
        # From 25.11, CgroupSlice in cgroup.conf can name another slice.
        for name in names_in(self._root):
            if name.endswith(".slice"):
                yield from (("", f"{name}/{scope}") for scope in self._scopes)

    def _paths(self) -> tuple[str, list[str]]:
        for controller, base in self._places():
            top = f"{self._root}/{controller}" if controller else self._root
            if names := names_in(f"{top}/{base}"):
                self.hierarchy = f"{top}/{base}"
                if base == _PBS_BASE:
                    return controller, [f"{base}/{name}" for name in names if name[0].isdigit()]
                if not controller:
                    return "", [f"{base}/{name}" for name in names if "." not in name]
                users = [f"{base}/{name}" for name in names if name.startswith("uid_")]
                return controller, [f"{u}/{name}" for u in users for name in names_in(f"{top}/{u}") if "job_" in name]
        self.hierarchy = ""
        return "", []

    def _job_id(self, path: str, job_of_name: Mapping[str, str]) -> str | None:
        name = path.rpartition("/")[2]
        if match := _JOB.fullmatch(name):
            return match[1]
        if name in job_of_name:
            return job_of_name[name]
        if not _SLUID.fullmatch(name):
            return None
        # Only slurmstepd is in a step's `slurm` cgroup. A user's process could claim any title or environment.
        folder = f"{self._root}/{path}"
        for step in (step for step in names_in(folder) if step.startswith("step_")):
            for pid in text_or_empty(f"{folder}/{step}/slurm/cgroup.procs").split():
                if match := re.match(r"slurmstepd: \[([0-9]+)\.", text_or_empty(f"{self._proc_root}/{pid}/cmdline")):
                    return match[1]
        return None
