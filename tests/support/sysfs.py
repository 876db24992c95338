"""Scratch trees in the shape of /sys, /sys/fs/cgroup and /proc."""

import contextlib
import shutil
import threading
import time

PACKAGE_RANGE_UJ = 262_143_328_850
DRAM_RANGE_UJ = 65_712_999_613


def write(folder, files):
    """Each file changes at once, as a kernel's does."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / ".draft").write_text(f"{value}\n")
        (folder / ".draft").replace(folder / name)
    return folder


class Zone:
    def __init__(self, root, folder, name, power_w, range_uj=PACKAGE_RANGE_UJ, energy_uj=10**9):
        self.power_w, self.range_uj, self.energy_uj = power_w, range_uj, energy_uj
        self.wraps = 0
        files = {"name": name, "max_energy_range_uj": range_uj, "energy_uj": energy_uj, "enabled": 1}
        files |= {"constraint_0_name": "short_term", "constraint_0_power_limit_uw": 300_000_000}
        files |= {"constraint_1_name": "long_term", "constraint_1_power_limit_uw": 250_000_000}
        self.folder = write(root / "class/powercap" / folder, files)

    def advance(self, seconds):
        wraps, self.energy_uj = divmod(self.energy_uj + round(self.power_w * seconds * 1e6), self.range_uj)
        self.wraps += wraps
        write(self.folder, {"energy_uj": self.energy_uj})

    def limit_w(self):
        return int((self.folder / "constraint_1_power_limit_uw").read_text()) / 1e6


class FakeSysfs:
    """A node with RAPL: each package draws 50 W and its DRAM 10 W, until `power_w` is changed."""

    def __init__(self, root, sockets=2, cpus_per_socket=4):
        self.root = root
        self.packages = [Zone(root, f"intel-rapl:{n}", f"package-{n}", 50) for n in range(sockets)]
        self.drams = [Zone(root, f"intel-rapl:{n}:0", "dram", 10, DRAM_RANGE_UJ) for n in range(sockets)]
        for cpu in range(sockets * cpus_per_socket):
            write(root / f"devices/system/cpu/cpu{cpu}/topology", {"physical_package_id": cpu // cpus_per_socket})

    def advance(self, seconds):
        for zone in self.packages + self.drams:
            zone.advance(seconds)


def acpi_meter(root, power_w, number=0, oem_info=""):
    """A whole-node meter; call it again to change the reading."""
    files = {"name": "power_meter", "power1_average": round(power_w * 1e6), "power1_oem_info": oem_info}
    return write(root / f"class/hwmon/hwmon{number}/device", files)


@contextlib.contextmanager
def counting(*hardware, step_s=0.02):
    """Advances counters in real time."""
    done = threading.Event()

    def count():
        last_s = time.monotonic()
        while not done.wait(step_s):
            now_s = time.monotonic()
            for part in hardware:
                part.advance(now_s - last_s)
            last_s = now_s

    thread = threading.Thread(target=count)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class FakeJob:
    """A job's cgroup v2 folders as Slurm makes them, with no io controller."""

    def __init__(self, cgroup_root, name, cpus, scope="slurmstepd.scope", pids=(), cores=0.0):
        self.cores, self._cpu_s = cores, 0.0
        self.folder = cgroup_root / "system.slice" / scope / name
        for step in ("step_extern", "step_batch"):
            write(self.folder / step / "slurm", {"cgroup.procs": ""})
            write(self.folder / step / "user", {"cgroup.procs": "", "cgroup.events": "populated 1\nfrozen 0"})
        write(self.folder / "step_batch/user/task_0", {"cgroup.procs": "\n".join(map(str, pids))})
        memory = f"anon {1 << 30}\nfile {9 << 30}\nshmem {1 << 29}\nanon_thp {1 << 20}"
        write(self.folder, {"cpuset.cpus": cpus, "memory.stat": memory, "cgroup.events": "populated 1\nfrozen 0"})
        self.advance(0)

    def advance(self, seconds):
        self._cpu_s += self.cores * seconds
        if self.folder.exists():
            write(self.folder, {"cpu.stat": f"usage_usec {round(self._cpu_s * 1e6)}\nuser_usec 0"})

    def remove(self):
        shutil.rmtree(self.folder)
