"""Trains the load forecast on the start of a record, and scores it on the rest."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hpcpower.domain.errors import InputError
from hpcpower.forecast.load.cluster import Cluster
from hpcpower.forecast.load.forecaster import fit
from hpcpower.forecast.load.settings import METRICS, LoadSettings
from hpcpower.learning.forest import Array
from hpcpower.learning.leads import against_persistence
from hpcpower.learning.windows import Series

TRAINING_TENTHS = 7
# For PACR, where no tolerance is given: this share of the metric's mean in training.
TOLERANCE_SHARE = 0.1


class Plan(NamedTuple):
    settings: LoadSettings
    ablations: tuple[str, ...] = ()  # parts of the hybrid, each left out in turn
    missing_pct: tuple[float, ...] = ()
    tolerances: Mapping[str, float] = {}


class Evaluation(NamedTuple):
    summary: dict[str, Any]
    forecast: Array  # (origins, leads, metrics)
    truth: Array
    last: Array  # (origins, 1, metrics)


def origin_times(times_s: Array, horizon: int) -> Array:
    """One for each horizon of the last 30% of the recorded times."""
    distinct = np.unique(times_s)
    return distinct[len(distinct) * TRAINING_TENTHS // 10 :: horizon]


def evaluate(
    cluster: Cluster, origins: Array, plan: Plan, progress: Callable[[float], None] = lambda done: None
) -> Evaluation:
    settings, count = plan.settings, len(METRICS)
    training = cluster.until(int((origins % cluster.steps).min()))
    truth = Series(list(cluster.values)).future(origins, settings.horizon)[:, :, :count]
    last = cluster.recorded(origins)[:, None, :count]
    scored = [n for n in range(count) if not np.isnan(truth[..., n] - last[..., n]).all()]
    if not scored:
        raise InputError("The last 30% of the record has no two readings of one node to score a forecast on.")
    seen = np.nan_to_num(training.values).sum(axis=(0, 1)) / np.maximum((training.values >= 0).sum(axis=(0, 1)), 1)
    tolerances = {METRICS[n]: plan.tolerances.get(METRICS[n], TOLERANCE_SHARE * float(seen[n])) for n in scored}

    def scores(guess: Array) -> dict[str, Any]:
        return {METRICS[n]: _score(truth[..., n], guess[..., n], last[..., n], tolerances[METRICS[n]]) for n in scored}

    fits = 1 + len(plan.ablations)
    forecaster, validation, cpu_s = fit(training, settings, lambda done: progress(done / fits))
    forecast = forecaster.forecast(cluster, origins)
    models = {
        name: scores(forecaster.only(name).forecast(cluster, origins)) for name in ("persistence", *forecaster.members)
    }
    ablations = {}
    for number, part in enumerate(plan.ablations, 1):
        progress(number / fits)
        reduced = dataclasses.replace(settings, model="hybrid", without=(*settings.without, part))
        ablations[part] = scores(fit(training, reduced).forecaster.forecast(cluster, origins))
    missing = {}
    for percent in plan.missing_pct:
        lost = np.random.default_rng(0).random(cluster.values.shape, np.float32) < percent / 100
        damaged = dataclasses.replace(cluster, values=np.where(lost, np.nan, cluster.values))
        guess = forecaster.forecast(damaged, origins)
        # A node's only reading so far may be among the lost; the paper puts the training mean in its place.
        missing[f"{percent:g}"] = scores(np.where(np.isnan(guess), seen[:count], guess))
    summary = {
        "model": settings.model,
        "nodes": len(cluster.nodes),
        "step_s": cluster.step_s,
        "horizon": settings.horizon,
        "training_steps": training.steps,
        "chosen": {METRICS[n]: forecaster.choices[n]._asdict() for n in scored},
        "tolerances": tolerances,
        "scores": scores(forecast),
        "models": models,
        "validation": {name: {METRICS[n]: ratios[n] for n in scored} for name, ratios in validation.items()},
        "training_cpu_s": cpu_s,
        "ablations": ablations,
        "missing": missing,
    }
    return Evaluation(summary, forecast, truth, last)


def _score(truth: Array, guess: Array, last: Array, tolerance: float) -> dict[str, float]:
    errors = np.abs(truth - guess)[~np.isnan(truth - last)]
    return against_persistence(truth, guess, last)._asdict() | {"pacr": float((errors <= tolerance).mean())}
