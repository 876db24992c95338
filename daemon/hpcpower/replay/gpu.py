"""Trains the GPU forecast on each workload's earlier runs, and scores it on the later ones."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcpower.domain.errors import InputError
from hpcpower.forecast.gpu.fitting import fit, warm_steps
from hpcpower.forecast.gpu.forecaster import Forecast
from hpcpower.forecast.gpu.settings import TARGETS, GpuSettings
from hpcpower.learning.forest import Array
from hpcpower.learning.leads import against_persistence
from hpcpower.learning.windows import Series
from hpcpower.replay.gpu_caps import compare_caps

TRAINING_TENTHS = 7


class Run(NamedTuple):
    name: str
    run: str
    times_us: Array
    values: Array  # (samples, targets)


class Evaluation(NamedTuple):
    summary: dict[str, Any]
    runs: list[str]  # of each window
    times_us: Array  # (windows, 1 + leads), the origin first
    forecast: Forecast
    past: Array
    truth: Array


def split(runs: Sequence[Run], horizon: int) -> tuple[list[Array], list[tuple[Run, int]], str]:
    """The training traces, each tested run with the first sample that may be forecast, and the rule in words."""
    by_name = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.times_us[0]):
        by_name[run.name].append(run)
    training = [run for own in by_name.values() for run in own[: len(own) * TRAINING_TENTHS // 10]]
    tested = [run for own in by_name.values() for run in own[len(own) * TRAINING_TENTHS // 10 :]]
    # The GPUs of one node run side by side, often in step: one would give away the other's future.
    first_us = max((run.times_us[0] for run in runs), default=0)
    if training and any(run.times_us[min(horizon, len(run.times_us) - 1)] < first_us for run in runs):
        return [run.values for run in training], [(run, 0) for run in tested], "each name's first 70% of runs"
    cuts = [(run, len(run.values) * TRAINING_TENTHS // 10) for run in runs]
    return [run.values[:cut] for run, cut in cuts], cuts, "the first 70% of each trace"


def evaluate(
    runs: Sequence[Run], settings: GpuSettings, progress: Callable[[float], None] = lambda done: None
) -> Evaluation:
    horizon = settings.horizon
    training, tested, rule = split(runs, horizon)
    series = Series([run.values for run, _ in tested])
    origins = series.origins(warm_steps(settings), horizon, horizon)
    origins = origins[series.position[origins] + 1 >= np.array([first for _, first in tested])[series.owner[origins]]]
    if not len(origins):
        raise InputError(
            f"After training on {rule}, no {horizon} samples are left to score a forecast on that follow "
            f"{warm_steps(settings)} others. Record for longer, or lower --context and --horizon."
        )
    fitted = fit(training, settings, progress)
    past, truth = series.past(origins, settings.context), series.future(origins, horizon)
    forecast = fitted.best.forecast(past)
    peaked = ~np.isnan(forecast.peak_w + truth[:, :, 0].sum(axis=1))
    summary = {
        "model": settings.model,
        "trained_on": rule,
        "training_runs": len(training),
        "tested_runs": len(tested),
        "step_s": float(np.median(np.concatenate([np.diff(run.times_us) for run in runs]))) / 1e6,
        "horizon": horizon,
        "chosen": fitted.best.chosen,
        "scores": _scores(forecast, past, truth),
        "models": {name: _scores(member.forecast(past), past, truth) for name, member in fitted.members.items()},
        "validation": {name: dict(zip(TARGETS, each, strict=True)) for name, each in fitted.best.validation.items()},
        "training_cpu_s": fitted.cpu_s,
        "peak_coverage": _share(truth[peaked, :, 0].max(axis=1) <= forecast.peak_w[peaked]),
        "caps": compare_caps(
            truth[:, :, 0], forecast.peak_w, max(float(np.fmax.reduce(run.values[:, 0], initial=0)) for run in runs)
        ),
    }
    times_us = np.concatenate([run.times_us for run, _ in tested])[origins[:, None] + np.arange(horizon + 1)]
    return Evaluation(summary, [tested[n][0].run for n in series.owner[origins]], times_us, forecast, past, truth)


def _scores(forecast: Forecast, past: Array, truth: Array) -> dict[str, dict[str, float]]:
    scores = {}
    for n, target in enumerate(TARGETS):
        actual, point, upper = truth[..., n], forecast.point[..., n], forecast.upper[..., n]
        if (known := ~np.isnan(actual - past[:, -1:, n])).any():
            scores[target] = against_persistence(actual, point, past[:, -1:, n])._asdict() | {
                "mse": float(np.square(actual - point)[known].mean()),
                "upper_coverage": _share((actual <= upper)[known]),
                "upper_margin": float((upper - point)[known].mean()),
            }
    return scores


def _share(flags: Array) -> float:
    return float(flags.mean()) if flags.size else float("nan")
