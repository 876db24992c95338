"""Folds the readings of an interval into means, and those into the node's power."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hpcpower_collector.attribution import Power
from hpcpower_collector.sensors.base import Gpu, Part, Reading
from hpcpower_collector.sensors.polling import Snapshot


class Frame(NamedTuple):
    start_s: float
    end_s: float
    snapshot: Snapshot


class Folded(NamedTuple):
    start_s: float
    end_s: float
    power: Power | None
    whole_node: bool
    device_w: dict[str, float]
    gpus: dict[str, Gpu]
    gpu_readings: dict[str, list[Reading]]


def fold(frames: Sequence[Frame], rest_of_node_w: float | None) -> Folded:
    start_s, end_s = frames[0].start_s, frames[-1].end_s
    half_s = (end_s - start_s) / 2
    series: dict[tuple[Part, str], list[tuple[float, Reading]]] = defaultdict(list)
    for frame in frames:
        span_s = frame.end_s - frame.start_s
        for reading in frame.snapshot.readings:
            series[reading.part, "" if reading.part is Part.NODE else reading.device].append((span_s, reading))
    means = {key: _mean([(s, reading.power_w) for s, reading in values], half_s) for key, values in series.items()}
    gpus = {device: _fold_gpu(values) for (part, device), values in series.items() if part is Part.GPU}
    if any(gpu.includes_cpu for gpu in gpus.values()):
        means = {key: watts for key, watts in means.items() if key[0] in (Part.NODE, Part.GPU)}

    meter_w = means.pop((Part.NODE, ""), None)
    device_w = {device: watts for (_, device), watts in means.items() if watts is not None}
    gpu_w = {uuid: device_w[uuid] for uuid in gpus if uuid in device_w}
    cpu_w = sum(watts for device, watts in device_w.items() if device not in gpus)
    # A sum with a part missing would pass for a lower draw.
    heard_s = sum(frame.end_s - frame.start_s for frame in frames if frame.snapshot.complete)
    power = None
    if meter_w is not None:
        power = Power(meter_w, cpu_w, gpu_w)
    elif device_w and len(device_w) == len(means) and heard_s >= half_s:
        power = Power(sum(device_w.values()) + (rest_of_node_w or 0), cpu_w, gpu_w)
    readings = {uuid: [reading for _, reading in series[Part.GPU, uuid]] for uuid in gpus}
    return Folded(start_s, end_s, power, meter_w is not None or rest_of_node_w is not None, device_w, gpus, readings)


def _mean(values: list[tuple[float, float | None]], least_s: float) -> float | None:
    total = covered_s = 0.0
    for span_s, value in values:
        if value is not None:
            total += value * span_s
            covered_s += span_s
    return total / covered_s if covered_s and covered_s >= least_s else None


def _fold_gpu(values: list[tuple[float, Reading]]) -> Gpu:
    states = [(span_s, reading.gpu) for span_s, reading in values if reading.gpu]
    return states[-1][1]._replace(
        util_pct=_mean([(span_s, gpu.util_pct) for span_s, gpu in states], 0),
        throttled=any(gpu.throttled for _, gpu in states),
    )
