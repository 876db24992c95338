"""Bounds and scores of forecasts that run several leads ahead."""

import math
from typing import NamedTuple

import numpy as np

from hpcpower.learning.forest import Array


class Score(NamedTuple):
    points: int
    mae: float
    persistence_mae: float
    ratio: float  # NaN where persistence is never wrong


def margins(excess: Array, level: float) -> Array:
    """For each lead, what to add to a forecast so that a share `level` of outcomes lies below it (split conformal).

    `excess` is (rows, leads): outcome less forecast on rows that were not trained on, NaN where unknown. Divide it by
    a row's expected spread, and multiply the margins by it, for bounds that adapt. A lead with no outcome gets NaN.
    """
    ordered = np.sort(np.vstack([excess, np.full(excess.shape[1], np.nan)]), axis=0)
    counts = np.count_nonzero(~np.isnan(excess), axis=0)
    ranks = (np.ceil if level >= 0.5 else np.floor)((counts + 1) * level)
    rows = np.clip(ranks, 1, np.maximum(counts, 1)).astype(np.intp) - 1
    return np.asarray(ordered[rows, np.arange(excess.shape[1])])


def against_persistence(truth: Array, guess: Array, last: Array) -> Score:
    """Mean absolute errors where both the truth and the last value seen are known. The three broadcast together."""
    truth, guess, last = np.broadcast_arrays(truth, guess, last)
    known = ~(np.isnan(truth) | np.isnan(last))
    if not known.any():
        return Score(0, math.nan, math.nan, math.nan)
    mae, persistence = (float(np.abs(truth - each)[known].mean(dtype=np.float64)) for each in (guess, last))
    return Score(int(known.sum()), mae, persistence, mae / persistence if persistence else math.nan)
