"""Backfill as Slurm does it with bf_licenses: a job may jump the queue only if it delays no job ahead of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpower.replay.simulate_workload import Floats

Flags = NDArray[np.bool_]
# Slurm plans for a job without a time limit as if it ran for a year.
UNLIMITED_S = 365 * 86400


class Claims(NamedTuple):
    """For each job, its nodes and watts, and for how long from now its time limit lets it hold them."""

    nodes: Floats
    power_w: Floats
    duration_s: Floats


class _Plan:
    """The free nodes and watts from each of `times_s` until the next."""

    def __init__(self, free_nodes: float, free_w: float, running: Claims) -> None:
        times_s, step = np.unique(np.append(0.0, running.duration_s), return_inverse=True)
        self.times_s = times_s
        self.nodes = np.bincount(step, np.append(free_nodes, running.nodes)).cumsum()
        self.power_w = np.bincount(step, np.append(free_w, running.power_w)).cumsum()

    def fits_now(self, jobs: Claims) -> Flags:
        last = np.searchsorted(self.times_s, jobs.duration_s) - 1
        fits: Flags = (jobs.nodes <= np.minimum.accumulate(self.nodes)[last]) & (
            jobs.power_w <= np.minimum.accumulate(self.power_w)[last]
        )
        return fits

    def book(self, nodes: float, power_w: float, duration_s: float) -> None:
        """Takes the earliest gap that holds the job; one that never fits takes nothing."""
        full = np.flatnonzero((self.nodes < nodes) | (self.power_w < power_w))
        first = 0
        if len(full):
            opens, closes = np.append(0, full + 1), np.append(self.times_s[full], np.inf)
            if opens[-1] == len(self.times_s):
                opens, closes = opens[:-1], closes[:-1]
            long_enough = closes - self.times_s[opens] >= duration_s
            if not long_enough.any():
                return
            first = int(opens[long_enough.argmax()])
        end_s = self.times_s[first] + duration_s
        last = int(np.searchsorted(self.times_s, end_s))
        if last == len(self.times_s) or self.times_s[last] != end_s:
            self.times_s = np.concatenate((self.times_s[:last], [end_s], self.times_s[last:]))
            self.nodes = np.concatenate((self.nodes[:last], self.nodes[last - 1 :]))
            self.power_w = np.concatenate((self.power_w[:last], self.power_w[last - 1 :]))
        self.nodes[first:last] -= nodes
        self.power_w[first:last] -= power_w


def backfill(free_nodes: float, free_w: float, running: Claims, queue: Claims, may_jump: Flags) -> Iterator[int]:
    """The places in the queue of the jobs that may start now. Durations must be above 0."""
    plan = _Plan(free_nodes, free_w, running)
    fits = may_jump & plan.fits_now(queue)
    # Bookings only take away, so planning can stop once no later job fits.
    for place in range(len(fits)):
        if not fits[place:].any():
            return
        if fits[place]:
            yield place
        plan.book(queue.nodes[place], queue.power_w[place], queue.duration_s[place])
        fits = may_jump & plan.fits_now(queue)
