"""Error measures."""

from typing import NamedTuple

import numpy as np

from hpcpower.learning.forest import Array


class Errors(NamedTuple):
    jobs: int
    mape: float
    weighted_mape: float  # by node-hours
    mae_w: float
    r2: float  # NaN where the truth never varies


def percent_errors(truth: Array, guess: Array) -> Array:
    return np.asarray(100 * np.abs(guess - truth) / truth)


def r_squared(truth: Array, guess: Array) -> float:
    variance = float(truth.var())
    return 1 - float(np.square(guess - truth).mean()) / variance if variance > 1e-12 else float("nan")


def errors(truth: Array, guess: Array, node_hours: Array) -> Errors:
    percent = percent_errors(truth, guess)
    weighted = np.average(percent, weights=node_hours if node_hours.any() else None)
    mae = np.abs(guess - truth).mean()
    return Errors(len(truth), float(percent.mean()), float(weighted), float(mae), r_squared(truth, guess))
