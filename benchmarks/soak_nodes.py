"""Stand-in hardware for the soak: a meter, CPU counters and two GPUs that follow the jobs in a node's cgroups."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.cluster import IDLE_W
from support.nvml import FakeGpus
from support.sysfs import acpi_meter, write

GPUS_RATED_W = 800
GPU_IDLE_W, GPU_LIMIT_W = 20, 400
CPUS, CORE_W = 8, 100


@dataclass
class _Job:
    process: psutil.Process
    power_w: float
    on_gpus: bool
    cpu_s: float = 0.0


class Node:
    def __init__(self, name: str, folder: Path, library: Path) -> None:
        self.sysfs, self._cgroups = folder / "sys", Path(f"/sys/fs/cgroup/freezer/slurm_{name}")
        acpi_meter(self.sysfs, IDLE_W)
        self.gpus = FakeGpus(folder, library, 2)
        self._jobs: dict[str, _Job] = {}
        self.proc, self._cpu_s = write(folder / "proc", {"stat": _node_stat(0)}), 0.0
        for name in ("meminfo", "zoneinfo", "diskstats", "net"):
            (self.proc / name).symlink_to(f"/proc/{name}")
        for cpu in range(CPUS):
            write(self.sysfs / f"devices/system/cpu/cpu{cpu}/topology", {"physical_package_id": 0})

    @property
    def capped(self) -> bool:
        return any(limit_w != GPU_LIMIT_W for limit_w in self.gpus.limits_w())

    def advance(self, seconds: float) -> float:
        """Returns the node's watts."""
        self._find_jobs()
        cpus_w = self._use_cpus(seconds)
        wanted_w = sum(job.power_w for job in self._jobs.values() if job.on_gpus) / len(self.gpus.cards)
        for card in self.gpus.cards:
            card.power_mw, card.util_pct = min(int(1000 * (GPU_IDLE_W + wanted_w)), card.limit_mw), 100 * (wanted_w > 0)
        self.gpus.advance(seconds)
        node_w = IDLE_W + cpus_w + sum(card.power_mw / 1000 - GPU_IDLE_W for card in self.gpus.cards)
        acpi_meter(self.sysfs, node_w)
        return node_w

    def _use_cpus(self, seconds: float) -> float:
        """The counters by which a collector divides the meter's watts. Returns those of the CPUs."""
        jobs = [job for job in self._jobs.values() if not job.on_gpus]
        for job in jobs:
            job.cpu_s += seconds * job.power_w / CORE_W
            fields = [0] * 11 + [_ticks(job.cpu_s)] + [0] * 10
            write(self.proc / str(job.process.pid), {"stat": f"1 (sleep) {' '.join(map(str, fields))}"})
        cpus_w = sum(job.power_w for job in jobs)
        self._cpu_s += seconds * cpus_w / CORE_W
        write(self.proc, {"stat": _node_stat(self._cpu_s)})
        return cpus_w

    def _find_jobs(self) -> None:
        """A job draws while its `sleep` lives."""
        for name in [name for name, job in self._jobs.items() if not job.process.is_running()]:
            shutil.rmtree(self.proc / str(self._jobs.pop(name).process.pid), ignore_errors=True)
        with contextlib.suppress(OSError):
            for job in list(self._cgroups.glob("uid_*/job_*")):
                if job.name not in self._jobs:
                    self._adopt(job)

    def _adopt(self, job: Path) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            for pid in (pid for step in job.glob("step_*/cgroup.procs") for pid in step.read_text().split()):
                process = psutil.Process(int(pid))
                if process.name() == "sleep" and "SOAK_W" in (env := process.environ()):
                    self._jobs[job.name] = _Job(process, float(env["SOAK_W"]), "SOAK_GPUS" in env)


def _ticks(cpu_s: float) -> int:
    return round(cpu_s * os.sysconf("SC_CLK_TCK"))


def _node_stat(cpu_s: float) -> str:
    return f"cpu {_ticks(cpu_s)}" + " 0" * 9
