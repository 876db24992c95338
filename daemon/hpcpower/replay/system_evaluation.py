"""Scores system forecasts: the mean power of the next half hour, every half hour."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.learning.forest import Array
from hpcpower.predict.settings import DAY_S
from hpcpower.replay.running import Curves
from hpcpower.replay.running_evaluation import STEEPEST, matched
from hpcpower.replay.simulate_workload import Run, build_workload
from hpcpower.replay.system import replay_system

MAX_DAYS = 800


class Evaluation(NamedTuple):
    forecasts: pd.DataFrame  # with `actual_w`
    summary: dict[str, Any]


def _recorded(runs: Sequence[Run], jobs: Sequence[Job]) -> tuple[Array, Array]:
    """The times at which the machine's power changes, and what it is from each on."""
    starts_s = {job.key: job.start_s or 0 for job in jobs}
    times_s: list[float] = []
    changes_w: list[float] = []
    for run in runs:
        (ends_s, node_w), start_s = run.steps(), starts_s[run.job.key]
        levels_w = [0.0, *(run.job.request.nodes * node_w).tolist(), 0.0]
        times_s += (start_s, *(start_s + ends_s).tolist())
        changes_w += (after - before for before, after in pairwise(levels_w))
    moments_s, places = np.unique(times_s, return_inverse=True)
    return moments_s, np.bincount(places, changes_w).cumsum().round(3)


def evaluate_system(
    jobs: Sequence[Job],
    by_id: Mapping[str, tuple[Array, Array]] | None,
    settings: ForecastSettings,
    baselines: Sequence[str],
    warmup_days: float,
    *,
    logged: bool,
    progress: Callable[[float], None] = lambda done: None,
) -> Evaluation:
    curves: Curves = {}
    if by_id is not None:
        known = {job.key for job in jobs}
        jobs, curves, _ = matched(jobs, by_id)
        jobs = [job for job in jobs if job.key in known]
        curves = {key: curve for key, curve in curves.items() if key in known}
    starts_s, horizon_s = [job.start_s or 0 for job in jobs], settings.horizon_s
    days = (max(starts_s) - min(starts_s)) / DAY_S
    if days > MAX_DAYS:
        raise InputError(f"The jobs' starts span {days:,.0f} days; a replay takes at most {MAX_DAYS}. Is a date wrong?")
    origins_s = range(min(starts_s) + int(min(warmup_days, days) * DAY_S), max(starts_s) - horizon_s, horizon_s)
    if not origins_s:
        raise InputError(
            f"The jobs' starts span {days:.2g} days, and nothing follows the warm-up. Lower --warmup-days."
        )
    runs = build_workload(jobs, by_id)
    steady_w = {run.job.key: run.avg_node_w for run in runs if run.job.key not in curves}
    names = list(dict.fromkeys([settings.model, *baselines]))
    models = [replace(settings, model=name) for name in names]
    replayed = replay_system(jobs, curves, steady_w, models, origins_s, logged=logged, progress=progress)

    moments_s, power_w = _recorded(runs, jobs)
    origins = np.array(origins_s)
    energy_j = np.interp(
        [*origins, origins[-1] + horizon_s], moments_s, np.cumsum([0, *power_w[:-1] * np.diff(moments_s)])
    )
    actual_w, now_w = np.diff(energy_j) / horizon_s, power_w[np.searchsorted(moments_s, origins, side="right") - 1]
    means_w = [np.array([(f.power_w[-1], f.lower_w[-1], f.upper_w[-1]) for f in each]).T for each in replayed.forecasts]
    scores = {name: _scores(actual_w, each[0], now_w) for name, each in zip(names, means_w, strict=True)}
    table = pd.DataFrame(dict(zip(("power_w", "lower_w", "upper_w"), means_w[0], strict=True)) | {"actual_w": actual_w})
    table.insert(0, "origin", pd.to_datetime(origins, unit="s", utc=True))
    summary = {
        "model": settings.model,
        "schedule": "logged" if logged else "blind",
        "origins": len(origins),
        "band_coverage": float(table.actual_w.between(table.lower_w - 1, table.upper_w + 1).mean()),
        "band_width_w": float((table.upper_w - table.lower_w).mean()),
        "models": {**scores, "same as now": _scores(actual_w, now_w, now_w)},
        "endings": _endings(*replayed.endings.T),
    }
    return Evaluation(table, summary)


def _scores(actual_w: Array, power_w: Array, now_w: Array) -> dict[str, float | None]:
    """Relative errors leave out the half hours in which no job ran."""
    errors_w, ramps_w, busy = np.abs(power_w - actual_w), np.abs(now_w - actual_w), actual_w > 1
    errors, ramps = errors_w[busy] / actual_w[busy], ramps_w[busy] / actual_w[busy]
    steep = ramps_w >= np.quantile(ramps_w, STEEPEST)
    return {
        "error_pct": 100 * float(errors.mean()) if busy.any() else None,
        "mae_w": float(errors_w.mean()),
        "ratio": float(errors.sum() / ramps.sum()) if ramps.any() else None,
        "steep_ratio": float(errors_w[steep].sum() / ramps_w[steep].sum()) if ramps_w.any() else None,
    }


def _endings(chances: Array, ended: Array) -> dict[str, float] | None:
    """The Brier score of the chance that a job ends within the horizon, beside that of the best constant."""
    if not len(ended):
        return None
    return {
        "expected_share": float(chances.mean()),
        "actual_share": float(ended.mean()),
        "brier": float(np.square(chances - ended).mean()),
        "constant_brier": float(ended.var()),
    }
