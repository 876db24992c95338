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
    target_w: float,
    power_w: float,
    holding: Holding,
    ranges: Mapping[str, Range],
    needs_w: Mapping[str, float] | None = None,
) -> tuple[dict[str, float], float]:
    """The limits to lower, and the draw to expect. Devices without a range cannot be limited.

    GPUs take the cut first. CPU packages follow only when the GPUs can go no lower, since a slow CPU starves
    the GPUs while saving little.
    """
    gpus = {device: ranges[device] for device in holding.gpu_w if device in ranges}
    packages = {device: ranges[device] for device in holding.package_w if device in ranges}
    draw_w = {device: watts for device, watts in {**holding.gpu_w, **holding.package_w}.items() if device in ranges}
    fixed_w = power_w - sum(draw_w.values())
    for_gpus_w = target_w - fixed_w - _CPU_HEADROOM * sum(draw_w[device] for device in packages)
    if needs_w and set(gpus) <= set(needs_w):
        # Headroom for the CPUs is not worth cutting into what the GPUs are forecast to need.
        left_w = target_w - fixed_w - sum(draw_w[device] for device in packages)
        for_gpus_w = max(for_gpus_w, min(left_w, sum(max(needs_w[d], span.low_w) for d, span in gpus.items())))
    limits = share_out(for_gpus_w, gpus, needs_w or {})
    if not gpus or for_gpus_w < sum(span.low_w for span in gpus.values()):
        limits |= _spread(target_w - fixed_w - sum(limits.values()), packages)
    lowered = {device: watts for device, watts in limits.items() if watts < ranges[device].high_w}
    return lowered, fixed_w + sum(min(watts, lowered.get(device, watts)) for device, watts in draw_w.items())


def share_out(total_w: float, ranges: Mapping[str, Range], needs_w: Mapping[str, float]) -> dict[str, float]:
    """No GPU goes below its forecast need until all are down to theirs. One with no forecast needs its whole range."""
    needs_w = {device: min(max(needs_w.get(device, high), low), high) for device, (low, high) in ranges.items()}
    if total_w >= sum(needs_w.values()):
        return _spread(total_w, {device: Range(needs_w[device], span.high_w) for device, span in ranges.items()})
    return _spread(total_w, {device: Range(span.low_w, needs_w[device]) for device, span in ranges.items()})


def _spread(total_w: float, ranges: Mapping[str, Range]) -> dict[str, float]:
    """The same part of every device's range, in whole watts, which hardware stores without rounding."""
    room_w = sum(high_w - low_w for low_w, high_w in ranges.values())
    part = (total_w - sum(span.low_w for span in ranges.values())) / room_w if room_w else 1.0
    return {
        device: high_w if part >= 1 else max(low_w, math.floor(low_w + max(part, 0) * (high_w - low_w)))
        for device, (low_w, high_w) in ranges.items()
    }
