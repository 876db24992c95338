"""What every sensor gives, and the arithmetic of energy counters."""

from enum import StrEnum
from typing import NamedTuple, Protocol


class Part(StrEnum):
    NODE = "node"
    CPU = "cpu"
    DRAM = "dram"
    GPU = "gpu"


# Well above any real part. More than this is a reset, a wrong unit or a code for "unknown".
PLAUSIBLE_W = {Part.NODE: 50_000.0, Part.CPU: 2_000.0, Part.DRAM: 1_000.0, Part.GPU: 5_000.0}


class Gpu(NamedTuple):
    util_pct: float | None = None
    limit_w: float | None = None
    min_limit_w: float | None = None
    max_limit_w: float | None = None
    throttled: bool = False
    slices: tuple[str, ...] = ()  # MIG devices, which Slurm hands out in place of the card
    pids: tuple[int, ...] = ()
    includes_cpu: bool = False
    numbered: bool = True  # its place among the GPUs is known to be Slurm's number for it


class Reading(NamedTuple):
    part: Part
    device: str
    power_w: float | None  # from a counter, the mean since the previous reading
    gpu: Gpu | None = None
    problem: str = ""


class Sensor(Protocol):
    """Making one raises AbsentError where the hardware is not there, and CollectorError where it does not work."""

    def read(self) -> list[Reading]:
        """Every device, in a fixed order; GPUs in the order of Slurm's numbers for them."""

    def close(self) -> None: ...


def checked(part: Part, device: str, power_w: float, gpu: Gpu | None = None) -> Reading:
    if 0 < power_w <= PLAUSIBLE_W[part]:
        return Reading(part, device, power_w, gpu)
    return Reading(part, device, None, gpu, f"{device} read {power_w:.0f} W, which cannot be right")


class EnergyCounter:
    def __init__(self, part: Part, device: str, range_j: float | None = None) -> None:
        self._part = part
        self._device = device
        self._range_j = range_j
        self._last: tuple[float, float] | None = None

    def restart(self) -> None:
        self._last = None

    def update(self, energy_j: float, now_s: float, gpu: Gpu | None = None) -> Reading:
        last = self._last
        if last and (energy_j == last[0] or now_s <= last[1]):
            # The baseline stays, so a counter that is only slow has its energy spread over the right time.
            return self._missing(gpu, "its counter stands still")
        self._last = energy_j, now_s
        if last is None:
            return Reading(self._part, self._device, None, gpu)
        used_j, span_s = energy_j - last[0], now_s - last[1]
        if self._range_j and span_s * PLAUSIBLE_W[self._part] > self._range_j:
            return self._missing(gpu, f"its counter may have wrapped more than once in {span_s:.0f} s")
        if used_j < 0:
            if not self._range_j:
                return self._missing(gpu, "its counter went back")
            used_j += self._range_j
        return checked(self._part, self._device, used_j / span_s, gpu)

    def _missing(self, gpu: Gpu | None, why: str) -> Reading:
        return Reading(self._part, self._device, None, gpu, f"{self._device}: {why}")
