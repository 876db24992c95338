"""CPU, memory and I/O, of the node and of one job."""

import os
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil

from hpcpower_collector.jobs.cgroups import JobCgroup
from hpcpower_collector.system import names_in, text_or_empty

_MOST_PROCESSES = 2048
# Without the io controller, I/O comes from walking the job's processes, which costs more than all the rest.
_IO_PERIOD_S = 30.0
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_PROCESS_IO = re.compile(r"\nread_bytes: (\d+)\nwrite_bytes: (\d+)")


class Usage(NamedTuple):
    cpu_cores: float | None = None
    memory_bytes: int | None = None
    read_bytes_per_s: float | None = None
    write_bytes_per_s: float | None = None
    network_bytes_per_s: float | None = None


class Rate:
    def __init__(self, zero_at_s: float | None = None) -> None:
        self._last = None if zero_at_s is None else (0.0, zero_at_s)

    def update(self, total: float | None, now_s: float) -> float | None:
        last, self._last = self._last, None if total is None else (total, now_s)
        if total is None or last is None or total < last[0] or now_s <= last[1]:
            return None
        return (total - last[0]) / (now_s - last[1])


class NodeUsage:
    def __init__(self, sysfs_root: Path) -> None:
        self._block = sysfs_root / "block"
        self._rates = [Rate() for _ in range(4)]
        self.memory_bytes: int = psutil.virtual_memory().total

    def read(self, now_s: float) -> Usage:
        cpu, memory = psutil.cpu_times(), psutil.virtual_memory()
        # Partitions, RAID and LVM devices repeat the traffic of the disks under them.
        whole = {name for name in names_in(self._block) if not name.startswith(("dm-", "md", "loop", "zram"))}
        disks = [disk for name, disk in psutil.disk_io_counters(perdisk=True, nowrap=False).items() if name in whole]
        links = [link for name, link in psutil.net_io_counters(pernic=True, nowrap=False).items() if name != "lo"]
        totals = (
            cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq,
            sum(disk.read_bytes for disk in disks) if disks else None,
            sum(disk.write_bytes for disk in disks) if disks else None,
            sum(link.bytes_recv + link.bytes_sent for link in links),
        )
        cores, *traffic = (rate.update(total, now_s) for rate, total in zip(self._rates, totals, strict=True))
        return Usage(cores, memory.total - memory.available, *traffic)


class JobUsage:
    """From the job's cgroup, or from its processes where Slurm does not use that controller."""

    def __init__(self, proc_root: Path, zero_at_s: float | None) -> None:
        self._proc_root = str(proc_root)
        self._cpu, self._read, self._write = Rate(zero_at_s), Rate(zero_at_s), Rate(zero_at_s)
        self._io: tuple[float | None, float | None] = (None, None)
        self._io_due_s = 0.0

    def read(self, cgroup: JobCgroup, now_s: float) -> Usage:
        cpu_s, memory_bytes = cgroup.cpu_s(), cgroup.memory_bytes()
        if cpu_s is None or memory_bytes is None:
            # A parent's times include those of the children that it has waited for.
            stats = [text.rpartition(") ")[2].split() for text in self._of_processes(cgroup, "stat")]
            if stats and cpu_s is None:
                cpu_s = sum(int(ticks) for stat in stats for ticks in stat[11:15]) / _TICKS_PER_S
            if stats and memory_bytes is None:
                memory_bytes = sum(int(stat[21]) for stat in stats) * _PAGE_BYTES
        io_bytes = cgroup.io_bytes()
        if io_bytes or now_s >= self._io_due_s:
            self._io_due_s = now_s + _IO_PERIOD_S
            read, written = io_bytes or self._process_io(cgroup)
            self._io = self._read.update(read, now_s), self._write.update(written, now_s)
        return Usage(self._cpu.update(cpu_s, now_s), memory_bytes, *self._io)

    def _process_io(self, cgroup: JobCgroup) -> tuple[int | None, int | None]:
        pairs = _PROCESS_IO.findall("\n".join(self._of_processes(cgroup, "io")))
        return (sum(int(pair[0]) for pair in pairs), sum(int(pair[1]) for pair in pairs)) if pairs else (None, None)

    def _of_processes(self, cgroup: JobCgroup, name: str) -> list[str]:
        pids = list(islice(cgroup.pids(), _MOST_PROCESSES + 1))
        if len(pids) > _MOST_PROCESSES:
            return []
        return [text for pid in pids if (text := text_or_empty(f"{self._proc_root}/{pid}/{name}"))]
