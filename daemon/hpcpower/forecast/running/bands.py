"""A 90% band around each job's forecast, as wide as its own recent errors call for."""

import numpy as np

from hpcpower.forecast.running.ledger import Batch, Ledger, with_room
from hpcpower.learning.forest import Array
from hpcpower.learning.leads import margins

COVERAGE = 0.9
OUTCOMES = 8000
FEWEST_OUTCOMES = 40
FIRST_MARGIN = 4.0
# As shares of a job's watts.
FIRST_ERROR, LEAST_SPREAD = 0.03, 0.005
ERROR_KEPT = 0.75


class Bands:
    def __init__(self, leads: int) -> None:
        self._ledger = Ledger(leads, 2)
        self._errors: Array = np.zeros((0, 2))  # by slot: the stamp of the last step, and the recent error in watts
        self._excess = np.full((OUTCOMES, leads), np.nan, np.float32)
        self._count = self._calibrated = 0
        self._margins = np.outer([-FIRST_MARGIN, FIRST_MARGIN], np.ones(leads))

    def around(self, batch: Batch, node_w: Array) -> tuple[Array, Array]:
        said_w, said_spread_w = np.moveaxis(self._ledger.due(batch), 2, 0)
        missed_w = batch.last_w[:, None] - said_w
        self._calibrate(missed_w / said_spread_w)

        self._errors = with_room(self._errors, batch.slots)
        stamps, error_w = self._errors[batch.slots].T
        error_w = np.where(stamps > batch.stamps - batch.steps, error_w, FIRST_ERROR * batch.last_w)
        newest_w = np.abs(missed_w[:, 0])
        error_w = np.where(np.isnan(newest_w), error_w, ERROR_KEPT * error_w + (1 - ERROR_KEPT) * newest_w)
        self._errors[batch.slots] = np.column_stack([batch.stamps, error_w])

        spread_w = (error_w + LEAST_SPREAD * batch.last_w)[:, None] + 0.1 * np.abs(node_w - batch.last_w[:, None])
        self._ledger.record(batch, np.stack([node_w, spread_w], axis=2))
        return np.maximum(node_w + self._margins[0] * spread_w, 0), node_w + self._margins[1] * spread_w

    def _calibrate(self, excess: Array) -> None:
        excess = excess[~np.isnan(excess).all(axis=1)][-OUTCOMES:]
        self._excess[(self._count + np.arange(len(excess))) % OUTCOMES] = excess
        self._count += len(excess)
        if self._count - self._calibrated >= max(FEWEST_OUTCOMES, min(self._count, OUTCOMES) // 20):
            self._calibrated = self._count
            enough = np.count_nonzero(~np.isnan(self._excess), axis=0) >= FEWEST_OUTCOMES
            self._margins[0, enough] = np.minimum(margins(self._excess, (1 - COVERAGE) / 2), 0)[enough]
            self._margins[1, enough] = np.maximum(margins(self._excess, (1 + COVERAGE) / 2), 0)[enough]
