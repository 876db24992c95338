"""Scores running-job forecasts against the curves that followed."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job, JobState, Request, RunKey
from hpcpower.forecast.settings import MAX_STEP_S, ForecastSettings
from hpcpower.learning.forest import Array
from hpcpower.learning.leads import against_persistence
from hpcpower.predict.settings import DAY_S
from hpcpower.replay.running import Curves, Replayed, Samples, replay_running

AGE_EDGES = (0, 1, 3, 6, 12, 24, 72)  # in steps
STEEPEST = 0.9


class Evaluation(NamedTuple):
    forecasts: pd.DataFrame
    summary: dict[str, Any]
    truth_w: Array  # for each row of `forecasts`


def matched(jobs: Sequence[Job], by_id: Mapping[str, tuple[Array, Array]]) -> tuple[list[Job], Curves, int]:
    """Gives each sample to the run of that id that began last before it, and stretches runs to hold their samples.

    A curve whose job is unknown gets a job that asked for nothing; their count is returned.
    """
    runs: defaultdict[str, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.start_s or 0):
        runs[job.key.job_id].append(job)
    unknown = [job_id for job_id in by_id if job_id not in runs]
    if len(unknown) == len(by_id):
        example = f"the curves have ids such as {unknown[0]!r}" if unknown else "the curves have no readings"
        raise InputError(f"No curve belongs to a job: {example}, and the jobs {jobs[0].key.job_id!r}.")
    for job_id in unknown:
        first_s = int(by_id[job_id][0][0])
        runs[job_id] = [Job(RunKey("", job_id, first_s), Request(), JobState.ENDED, first_s, first_s)]
    curves = {}
    for job_id, (times_s, node_w) in by_id.items():
        cuts = np.searchsorted(times_s, [job.start_s or 0 for job in runs[job_id][1:]])
        for place, own in enumerate(zip(np.split(times_s, cuts), np.split(node_w, cuts), strict=True)):
            if len(own[0]):
                job = runs[job_id][place]
                start_s, end_s = min(job.start_s or 0, int(own[0][0])), max(job.end_s or 0, int(own[0][-1]))
                runs[job_id][place], curves[job.key] = job._replace(start_s=start_s, end_s=end_s), own
    return [job for each in runs.values() for job in each], curves, len(unknown)


def _step_s(curves: Curves) -> int:
    gaps_s = np.concatenate([np.diff(times_s) for times_s, _ in curves.values()])
    if not len(gaps_s):
        raise InputError("No curve has two samples, so there is nothing to forecast.")
    if (step_s := round(np.median(gaps_s))) > MAX_STEP_S:
        raise InputError(f"The samples are {step_s:,} s apart; forecasts need one at least every {MAX_STEP_S:,} s.")
    return int(step_s)


def _truth_w(samples: Samples, scored: slice, times_s: Array, step_s: int) -> Array:
    """The sample of the same run at each time, give or take a quarter of a step; NaN if there is none."""
    places = (samples.run << 40) + samples.time_s - samples.time_s[0]
    order = np.argsort(places)
    wanted = (samples.run[scored, None] << 40) + times_s - samples.time_s[0]
    found = order[np.minimum(np.searchsorted(places[order], wanted - step_s // 4), len(order) - 1)]
    return np.where(np.abs(places[found] - wanted) <= step_s // 4, samples.node_w[found], np.nan)


def evaluate_running(
    jobs: Sequence[Job],
    by_id: Mapping[str, tuple[Array, Array]],
    settings: ForecastSettings,
    baselines: Sequence[str],
    warmup_days: float,
    progress: Callable[[float], None] = lambda done: None,
) -> Evaluation:
    """The step is the data's own, whatever `settings` say."""
    jobs, curves, unknown = matched(jobs, by_id)
    samples, step_s = Samples.of(curves), _step_s(curves)
    from_s = samples.time_s[0] + warmup_days * DAY_S
    scored = slice(int(np.searchsorted(samples.time_s, from_s)), None)
    times_s = samples.time_s[scored, None] + step_s * np.arange(1, settings.steps + 1)
    truth_w = _truth_w(samples, scored, times_s, step_s)
    if np.isnan(truth_w).all():
        days = np.ptp(samples.time_s) / DAY_S
        raise InputError(f"The curves span {days:.2g} days, and nothing follows the warm-up. Lower --warmup-days.")
    names = list(dict.fromkeys([settings.model, *baselines]))
    models = [replace(settings, model=name, step_s=step_s) for name in names]
    results = replay_running(jobs, samples, models, from_s, progress)

    run, last_w = samples.run[scored], samples.node_w[scored, None]
    ages = (samples.time_s[scored] - np.array([times_s[0] for times_s, _ in curves.values()])[run]) // step_s
    results.append(Replayed(np.broadcast_to(last_w[:, None], results[0].band_w.shape), ["persistence"]))
    scores = {
        name: _scores(result, truth_w, last_w, run, ages)
        for name, result in zip([*names, "persistence"], results, strict=True)
    }
    scores["persistence"]["band_coverage"] = None
    summary = {
        "model": settings.model,
        "step_s": step_s,
        "jobs": len(np.unique(run)),
        "points": int(np.count_nonzero(~np.isnan(truth_w))),
        "curves_without_job": unknown,
        "age_edges_s": [edge * step_s for edge in AGE_EDGES],
        "models": scores,
    }
    job_ids = pd.array([key.job_id for key in samples.keys], dtype="string")
    table = {
        "job_id": job_ids.take(np.repeat(run, settings.steps)),
        "origin": pd.to_datetime(np.repeat(samples.time_s[scored], settings.steps), unit="s", utc=True),
        "time": pd.to_datetime(times_s.ravel(), unit="s", utc=True),
    }
    bands = {name: results[0].band_w[:, at].ravel() for at, name in enumerate(("node_w", "lower_w", "upper_w"))}
    return Evaluation(pd.DataFrame(table | bands), summary, truth_w.ravel())


def _scores(result: Replayed, truth_w: Array, last_w: Array, run: Array, ages: Array) -> dict[str, Any]:
    node_w, lower_w, upper_w = np.moveaxis(result.band_w, 1, 0)
    known = ~np.isnan(truth_w)
    errors_w, ramps_w = np.abs(node_w - truth_w), np.abs(truth_w - last_w)
    steep = ramps_w >= np.quantile(ramps_w[known], STEEPEST)
    runs = np.broadcast_to(run[:, None], known.shape)[known]
    counts = np.bincount(runs)
    rmse_w = np.sqrt(np.bincount(runs, errors_w[known] ** 2)[counts > 0] / counts[counts > 0])
    age_band = np.searchsorted(AGE_EDGES, ages, side="right")[:, None] - 1

    def relative_pct(chosen: Array) -> float | None:
        chosen = chosen & known
        return 100 * float(np.mean(errors_w[chosen] / truth_w[chosen])) if chosen.any() else None

    overall = against_persistence(truth_w, node_w, last_w)
    leads = np.arange(truth_w.shape[1])
    return {
        "members": result.members,
        "mae_w": overall.mae,
        "ratio": overall.ratio,
        "relative_pct": relative_pct(known),
        "rmsep_pct": 100 * float(rmse_w.mean() / truth_w[known].max()),
        "steep_ratio": against_persistence(np.where(steep, truth_w, np.nan), node_w, last_w).ratio,
        "band_coverage": float(np.mean(((lower_w <= truth_w) & (truth_w <= upper_w))[known])),
        "relative_pct_by_lead": [relative_pct(leads == lead) for lead in leads],
        "relative_pct_by_age": [relative_pct(age_band == band) for band in range(len(AGE_EDGES))],
    }
