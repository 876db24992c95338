"""Stand-in hardware for the soak: a meter and two GPUs that draw what the jobs in the node's real cgroups say."""

import contextlib
from pathlib import Path

import psutil

from support.cluster import IDLE_W
from support.nvml import FakeGpus
from support.sysfs import acpi_meter

GPUS_RATED_W = 800
GPU_IDLE_W, GPU_LIMIT_W = 20, 400


class Node:
    def __init__(self, name: str, folder: Path, library: Path) -> None:
        self.sysfs, self._cgroups = folder / "sys", Path(f"/sys/fs/cgroup/freezer/slurm_{name}")
        acpi_meter(self.sysfs, IDLE_W)
        self.gpus = FakeGpus(folder, library, 2)
        self._jobs: dict[str, tuple[psutil.Process, float, bool]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def capped(self) -> bool:
        return any(limit_w != GPU_LIMIT_W for limit_w in self.gpus.limits_w())

    def advance(self, seconds: float) -> float:
        """Returns the node's watts."""
        self._find_jobs()
        cpus_w = sum(job_w for _, job_w, on_gpus in self._jobs.values() if not on_gpus)
        wanted_w = sum(job_w for _, job_w, on_gpus in self._jobs.values() if on_gpus) / len(self.gpus.cards)
        for card in self.gpus.cards:
            card.power_mw, card.util_pct = min(int(1000 * (GPU_IDLE_W + wanted_w)), card.limit_mw), 100 * (wanted_w > 0)
        self.gpus.advance(seconds)
        node_w = IDLE_W + cpus_w + sum(card.power_mw / 1000 - GPU_IDLE_W for card in self.gpus.cards)
        acpi_meter(self.sysfs, node_w)
        return node_w

    def _find_jobs(self) -> None:
        """A job draws while its `sleep` lives."""
        self._jobs = {name: job for name, job in self._jobs.items() if job[0].is_running()}
        with contextlib.suppress(OSError):
            for job in list(self._cgroups.glob("uid_*/job_*")):
                if job.name not in self._jobs:
                    self._adopt(job)

    def _adopt(self, job: Path) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            for pid in (pid for step in job.glob("step_*/cgroup.procs") for pid in step.read_text().split()):
                process = psutil.Process(int(pid))
                if process.name() == "sleep" and "SOAK_W" in (env := process.environ()):
                    self._jobs[job.name] = (process, float(env["SOAK_W"]), "SOAK_GPUS" in env)
