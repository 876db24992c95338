"""How far each proposed change is believed, from recent errors: in all, and for each group of jobs in each state."""

import math
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from hpcpower.forecast.running.ledger import Batch, Ledger
from hpcpower.forecast.running.tracks import NOISE
from hpcpower.learning.forest import Array

COLUMNS = 12
MAX_STATES = 64
MAX_FITS = 20_000
_FIRST_ALONE = np.eye(COLUMNS)[0]


class _Memory(NamedTuple):
    """Errors fade by half in this many steps, but never in fewer outcomes."""

    steps: float
    outcomes: float
    shrink: float  # towards the prior


_COMMON = _Memory(3, 200, 0.1)
_BY_STATE = (_Memory(4, 4, 0.2), _Memory(12, 12, 0.2))  # for each column of `states`


class _Fit(NamedTuple):
    sums: Array = np.zeros((COLUMNS, COLUMNS + 1))  # the normal equations
    values: Array = _FIRST_ALONE
    time_s: float = -math.inf


_UNFITTED = _Fit()


class _Outcomes(NamedTuple):
    """A row for each forecast that has come due."""

    from_w: Array
    columns: Array  # the proposed changes, and last the true one


class _Fits:
    """For each key, least absolute error over its recent outcomes, by reweighted least squares."""

    def __init__(self, memory: _Memory, leads: int, step_s: int) -> None:
        self._memory, self._leads, self._step_s = memory, leads, step_s
        self._fits: OrderedDict[int, _Fit] = OrderedDict()

    def weights(self, batch: Batch, keys: Array, due: _Outcomes, due_keys: Array, prior: Array) -> Array:
        """Learns from the outcomes, and returns a row for each of `keys`."""
        memory = self._memory
        distinct, places = np.unique(np.concatenate([keys, due_keys]), return_inverse=True)
        owners = places[len(keys) :]
        sums, values, times_s = map(
            np.array, zip(*(self._fits.pop(k, _UNFITTED) for k in distinct.tolist()), strict=True)
        )
        counts = np.bincount(owners, minlength=len(distinct))
        elapsed = np.maximum(batch.now_s - times_s, 0) / self._step_s
        sums *= 0.5 ** np.minimum(elapsed / memory.steps, counts / self._leads / memory.outcomes)[:, None, None]
        error_w = np.abs(due.columns[:, -1] - np.einsum("rc,rc->r", due.columns[:, :-1], values[owners]))
        order = np.argsort(owners)
        rows = (due.columns / np.sqrt(error_w + NOISE / 2 * due.from_w)[:, None])[order]
        for place, end in zip(np.flatnonzero(counts).tolist(), counts.cumsum()[counts > 0].tolist(), strict=True):
            own = rows[end - counts[place] : end]
            sums[place] += own[:, :-1].T @ own
        pull = memory.shrink * sums.diagonal(axis1=1, axis2=2) + batch.last_w.mean()
        gram = sums[..., :-1] + pull[..., None] * np.eye(COLUMNS)
        values = np.linalg.solve(gram, (sums[..., -1] + pull * prior)[..., None])[..., 0]
        times_s[counts > 0] = batch.now_s
        for key, own_sums, own_values, time_s in zip(distinct.tolist(), sums, values, times_s.tolist(), strict=True):
            # Copies, or each would keep its whole batch in memory.
            self._fits[key] = _Fit(own_sums.copy(), own_values.copy(), time_s)
        while len(self._fits) > MAX_FITS:
            self._fits.popitem(last=False)
        return np.asarray(values[places[: len(keys)]])


class Weights:
    """Each group's weights are drawn towards the common ones, and those towards the first column alone."""

    def __init__(self, leads: int, step_s: int) -> None:
        self._common = _Fits(_COMMON, leads, step_s)
        self._by_state = [_Fits(memory, leads, step_s) for memory in _BY_STATE]
        self._ledger = Ledger(leads, 1 + len(_BY_STATE) + COLUMNS)

    def weigh(self, batch: Batch, columns: Array, groups: Array, states: Array) -> list[Array]:
        """`columns` is (jobs, leads, COLUMNS) of proposed changes. Returns their sum for each column of `states`."""
        said = self._ledger.due(batch)
        at_origin = np.column_stack([batch.last_w, states])[:, None].repeat(columns.shape[1], axis=1)
        self._ledger.record(batch, np.dstack([at_origin, columns]))
        known = ~np.isnan(said[..., 0])
        jobs, said = np.nonzero(known)[0], said[known].astype(float)
        due = _Outcomes(said[:, 0], np.column_stack([said[:, -COLUMNS:], batch.last_w[jobs] - said[:, 0]]))
        common = self._common.weights(batch, np.zeros(1, int), due, np.zeros_like(jobs), _FIRST_ALONE)
        keys = groups[:, None] * MAX_STATES + states.astype(int)
        due_keys = groups[jobs, None] * MAX_STATES + said[:, 1:-COLUMNS].astype(int)
        return [
            (columns @ fits.weights(batch, now, due, then, common)[..., None])[..., 0]
            for fits, now, then in zip(self._by_state, keys.T, due_keys.T, strict=True)
        ]
