"""The nodes' series on one clock, as every load model sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hpcpower.forecast.load.graph import Graph, Stint
from hpcpower.forecast.load.settings import METRICS
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import Series, filled

# The count of a node's jobs is an input alone.
CHANNELS = (*METRICS, "jobs")
RUNTIME, JOBS = CHANNELS.index("runtime_s"), CHANNELS.index("jobs")
# A box plot's quartiles would reject every burst on a node that mostly idles.
FENCE_QUANTILES, FENCE_WIDTHS = (0.01, 0.99), 1.5


@dataclass(frozen=True, eq=False)
class Cluster:
    """An origin is node * steps + step, a row of `Series`."""

    nodes: Sequence[str]
    start_s: float
    step_s: float
    values: Array  # (nodes, steps, channels), NaN where missing
    switches: Mapping[str, str] = field(default_factory=dict)
    stints: Sequence[Stint] = ()

    @property
    def steps(self) -> int:
        return int(self.values.shape[1])

    def until(self, step: int) -> "Cluster":
        return replace(self, values=self.values[:, :step])

    def time_s(self, origins: Array) -> Array:
        return np.asarray(self.start_s + origins % self.steps * self.step_s)

    def recorded(self, origins: Array) -> Array:
        return np.asarray(self.values[origins // self.steps, origins % self.steps])

    @cached_property
    def carried(self) -> Series:
        """Each gap holds the last value before it."""
        begun = np.logical_or.accumulate(~np.isnan(self.values), axis=1)
        return Series(list(np.where(begun, filled(self.values), np.nan)))

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.nodes, self.switches, self.stints)


def with_jobs(cluster: Cluster) -> Cluster:
    """Adds, from the stints, each node's count of jobs and their mean run time so far, which is 0 with no job."""
    if not cluster.stints:
        return cluster
    number = {node: n for n, node in enumerate(cluster.nodes)}
    stays = [(number[n], s.start_s, s.end_s) for s in cluster.stints for n in s.nodes if n in number]
    nodes, starts_s, ends_s = np.array(stays).reshape(-1, 3).T
    times_s = np.arange(cluster.steps) * cluster.step_s
    changes = np.zeros((2, len(number), cluster.steps + 1))
    for at_s, sign in ((starts_s, 1), (ends_s, -1)):
        where = nodes.astype(np.intp), np.searchsorted(times_s, at_s - cluster.start_s)
        np.add.at(changes[0], where, sign)
        np.add.at(changes[1], where, sign * (starts_s - cluster.start_s))
    counts, started_s = changes.cumsum(axis=2)[:, :, :-1]
    values = cluster.values.copy()
    runtime_s = np.where(counts > 0, times_s - started_s / np.maximum(counts, 1), 0)
    for channel, derived in ((JOBS, counts), (RUNTIME, runtime_s)):
        if np.isnan(values[:, :, channel]).all():
            values[:, :, channel] = derived
    return replace(cluster, values=values)


def without_outliers(values: Array) -> Array:
    """Blanks each lone reading far outside its node's range. One that lasts is a change of load, and stays."""
    ordered = np.sort(values, axis=1)
    last = np.maximum(np.count_nonzero(~np.isnan(values), axis=1, keepdims=True) - 1, 0)
    low, high = (np.take_along_axis(ordered, np.rint(last * share).astype(int), 1) for share in FENCE_QUANTILES)
    outside = (values < low - FENCE_WIDTHS * (high - low)) | (values > high + FENCE_WIDTHS * (high - low))
    beside = np.pad(outside, ((0, 0), (1, 1), (0, 0)))
    return np.where(outside & ~beside[:, :-2] & ~beside[:, 2:], np.nan, values)
