"""A made-up Cray energy counter, which gives sacct energy figures on any machine."""

import threading
import time
from pathlib import Path

# Slurm reads the fixed path /sys/cray/pm_counters, so slurmd gets its own /sys with the real entries bound into it.
_MOUNT = """
set -e
counters=$1 stage=$2
shift 2
mount -t tmpfs sys "$stage"
for entry in /sys/*; do mkdir "$stage/${entry##*/}"; mount --rbind "$entry" "$stage/${entry##*/}"; done
mkdir -p "$stage/cray/pm_counters"
mount --bind "$counters" "$stage/cray/pm_counters"
mount --rbind "$stage" /sys
exec "$@"
"""


class FakeMeter:
    """Every node draws `power_w`."""

    def __init__(self, folder: Path) -> None:
        self.power_w = 250.0
        self._counters = folder / "counters"
        self._stage = folder / "sys"
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._count, daemon=True)

    @property
    def prefix(self) -> list[str]:
        return ["unshare", "--mount", "sh", "-c", _MOUNT, "sh", str(self._counters), str(self._stage)]

    def start(self) -> None:
        self._counters.mkdir(parents=True)
        self._stage.mkdir()
        self._publish(1.0)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _count(self) -> None:
        energy_j, then = 1.0, time.monotonic()
        while not self._stopping.wait(0.05):
            now = time.monotonic()
            energy_j, then = energy_j + self.power_w * (now - then), now
            self._publish(energy_j)

    def _publish(self, energy_j: float) -> None:
        for name, text in (("energy", f"{energy_j:.0f} J\n"), ("power", f"{self.power_w:.0f} W\n")):
            draft = self._counters / "draft"
            draft.write_text(text)
            draft.replace(self._counters / name)
