"""Windows over many series of different lengths."""

import copy
from collections.abc import Sequence

import numpy as np

from hpcpower.learning.forest import Array


class Series:
    """Evenly spaced series laid end to end, each of shape (steps,) or (steps, channels). A gap is NaN.

    An origin is a row of `values`: the last sample that a forecast sees. No window reaches into another series.
    """

    def __init__(self, parts: Sequence[Array]) -> None:
        self.lengths = np.array([len(part) for part in parts], np.intp)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.values: Array = np.concatenate(parts, dtype=np.float32) if len(parts) else np.empty(0, np.float32)
        self.owner = np.repeat(np.arange(len(parts)), self.lengths)
        self.position = np.arange(len(self.values)) - self.starts[self.owner]

    def channel(self, index: int) -> "Series":
        """A view of one channel."""
        view = copy.copy(self)
        view.values = self.values[:, index]
        return view

    def remaining(self, origins: Array) -> Array:
        """How many samples follow each origin."""
        return np.asarray(self.lengths[self.owner[origins]] - 1 - self.position[origins])

    def origins(self, seen: int = 1, ahead: int = 1, stride: int = 1) -> Array:
        """Every `stride`th row that has `seen` samples up to and including it, and `ahead` after it."""
        rows = np.arange(len(self.values))
        beyond = self.position - (seen - 1)
        return np.flatnonzero((beyond >= 0) & (beyond % stride == 0) & (self.remaining(rows) >= ahead))

    def past(self, origins: Array, steps: int) -> Array:
        """(origins, steps[, channels]), oldest first and ending at the origin; NaN before the series began."""
        return self.at(origins, np.arange(1 - steps, 1))

    def future(self, origins: Array, steps: int) -> Array:
        """(origins, steps[, channels]), from the sample after the origin; NaN after the series ended."""
        return self.at(origins, np.arange(1, steps + 1))

    def at(self, origins: Array, offsets: Array) -> Array:
        inside = (offsets >= -self.position[origins, None]) & (offsets <= self.remaining(origins)[:, None])
        windows = self.values[np.where(inside, origins[:, None] + offsets, 0)]
        windows[~inside] = np.nan
        return np.asarray(windows)


def filled(windows: Array) -> Array:
    """Along axis 1, a gap takes the last value before it, or else the first after it. All NaN stays NaN."""
    known = ~np.isnan(windows)
    steps = np.arange(windows.shape[1]).reshape(-1, *[1] * (windows.ndim - 2))
    source = np.maximum.accumulate(np.where(known, steps, known.argmax(axis=1, keepdims=True)), axis=1)
    return np.take_along_axis(windows, source, axis=1)


def thinned(origins: Array, most: int) -> Array:
    """At most `most` of the origins, in order, drawn the same way each time."""
    if len(origins) <= most:
        return origins
    return np.asarray(origins[np.sort(np.random.default_rng(0).choice(len(origins), most, replace=False))])
