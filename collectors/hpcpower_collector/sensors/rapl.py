"""CPU packages and DRAM from the kernel's powercap zones, on Intel and AMD.

Only `package-*` and `dram` zones are summed. `core` and `uncore` lie inside a package, `psys` overlaps everything,
and `intel-rapl-mmio` repeats a package.
"""

import re
from pathlib import Path
from typing import NamedTuple

from hpcpower_collector.config import Config
from hpcpower_collector.errors import AbsentError, CollectorError
from hpcpower_collector.sensors.base import EnergyCounter, Part, Reading
from hpcpower_collector.system import Clock, number_or_none, read_text, text_or_empty

# Two views of one counter, read one after the other, differ by far less; two real counters by far more.
_MIRROR_J = 10.0


class Zone(NamedTuple):
    part: Part
    name: str
    folder: Path


def find_zones(sysfs_root: Path) -> list[Zone]:
    zones = []
    for folder in sorted((sysfs_root / "class/powercap").glob("intel-rapl:*")):
        name = text_or_empty(folder / "name")
        if re.fullmatch(r"package-\d+(-die-\d+)?", name):
            zones.append(Zone(Part.CPU, name, folder))
        elif name == "dram":
            zones.append(Zone(Part.DRAM, f"dram-{folder.name.split(':')[1]}", folder))
    return zones


class Rapl:
    def __init__(self, config: Config, clock: Clock) -> None:
        self._clock = clock
        self._zones: list[tuple[Zone, str, EnergyCounter]] = []
        first_die_j: dict[str, float] = {}
        for zone in find_zones(config.sysfs_root):
            path = str(zone.folder / "energy_uj")
            try:
                energy_j = int(read_text(path)) / 1e6
            except (OSError, ValueError) as error:
                raise CollectorError(f"cannot read {path} ({error}); RAPL counters need root") from error
            package = zone.name.partition("-die-")[0]
            mirrored = package in first_die_j and abs(energy_j - first_die_j[package]) < _MIRROR_J
            first_die_j.setdefault(package, energy_j)
            # Some firmware lists a DRAM zone that never counts.
            if not mirrored and (energy_j or zone.part is Part.CPU):
                range_j = number_or_none(zone.folder / "max_energy_range_uj", 1e-6)
                self._zones.append((zone, path, EnergyCounter(zone.part, zone.name, range_j)))
        if not self._zones:
            raise AbsentError(f"no package zone in {config.sysfs_root}/class/powercap; is intel_rapl_msr loaded?")

    def read(self) -> list[Reading]:
        readings = []
        for zone, path, counter in self._zones:
            try:
                readings.append(counter.update(int(read_text(path)) / 1e6, self._clock()))
            except (OSError, ValueError) as error:
                readings.append(Reading(zone.part, zone.name, None, problem=f"cannot read {path}: {error}"))
        return readings

    def close(self) -> None:
        pass
