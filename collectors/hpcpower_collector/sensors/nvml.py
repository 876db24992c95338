"""NVIDIA GPUs, named by UUID. A card in MIG mode is read once, since power exists only for the whole card."""

from collections.abc import Callable
from typing import Any

import pynvml

from hpcpower_collector.config import Config
from hpcpower_collector.errors import AbsentError, CollectorError
from hpcpower_collector.sensors.base import EnergyCounter, Gpu, Part, Reading, checked
from hpcpower_collector.system import Clock, log

_AT_POWER_LIMIT = 0x04
_SLOWED = 0x08 | 0x20 | 0x40 | 0x80  # by hardware, heat (two kinds) or the power brake
# NVML has a list for each kind of context.
_PROCESS_LISTS = (
    pynvml.nvmlDeviceGetComputeRunningProcesses,
    pynvml.nvmlDeviceGetMPSComputeRunningProcesses,
    pynvml.nvmlDeviceGetGraphicsRunningProcesses,
)


def start_nvml() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        raise (AbsentError if absent else CollectorError)(f"NVML does not start: {error}") from error


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """Any query can be unsupported, or refused, on any one card."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _watts(milliwatts: int | None) -> float | None:
    return milliwatts / 1e3 if milliwatts else None


class _Card:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._uuid: str = pynvml.nvmlDeviceGetUUID(handle)
        self.minor: int = _ask(pynvml.nvmlDeviceGetMinorNumber, handle) or 0
        # On a Grace superchip the counter covers the module, CPU included; the power reading is the GPU's alone.
        name = _ask(pynvml.nvmlDeviceGetName, handle) or ""
        self._use_counter = not any(model in name for model in ("GH200", "GB200", "GB300"))
        self._counter = EnergyCounter(Part.GPU, self._uuid)
        low, high = _ask(pynvml.nvmlDeviceGetPowerManagementLimitConstraints, handle) or (None, None)
        self._range_w = _watts(low), _watts(high)
        self._usual_limit_w = 0.0
        self._slices: tuple[str, ...] = ()
        self._pids: tuple[int, ...] = ()

    def refresh_users(self) -> None:
        self._pids = tuple(process.pid for query in _PROCESS_LISTS for process in _ask(query, self._handle) or ())
        in_mig_mode = (_ask(pynvml.nvmlDeviceGetMigMode, self._handle) or (0,))[0]
        count = _ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, self._handle) if in_mig_mode else 0
        slices = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, self._handle, n) for n in range(count or 0))
        self._slices = tuple(_ask(pynvml.nvmlDeviceGetUUID, piece) or "" for piece in slices if piece)

    def read(self, clock: Clock, numbered: bool) -> Reading:
        gpu = self._status()._replace(numbered=numbered)
        if self._use_counter and (energy_mj := _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)):
            reading = self._counter.update(energy_mj / 1e3, clock(), gpu)
            if reading.power_w is not None:
                return reading
        try:
            return checked(Part.GPU, self._uuid, pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1e3, gpu)
        except pynvml.NVMLError as error:
            return Reading(Part.GPU, self._uuid, None, gpu, f"{self._uuid}: {error}")

    def _status(self) -> Gpu:
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
        limit_w = _watts(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, self._handle))
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, self._handle) or 0
        # A busy GPU normally sits at its limit. That is the job's true draw, unless the limit has been lowered.
        self._usual_limit_w = max(self._usual_limit_w, limit_w or 0)
        lowered = limit_w is not None and limit_w < self._usual_limit_w
        throttled = bool(reasons & _SLOWED or (lowered and reasons & _AT_POWER_LIMIT))
        return Gpu(None if rates is None else rates.gpu, limit_w, *self._range_w, throttled, self._slices, self._pids)


class Nvml:
    def __init__(self, config: Config, clock: Clock) -> None:
        self._clock = clock
        self._interval_s = config.interval_s
        self._refresh_at_s = 0.0
        start_nvml()
        try:
            count = pynvml.nvmlDeviceGetCount()
            self._cards = [_Card(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(count)]
        except pynvml.NVMLError as error:
            # Going on without one card would shift Slurm's numbers for the rest, and understate the node.
            self.close()
            raise CollectorError(f"NVML cannot open every GPU ({error}); see what nvidia-smi says") from error
        if not self._cards:
            self.close()
            raise AbsentError("NVML finds no GPU")
        # Slurm counts in NVML's order, which is the PCI bus's, with AutoDetect=nvml, and by device file otherwise.
        by_minor = sorted(self._cards, key=lambda card: card.minor)
        self._numbered = bool(config.gpu_order) or by_minor == self._cards
        if not self._numbered:
            log.warning("the GPUs' device files are not in PCI order; set gpu_order so that Slurm's numbers are used")
        if config.gpu_order == "minor":
            self._cards = by_minor

    def read(self) -> list[Reading]:
        if self._clock() >= self._refresh_at_s:
            self._refresh_at_s = self._clock() + self._interval_s
            for card in self._cards:
                card.refresh_users()
        return [card.read(self._clock, self._numbered) for card in self._cards]

    def close(self) -> None:
        _ask(pynvml.nvmlShutdown)
