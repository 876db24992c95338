"""Recent readings of the GPUs that jobs hold, and a bounded pool of older ones to learn from."""

import math
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from hpcpower.forecast.gpu.settings import GpuSettings
from hpcpower.learning.forest import Array

MISSING = -1
HIGHEST = (5000, 100)
# A trace keeps one context, and gives the pool this many at a time.
CONTEXTS_PER_PIECE = 3
POOL_PIECES = 400


@dataclass(slots=True)
class LiveTrace:
    """One GPU under one job, in whole watts and per cent."""

    job_id: str
    end_s: float
    channels: tuple["array[int]", "array[int]"] = field(default_factory=lambda: (array("h"), array("h")))
    throttled_s: float = -math.inf
    limits_w: tuple[float, float] | None = None  # the range that it accepts, where its limit can be set


def as_floats(readings: Array) -> Array:
    return np.where((readings < 0) | (readings > HIGHEST), np.float32(np.nan), readings.astype(np.float32))


class GpuHistory:
    def __init__(self, settings: GpuSettings) -> None:
        self._step_s, self._context = settings.step_s, settings.context
        self.nodes: dict[str, dict[str, LiveTrace]] = {}  # by node and GPU
        self.pool: deque[Array] = deque(maxlen=POOL_PIECES)
        self.steps_heard = 0

    def add(
        self, node: str, gpu: str, job_id: str, end_s: float, interval_s: float, readings: Iterable[Sequence[int]]
    ) -> LiveTrace:
        """`readings` holds power and utilisation, each evenly spread over the interval."""
        step_s, own = self._step_s, self.nodes.setdefault(node, {})
        trace = own.get(gpu)
        gap = round((end_s - interval_s - trace.end_s) / step_s) if trace else 0
        if trace is None or trace.job_id != job_id or gap > self._context:
            self.end(node, gpu)
            trace, gap = own.setdefault(gpu, LiveTrace(job_id, end_s - interval_s)), 0
        steps = round((end_s - trace.end_s) / step_s)
        if steps < 1:
            return trace
        gap = min(max(gap, 0), steps - 1)
        for channel, values in zip(trace.channels, readings, strict=True):
            if gap:
                channel.extend([MISSING] * gap)
            channel.extend(_resampled(values, steps - gap))
        trace.end_s += steps * step_s
        self.steps_heard += steps
        if len(trace.channels[0]) > (CONTEXTS_PER_PIECE + 1) * self._context:
            self._keep(trace, slice(-self._context))
            for channel in trace.channels:
                del channel[: -self._context]
        return trace

    def end(self, node: str, gpu: str) -> None:
        if trace := self.nodes.get(node, {}).pop(gpu, None):
            self._keep(trace, slice(None))

    def end_before(self, time_s: float) -> None:
        for node, own in self.nodes.items():
            for gpu in [gpu for gpu, trace in own.items() if trace.end_s < time_s]:
                self.end(node, gpu)

    def pieces(self) -> list[Array]:
        """What to learn from, as whole numbers."""
        running = [trace for own in self.nodes.values() for trace in own.values() if self._teaches(trace)]
        spaced = running[:: len(running) // POOL_PIECES + 1]
        return [*self.pool, *(np.column_stack(trace.channels) for trace in spaced)]

    def _teaches(self, trace: LiveTrace) -> bool:
        """A throttled GPU shows its limit, not its demand."""
        steps = len(trace.channels[0])
        return steps >= self._context // 2 and trace.throttled_s < trace.end_s - steps * self._step_s

    def _keep(self, trace: LiveTrace, part: slice) -> None:
        if self._teaches(trace):
            self.pool.append(np.column_stack([channel[part] for channel in trace.channels]))


def _resampled(values: Sequence[int], steps: int) -> "array[int]":
    count = len(values)
    try:
        readings = array("h", values or [MISSING])
    except OverflowError:
        readings = array("h", [MISSING])
    if count == len(readings) == steps:
        return readings
    edges = [step * len(readings) // steps for step in range(steps + 1)]
    known = ([each for each in readings[edges[n] : max(edges[n + 1], edges[n] + 1)] if each >= 0] for n in range(steps))
    return array("h", [round(sum(each) / len(each)) if each else MISSING for each in known])
