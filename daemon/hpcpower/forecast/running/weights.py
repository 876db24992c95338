"""How far each proposed change is believed, from the errors of the last few steps: in all, and for each group."""

import math
from collections.abc import Sequence

import numpy as np

from hpcpower.forecast.running.ledger import Batch
from hpcpower.forecast.running.tracks import NOISE
from hpcpower.learning.forest import Array

COLUMNS = 9
# Errors fade by half in this many steps, but never in fewer outcomes.
HALF_LIFE_STEPS, HALF_LIFE_OUTCOMES = 3, 200
SHRINK = 0.1
_FIRST_ALONE = np.eye(COLUMNS)[0]


class Fit:
    """Least absolute error over recent outcomes, by reweighted least squares."""

    __slots__ = ("sums", "time_s", "values")

    def __init__(self) -> None:
        self.sums: Array = np.zeros((COLUMNS, COLUMNS + 1))  # the normal equations
        self.values: Array = _FIRST_ALONE
        self.time_s = -math.inf


class Weights:
    """Each group's weights are drawn towards the common ones, and those towards the first column alone."""

    def __init__(self, step_s: int) -> None:
        self._step_s, self._common = step_s, Fit()

    def learn(self, said: Array, batch: Batch, fits: Sequence[Fit]) -> Array:
        """Returns each job's weights, given its group's fit.

        `said` is (jobs, leads, 1 + columns): the watts at the origin, and the changes proposed from there.
        """
        self._update([self._common], np.zeros(len(said), np.intp), said, batch, _FIRST_ALONE, HALF_LIFE_OUTCOMES)
        places: dict[Fit, int] = {}
        owners = np.array([places.setdefault(fit, len(places)) for fit in fits])
        return self._update(list(places), owners, said, batch, self._common.values, HALF_LIFE_STEPS).take(owners, 0)

    def _update(
        self, fits: Sequence[Fit], owners: Array, said: Array, batch: Batch, prior: Array, outcomes: int
    ) -> Array:
        known = ~np.isnan(said[..., 0])
        said = np.where(known[..., None], said, 0).astype(float)
        from_w, columns = said[..., 0], said[..., 1:]
        change_w = batch.last_w[:, None] - from_w
        values = np.array([fit.values for fit in fits])
        error_w = np.abs(change_w - (columns @ values[owners, :, None])[..., 0])
        trust = known / np.maximum(error_w + NOISE * from_w, 1e-9)
        terms = (columns * trust[..., None]).transpose(0, 2, 1) @ np.dstack([columns, change_w])
        counts = np.bincount(owners)
        news = np.add.reduceat(terms[np.argsort(owners)], counts.cumsum() - counts)
        elapsed = np.maximum(batch.now_s - np.array([fit.time_s for fit in fits]), 0) / self._step_s
        kept = 0.5 ** np.minimum(elapsed / HALF_LIFE_STEPS, counts / outcomes)
        sums = kept[:, None, None] * np.array([fit.sums for fit in fits]) + news
        pull = SHRINK * sums.diagonal(axis1=1, axis2=2) + batch.last_w.mean()
        gram = sums[..., :-1] + pull[..., None] * np.eye(COLUMNS)
        values = np.linalg.solve(gram, (sums[..., -1] + pull * prior)[..., None])[..., 0]
        for fit, own_sums, own_values in zip(fits, sums, values, strict=True):
            # Copies, or each group would keep its whole batch in memory.
            fit.sums, fit.values, fit.time_s = own_sums.copy(), own_values.copy(), batch.now_s
        return values
