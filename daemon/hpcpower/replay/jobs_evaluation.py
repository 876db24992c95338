"""One evaluation of submit-time prediction: the replay, its baselines and a sweep of the window and the period."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job
from hpcpower.predict.published import Embedder
from hpcpower.predict.settings import DAY_S, ModelSettings
from hpcpower.replay import jobs_scores
from hpcpower.replay.jobs import FIGURES, Curves, replay_jobs
from hpcpower.replay.jobs_baselines import last_two_runtimes_s, published_watts
from hpcpower.replay.jobs_scores import TARGETS

OFFLINE_TRAINING_SHARE = 0.7
OURS = "hpcpower"


@dataclass(frozen=True)
class Plan:
    settings: ModelSettings
    warmup_days: float
    at_start: bool = False
    offline: bool = False
    baselines: Sequence[str] = ()
    sweep_window_days: Sequence[float] = ()
    sweep_refit_days: Sequence[float] = ()


class Evaluation(NamedTuple):
    """The two tables have a row for each job submitted after the warm-up. The summary is fit for JSON."""

    truth: pd.DataFrame
    predicted: pd.DataFrame
    summary: dict[str, Any]


def evaluate_jobs(
    jobs: Sequence[Job],
    plan: Plan,
    embedder: Embedder | None = None,
    curves: Curves | None = None,
    progress: Callable[[float], None] = lambda done: None,
) -> Evaluation:
    everything = jobs_scores.outcomes(jobs)
    first_s, submit_s = everything.start_s.min(), everything.submit_s.to_numpy()
    settings = plan.settings
    if plan.offline:
        from_s = np.sort(submit_s)[int(len(jobs) * OFFLINE_TRAINING_SHARE)]
        settings = replace(settings, window_days=(from_s - first_s) / DAY_S + 1 if from_s > first_s else 1)
        fit_times_s = np.full(len(jobs), from_s)
    else:
        from_s, period_s = first_s + plan.warmup_days * DAY_S, settings.refit_days * DAY_S
        fit_times_s = from_s + (submit_s - from_s) // period_s * period_s
    scored = submit_s >= from_s
    if not scored.any():
        days = max(submit_s.max() - first_s, 0) / DAY_S
        raise InputError(f"No job was submitted after the warm-up: the log spans {days:.1f} days. Lower --warmup-days.")
    truth = everything[scored]
    labelled = truth.avg_node_w.notna().any()
    baselines = plan.baselines if labelled else ()
    sweep = list(product(plan.sweep_window_days, plan.sweep_refit_days))

    def advance(stage: int, done: float) -> None:
        progress((stage + done) / (1 + len(baselines) + len(sweep)))

    def replay(stage: int, settings: ModelSettings) -> tuple[pd.DataFrame, int]:
        once_s = from_s if plan.offline else None
        run = replay_jobs(
            jobs, settings, embedder=embedder, curves=curves, fit_once_s=once_s, progress=partial(advance, stage)
        )
        return pd.DataFrame(run.at_start if plan.at_start else run.at_submit, columns=FIGURES)[scored], run.refits

    predicted, refits = replay(0, settings)
    guesses = {OURS: predicted}
    fit_times_s = np.where(scored & everything.avg_node_w.notna(), fit_times_s, np.nan)
    for stage, name in enumerate(baselines, 1):
        watts = published_watts(jobs, fit_times_s, replace(settings, name=name), embedder, partial(advance, stage))
        guesses[name] = pd.DataFrame(watts, columns=TARGETS)[scored]
    runtimes_s = {
        OURS: predicted.runtime_s.to_numpy(),
        "user's last two jobs": last_two_runtimes_s(jobs)[scored],
        "time limit": truth.time_limit_s.to_numpy(),
    }
    summary: dict[str, Any] = {
        "model": settings.name,
        "setting": "offline" if plan.offline else "online",
        "at": "start" if plan.at_start else "submit",
        "jobs": len(truth),
        "measured_jobs": int(truth.avg_node_w.count()),
        "refits": refits,
        "power": jobs_scores.power_scores(truth, guesses),
        "bounds": jobs_scores.bound_scores(truth, predicted),
        "runtime_mae_min": jobs_scores.runtime_scores(truth, runtimes_s),
        "energy_error_pct": jobs_scores.energy_error_pct(truth, predicted),
        "users": jobs_scores.user_scores(truth, predicted),
        "system": jobs_scores.system_scores(truth, predicted),
        "sweep": [],
    }
    for stage, (window_days, refit_days) in enumerate(sweep if labelled else (), 1 + len(baselines)):
        tried, refits = replay(stage, replace(settings, window_days=window_days, refit_days=refit_days))
        scores = jobs_scores.power_scores(truth, {OURS: tried})["avg_node_w"][OURS]
        summary["sweep"].append({"window_days": window_days, "refit_days": refit_days, "refits": refits, **scores})
    return Evaluation(truth, predicted, summary)
