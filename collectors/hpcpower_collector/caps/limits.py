"""The limits that can be set: NVIDIA GPUs and RAPL packages. Never a BMC's, which can power a node off."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import pynvml

from hpcpower_collector.caps.plan import Range
from hpcpower_collector.errors import CollectorError
from hpcpower_collector.sensors.nvml import start_nvml
from hpcpower_collector.sensors.rapl import find_zones
from hpcpower_collector.system import number_or_none, text_or_empty

# RAPL takes any value, and most packages state no minimum. Much below this a package only stutters.
_LOWEST_OF_RATED = 0.4


class Limit(Protocol):
    """Every failure is a CollectorError."""

    def get_w(self) -> float: ...

    def set_w(self, watts: float) -> None: ...

    def range(self, original_w: float) -> Range: ...


def open_limit(sysfs_root: Path, device: str) -> Limit:
    return GpuLimit(device) if device.startswith("GPU-") else PackageLimit(sysfs_root, device)


class GpuLimit:
    def __init__(self, uuid: str) -> None:
        self._uuid = uuid

    def get_w(self) -> float:
        return float(self._call(pynvml.nvmlDeviceGetPowerManagementLimit)) / 1e3

    def set_w(self, watts: float) -> None:
        self._call(pynvml.nvmlDeviceSetPowerManagementLimit, round(watts * 1e3))

    def range(self, original_w: float) -> Range:
        low_mw, high_mw = self._call(pynvml.nvmlDeviceGetPowerManagementLimitConstraints)
        return Range(min(low_mw / 1e3, original_w), min(high_mw / 1e3, original_w))

    def _call(self, function: Callable[..., Any], *arguments: int) -> Any:
        # NVML counts its users, so this is cheap beside the sensor, and also works without it.
        start_nvml()
        try:
            try:
                return function(pynvml.nvmlDeviceGetHandleByUUID(self._uuid), *arguments)
            finally:
                pynvml.nvmlShutdown()
        except pynvml.NVMLError as error:
            raise CollectorError(f"the power limit of {self._uuid}: {error}") from error


class PackageLimit:
    def __init__(self, sysfs_root: Path, name: str) -> None:
        self._sysfs_root = sysfs_root
        self._name = name

    @functools.cached_property
    def _constraint(self) -> Path:
        """The name file of the long-term constraint, whose number varies."""
        for zone in find_zones(self._sysfs_root):
            if zone.name == self._name:
                for file in zone.folder.glob("constraint_*_name"):
                    if text_or_empty(file) == "long_term":
                        return file
        raise CollectorError(f"{self._name} has no long-term RAPL limit")

    def get_w(self) -> float:
        if (watts := number_or_none(self._file("power_limit_uw"), 1e-6)) is None:
            raise CollectorError(f"cannot read {self._file('power_limit_uw')}")
        return watts

    def set_w(self, watts: float) -> None:
        try:
            self._file("power_limit_uw").write_text(f"{round(watts * 1e6)}\n")
        except OSError as error:
            raise CollectorError(f"cannot set the limit of {self._name} ({error.strerror}); is it locked?") from error

    def range(self, original_w: float) -> Range:
        if text_or_empty(self._constraint.with_name("enabled")) == "0" or not original_w:
            raise CollectorError(f"RAPL limits are turned off for {self._name}")
        high_w = min(original_w, number_or_none(self._file("max_power_uw"), 1e-6) or original_w)
        low_w = max(round(_LOWEST_OF_RATED * high_w), number_or_none(self._file("min_power_uw"), 1e-6) or 0)
        return Range(min(low_w, high_w), high_w)

    def _file(self, name: str) -> Path:
        return self._constraint.with_name(self._constraint.name.removesuffix("name") + name)
