"""The ACPI power meter, NVIDIA Grace's rails (the same driver) and AMD GPUs."""

import re
from pathlib import Path

from hpcpower_collector.config import Config
from hpcpower_collector.errors import AbsentError, CollectorError
from hpcpower_collector.sensors.base import Gpu, Part, Reading, checked
from hpcpower_collector.system import Clock, number_or_none, read_text, text_or_empty

_GRACE_RAIL = re.compile(r"(\w+) Power Socket (\d+)")
_TWO_DIE_CARDS = ("0x7408", "0x740c")  # MI250X and MI250
_APUS = ("0x74a0",)  # MI300A
_LONGEST_MEAN_S = 60  # a longer one charges a job with the draw of the job before it


def _chips(sysfs_root: Path, name: str) -> list[Path]:
    """Folders with this driver's files. Older drivers keep them under device/."""
    chips = []
    for folder in sorted((sysfs_root / "class/hwmon").glob("hwmon*")):
        if name in (text_or_empty(folder / "name"), text_or_empty(folder / "device/name")):
            chips.append(folder / "device" if any(folder.glob("device/power1_*")) else folder)
    return chips


def _read_power(part: Part, device: str, chip: Path, gpu: Gpu | None = None) -> Reading:
    for name in ("power1_average", "power1_input"):
        try:
            return checked(part, device, int(read_text(f"{chip}/{name}")) / 1e6, gpu)
        except (OSError, ValueError) as error:
            problem = f"cannot read the power of {chip}: {error}"
    return Reading(part, device, None, gpu, problem)


class AcpiMeter:
    def __init__(self, config: Config, clock: Clock) -> None:
        chips = _chips(config.sysfs_root, "power_meter")
        if not chips or any(_GRACE_RAIL.search(text_or_empty(chip / "power1_oem_info")) for chip in chips):
            raise AbsentError(f"no whole-node power_meter in {config.sysfs_root}/class/hwmon")
        self._chip = chips[0]
        mean_s = number_or_none(self._chip / "power1_average_interval", 1e-3) or 0
        if mean_s > _LONGEST_MEAN_S:
            raise CollectorError(
                f"the meter averages over {mean_s:g} s, too long to tell jobs apart; "
                f"lower {self._chip}/power1_average_interval, or take acpi out of sensors"
            )

    def read(self) -> list[Reading]:
        return [_read_power(Part.NODE, "power_meter", self._chip)]

    def close(self) -> None:
        pass


class Grace:
    """The Module rail is left out, since it contains the GPU that NVML reads."""

    def __init__(self, config: Config, clock: Clock) -> None:
        rails = {}
        for chip in _chips(config.sysfs_root, "power_meter"):
            if match := _GRACE_RAIL.search(text_or_empty(chip / "power1_oem_info")):
                rails[match[1], match[2]] = chip
        self._rails = {
            f"{rail.lower()}-{socket}": chip
            for (rail, socket), chip in rails.items()
            if rail == "Grace" or (rail in ("CPU", "SysIO") and ("Grace", socket) not in rails)
        }
        if not self._rails:
            raise AbsentError(f"no Grace rail in {config.sysfs_root}/class/hwmon")

    def read(self) -> list[Reading]:
        return [_read_power(Part.CPU, name, chip) for name, chip in self._rails.items()]

    def close(self) -> None:
        pass


class _AmdCard:
    def __init__(self, chip: Path) -> None:
        self._chip = chip
        self._device = (chip / "device").resolve()
        self.address = self._device.name
        self.model = text_or_empty(self._device / "device")
        self._uuid = f"GPU-{text_or_empty(self._device / 'unique_id') or self.address}"
        self._range_w = number_or_none(chip / "power1_cap_min", 1e-6), number_or_none(chip / "power1_cap_max", 1e-6)

    def read(self) -> Reading:
        util_pct = number_or_none(f"{self._device}/gpu_busy_percent")
        limit_w = number_or_none(f"{self._chip}/power1_cap", 1e-6) or None
        gpu = Gpu(util_pct, limit_w, *self._range_w, includes_cpu=self.model in _APUS)
        return _read_power(Part.GPU, self._uuid, self._chip, gpu)


class AmdGpu:
    def __init__(self, config: Config, clock: Clock) -> None:
        self._cards = sorted(map(_AmdCard, _chips(config.sysfs_root, "amdgpu")), key=lambda card: card.address)
        if not self._cards:
            raise AbsentError(f"no amdgpu in {config.sysfs_root}/class/hwmon")

    def read(self) -> list[Reading]:
        readings = [card.read() for card in self._cards]
        # A two-die card is two GPUs to Slurm, but its first die reports the power of both.
        for second in range(1, len(readings), 2):
            card_w = readings[second - 1].power_w
            if self._cards[second].model in _TWO_DIE_CARDS and card_w and readings[second].power_w is None:
                for die in (second - 1, second):
                    readings[die] = readings[die]._replace(power_w=card_w / 2, problem="")
        return readings

    def close(self) -> None:
        pass
