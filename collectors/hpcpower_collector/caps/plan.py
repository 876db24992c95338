"""Divides a job's target between the devices that it has to itself."""

import math
from collections.abc import Mapping
from typing import NamedTuple

_CPU_HEADROOM = 1.1


class Holding(NamedTuple):
    power_w: float | None  # the whole job on this node
    gpu_w: Mapping[str, float]
    package_w: Mapping[str, float]


class Range(NamedTuple):
    low_w: float
    high_w: float  # never above the original limit


def divide(
    target_w: float, power_w: float, holding: Holding, ranges: Mapping[str, Range]
) -> tuple[dict[str, float], float]:
    """The limits to lower, and the draw to expect. Devices without a range cannot be limited.

    GPUs take the cut first, all alike. CPU packages follow only when the GPUs can go no lower, since a slow CPU starves
    the GPUs while saving little.
    """
    gpus = {device: ranges[device] for device in holding.gpu_w if device in ranges}
    packages = {device: ranges[device] for device in holding.package_w if device in ranges}
    draw_w = {device: watts for device, watts in {**holding.gpu_w, **holding.package_w}.items() if device in ranges}
    fixed_w = power_w - sum(draw_w.values())
    for_gpus_w = target_w - fixed_w - _CPU_HEADROOM * sum(draw_w[device] for device in packages)
    limits = _spread(for_gpus_w, gpus)
    if not gpus or for_gpus_w < sum(span.low_w for span in gpus.values()):
        limits |= _spread(target_w - fixed_w - sum(limits.values()), packages)
    lowered = {device: watts for device, watts in limits.items() if watts < ranges[device].high_w}
    return lowered, fixed_w + sum(min(watts, lowered.get(device, watts)) for device, watts in draw_w.items())


def _spread(total_w: float, ranges: Mapping[str, Range]) -> dict[str, float]:
    """The same part of every device's range, in whole watts, which hardware stores without rounding."""
    room_w = sum(high_w - low_w for low_w, high_w in ranges.values())
    part = (total_w - sum(span.low_w for span in ranges.values())) / room_w if room_w else 1.0
    return {
        device: high_w if part >= 1 else max(low_w, math.floor(low_w + max(part, 0) * (high_w - low_w)))
        for device, (low_w, high_w) in ranges.items()
    }
