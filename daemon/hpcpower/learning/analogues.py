"""Forecasts by analogy: find earlier moments that looked like now, and repeat what followed them."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpcpower.learning.forest import Array

# The oldest step of a match counts e to this power as much as the newest.
FADE = -2.0
ROWS_IN_CACHE = 32


class Matches(NamedTuple):
    """(rows, count), the closest first."""

    lags: Array
    distances: Array


def closest(signal: Array, length: int, count: int, shortest_lag: int) -> Matches:
    """The lags at which each row, which has no gaps, is most like its last `length` steps in absolute difference."""
    steps = signal.shape[1]
    weights = np.exp(np.linspace(FADE, 0, length, dtype=np.float32))
    weights /= weights.sum()
    earlier = sliding_window_view(signal[:, : steps - shortest_lag], length, axis=1)[:, ::-1]
    distances = np.empty(earlier.shape[:2], np.float32)
    for first in range(0, len(signal), ROWS_IN_CACHE):
        rows = slice(first, first + ROWS_IN_CACHE)
        gaps = earlier[rows] - signal[rows, None, -length:]
        distances[rows] = np.abs(gaps, out=gaps) @ weights
    # Of equal matches, as on a flat line, the newest wins.
    order = np.argsort(distances, axis=1, kind="stable")[:, :count]
    return Matches(order + shortest_lag, np.take_along_axis(distances, order, axis=1))


def sequels(signal: Array, lags: Array, leads: int) -> Array:
    """(count, rows, leads): what followed each match, starting over where it reaches the present."""
    back = lags.T[:, :, None]
    return np.asarray(signal[np.arange(len(signal))[:, None], signal.shape[1] - back + np.arange(leads) % back])


def middle(values: Array, axis: int = 0) -> Array:
    """The median of what is not NaN. NumPy's nanmedian is many times slower on short rows, and warns of empty ones."""
    ordered = np.sort(values, axis=axis)
    counts = np.count_nonzero(~np.isnan(values), axis=axis, keepdims=True)
    low, high = (np.take_along_axis(ordered, rank, axis) for rank in (np.maximum(counts - 1, 0) // 2, counts // 2))
    return np.asarray((low + high).squeeze(axis) / 2)


def lead_rows(by_lead: list[Array], by_row: list[Array]) -> Array:
    """A row of features for each row and lead, from columns of shape (rows, leads) and (rows,), and the lead itself."""
    count, leads = by_lead[0].shape
    rows = np.empty((count, leads, len(by_lead) + len(by_row) + 1), np.float32)
    rows[:, :, : len(by_lead)] = np.stack(by_lead, axis=-1)
    rows[:, :, len(by_lead) : -1] = np.stack(by_row, axis=-1)[:, None]
    rows[:, :, -1] = np.arange(leads)
    return rows.reshape(count * leads, -1)
