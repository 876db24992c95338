"""Adds up a domain's jobs, corrects the sum by how such sums have erred, and puts a 90% band around it."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hpcpower.learning.forest import Array
from hpcpower.learning.leads import margins

COVERAGE = 0.9
OUTCOMES, FEWEST_OUTCOMES, REFIT_OUTCOMES = 2000, 40, 6
BAND_OUTCOMES = 600
# Errors come in runs, so each miss widens the band for a while and each hit narrows it (see learning/conformal.py).
LEVEL_STEP, LOWEST_LEVEL, HIGHEST_LEVEL = 0.005, 0.7, 0.99
MEANS_OF_STEPS = (1, 3, 6, 24)
USUAL_STEPS = 6
POINTS_PER_STEP = 10
FIRST_MARGIN, FIRST_SHARE = 3.0, 0.1
LEAST_SPREAD = 0.001  # a share of the jobs' watts
PRIOR_OUTCOMES = 30
# Of the columns: the jobs' own forecasts, their ends, the queue's head; then those that only correct.
_PRIOR = np.array([1.0, 1.0, 1.0, 0.0, 0.0, *[0.0] * len(MEANS_OF_STEPS)])


class Parts(NamedTuple):
    """A domain's jobs, in watts above idle and in whole nodes. The first three have a figure for each step."""

    staying_w: Array  # the running jobs, if none ended
    running_w: Array
    running_nodes: Array
    queue_nodes: Array  # running totals down the queue, from 0
    queue_w: Array
    scheduled_w: Array | None = None  # for each step, where the starts are known


class SystemForecast(NamedTuple):
    """The mean of each step, and last the mean of them all. Power is idle + running + starting."""

    origin_s: float
    now_w: float
    idle_w: float
    running_w: Array
    starting_w: Array
    power_w: Array
    lower_w: Array
    upper_w: Array
    calibrated: bool


class _Said(NamedTuple):
    origin_s: float
    now_w: float
    columns: Array
    jobs_w: Array
    spread_w: Array
    band_w: tuple[float, float] | None  # of the mean, once calibrated


def _with_mean(steps: Array) -> Array:
    return np.append(steps, steps.mean())


class SystemForecaster:
    def __init__(self, step_s: int, steps: int) -> None:
        self._step_s, self._steps = step_s, steps
        self._past: Array = np.zeros((0, 3))  # time, jobs' watts, busy nodes
        self._waiting: deque[_Said] = deque()
        self._columns: Array = np.zeros((0, steps, len(_PRIOR)))
        self._changes_w: Array = np.zeros((0, steps))
        self._excess: Array = np.zeros((0, steps + 1))
        self._weights = np.tile(_PRIOR, (steps, 1))
        self._unfitted, self._level = 0, COVERAGE

    def observe(self, now_s: float, jobs_w: float, busy_nodes: float) -> None:
        """Call a few times in each step, and before each forecast."""
        if len(self._past) and not 0 <= now_s - self._past[-1, 0] <= self._steps * self._step_s:
            # After a silence, or with the clock set back, the outcomes are unknown.
            self._past, self._waiting = self._past[:0], deque()
        kept = self._past[self._past[:, 0] >= now_s - (max(MEANS_OF_STEPS) + self._steps) * self._step_s]
        self._past = np.vstack([kept, (now_s, jobs_w, busy_nodes)])
        while self._waiting and self._waiting[0].origin_s + self._steps * self._step_s <= now_s:
            self._learn(self._waiting.popleft())

    def _between(self, from_s: float, steps: int) -> Array:
        """(steps, POINTS_PER_STEP) of the jobs' watts."""
        times_s = from_s + (np.arange(steps * POINTS_PER_STEP) + 0.5) * self._step_s / POINTS_PER_STEP
        return np.asarray(np.interp(times_s, self._past[:, 0], self._past[:, 1]).reshape(steps, -1))

    def _learn(self, said: _Said) -> None:
        outcome_w = self._between(said.origin_s, self._steps).mean(axis=1)
        if said.band_w:
            held = said.band_w[0] - 1 <= outcome_w.mean() <= said.band_w[1] + 1
            self._level = min(max(self._level + LEVEL_STEP * (COVERAGE - held), LOWEST_LEVEL), HIGHEST_LEVEL)
        excess = (_with_mean(outcome_w) - said.jobs_w) / said.spread_w
        self._excess = np.vstack([self._excess, excess])[-BAND_OUTCOMES:]
        self._columns = np.concatenate([self._columns, said.columns[None]])[-OUTCOMES:]
        self._changes_w = np.vstack([self._changes_w, outcome_w - said.now_w])[-OUTCOMES:]
        self._unfitted += 1

    def _fit(self) -> None:
        """Least absolute error for each step, by reweighted least squares, drawn towards the plain sum."""
        columns, changes_w = self._columns.transpose(1, 0, 2), self._changes_w.T[..., None]
        typical_w = np.abs(changes_w).mean() + 1
        for _ in range(3):
            trusted = columns / (np.abs(changes_w - columns @ self._weights[..., None]) + 0.2 * typical_w)
            pull = PRIOR_OUTCOMES * typical_w
            gram = trusted.mT @ columns + pull * np.eye(len(_PRIOR))
            self._weights = np.linalg.solve(gram, trusted.mT @ changes_w + pull * _PRIOR[:, None])[..., 0]
        self._unfitted = 0

    def forecast(self, idle_w: float, parts: Parts) -> SystemForecast:
        now_s, now_w, busy = self._past[-1].tolist()
        recent_w = self._between(now_s - max(MEANS_OF_STEPS) * self._step_s, max(MEANS_OF_STEPS))
        # The scheduler is expected to keep as many nodes busy as it lately has, while the queue lasts.
        usual = self._past[self._past[:, 0] >= now_s - USUAL_STEPS * self._step_s, 2].max()
        room = np.maximum(usual - parts.running_nodes, 0)
        filling_w = np.interp(room, parts.queue_nodes, parts.queue_w)
        node_w = now_w / busy if busy else 0.0
        columns = np.column_stack(
            np.broadcast_arrays(
                parts.staying_w - now_w,
                parts.running_w - parts.staying_w,
                filling_w,
                (busy - parts.running_nodes) * node_w,
                min(usual - busy, parts.queue_nodes[-1]) * node_w,
                *(recent_w[-steps:].mean() - now_w for steps in MEANS_OF_STEPS),
            )
        )
        if parts.scheduled_w is not None:
            jobs_w, doubt_w = parts.running_w + parts.scheduled_w, 0.1 * parts.scheduled_w
        else:
            if self._unfitted >= REFIT_OUTCOMES and len(self._columns) >= FEWEST_OUTCOMES:
                self._fit()
            jobs_w = np.maximum(now_w + (columns * self._weights).sum(axis=1), 0)
            doubt_w = 0.3 * recent_w[-12:].std() + 0.1 * (parts.staying_w - parts.running_w + filling_w)
        jobs_w = _with_mean(jobs_w)
        spread_w = _with_mean(doubt_w) + LEAST_SPREAD * recent_w.max() + 1
        if calibrated := len(self._excess) >= FEWEST_OUTCOMES:
            below_w = np.minimum(margins(self._excess, (1 - self._level) / 2), 0) * spread_w
            above_w = np.maximum(margins(self._excess, (1 + self._level) / 2), 0) * spread_w
        else:
            above_w = FIRST_MARGIN * spread_w + FIRST_SHARE * jobs_w
            below_w = -above_w
        if now_s - (self._waiting[-1].origin_s if self._waiting else -math.inf) >= self._step_s:
            mean_band_w = (jobs_w[-1] + below_w[-1], jobs_w[-1] + above_w[-1]) if calibrated else None
            self._waiting.append(_Said(now_s, now_w, columns, jobs_w, spread_w, mean_band_w))
        running_w = np.minimum(_with_mean(parts.running_w), jobs_w)
        band_w = (idle_w + jobs_w, idle_w + np.maximum(jobs_w + below_w, 0), idle_w + jobs_w + above_w)
        return SystemForecast(now_s, idle_w + now_w, idle_w, running_w, jobs_w - running_w, *band_w, calibrated)

    def arrays(self, prefix: str) -> dict[str, Array]:
        """What it has learnt, which takes days to learn again."""
        return {prefix + "columns": self._columns, prefix + "changes": self._changes_w, prefix + "excess": self._excess}

    def restore(self, arrays: Mapping[str, Array], prefix: str) -> None:
        if prefix + "columns" in arrays and arrays[prefix + "columns"].shape[1:] == self._columns.shape[1:]:
            self._columns, self._changes_w, self._excess = (arrays[name] for name in self.arrays(prefix))
            self._unfitted = len(self._columns)
