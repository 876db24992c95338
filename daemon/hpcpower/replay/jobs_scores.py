"""Scores a replay's predictions against what the jobs then did."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hpcpower.domain.job import Job
from hpcpower.learning.forest import Array
from hpcpower.learning.metrics import errors, percent_errors, r_squared

TARGETS = ("min_node_w", "avg_node_w", "max_node_w")
HOUR_S, DAY_HOURS = 3600, 24


def outcomes(jobs: Sequence[Job]) -> pd.DataFrame:
    """Of labels in two scopes, only those of the commoner are kept."""
    table = pd.DataFrame(
        [(j.key.job_id, j.request.user, j.request.nodes, j.key.submit_s, j.start_s, j.end_s) for j in jobs],
        columns=["job_id", "user", "nodes", "submit_s", "start_s", "end_s"],
    )
    table["runtime_s"] = table.end_s - table.start_s
    table["node_hours"] = table.nodes * table.runtime_s / HOUR_S
    table["time_limit_s"] = np.array([job.request.time_limit_s for job in jobs], float)
    scopes = pd.Series([job.label and job.label.scope for job in jobs])
    kept = scopes.isin(scopes.mode()[:1])
    for target in TARGETS:
        watts = np.array([getattr(job.label, target, None) for job in jobs], float)
        table[target] = np.where(kept & (watts > 0), watts, np.nan)
    return table


def power_scores(truth: pd.DataFrame, guesses: Mapping[str, pd.DataFrame]) -> dict[str, dict[str, dict[str, float]]]:
    """By target, then by model. A baseline that had no history yet is scored on the jobs that it could answer."""
    scores: dict[str, dict[str, dict[str, float]]] = {}
    for target in TARGETS:
        for name, guess in guesses.items():
            if (known := truth[target].notna() & guess[target].notna()).any():
                columns = (truth[target], guess[target], truth.node_hours)
                scores.setdefault(target, {})[name] = errors(*(each[known].to_numpy() for each in columns))._asdict()
    return scores


def bound_scores(truth: pd.DataFrame, guess: pd.DataFrame) -> dict[str, dict[str, float]]:
    scores = {}
    for target, bound in (("avg_node_w", "upper_node_w"), ("max_node_w", "upper_max_node_w")):
        if (known := truth[target].notna()).any():
            actual, upper = truth[target][known], guess[bound][known]
            scores[bound] = {"coverage": float((actual <= upper).mean()), "over_truth": upper.sum() / actual.sum()}
    return scores


def user_scores(truth: pd.DataFrame, guess: pd.DataFrame) -> list[dict[str, Any]]:
    """For the average, with the largest consumers first."""
    table = truth.assign(error=percent_errors(truth.avg_node_w.to_numpy(), guess.avg_node_w.to_numpy()))
    by_user = table[table.error.notna()].groupby("user", as_index=False)
    users = by_user.agg(jobs=("error", "size"), node_hours=("node_hours", "sum"), mape=("error", "mean"))
    users = users.sort_values("node_hours", ascending=False)
    return [dict(zip(users.columns, row, strict=True)) for row in users.itertuples(index=False)]


def system_scores(truth: pd.DataFrame, guess: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """The paper's equation 4: an hour's power is the sum over the jobs that ran in it; a day's, the mean of those."""
    scores = {}
    for target in TARGETS:
        if not (known := truth[target].notna()).any():
            continue
        jobs = truth[known]
        first_day = int(jobs.start_s.min()) // (HOUR_S * DAY_HOURS)
        begin, end = ((jobs[c].to_numpy() // HOUR_S - first_day * DAY_HOURS).astype(int) for c in ("start_s", "end_s"))
        running, actual, predicted = (
            _daily(begin, end, (jobs.nodes * node_w).to_numpy()) for node_w in (1, jobs[target], guess[target][known])
        )
        days = np.flatnonzero(running > 0)
        actual, predicted = actual[days], predicted[days]
        scores[target] = {
            "mean_error_pct": float(percent_errors(actual, predicted).mean()),
            "r2": r_squared(actual, predicted),
            "days": (first_day + days).astype("datetime64[D]").astype(str).tolist(),
            "actual_w": actual.tolist(),
            "predicted_w": predicted.tolist(),
        }
    return scores


def _daily(begin: Array, end: Array, power_w: Array) -> Array:
    hours = (int(end.max()) // DAY_HOURS + 1) * DAY_HOURS
    changes = np.bincount(begin, power_w, hours + 1) - np.bincount(end + 1, power_w, hours + 1)
    return np.asarray(changes.cumsum()[:hours].reshape(-1, DAY_HOURS).mean(axis=1))


def runtime_scores(truth: pd.DataFrame, guesses_s: Mapping[str, Array]) -> dict[str, float]:
    """Mean absolute error in minutes."""
    gaps = {name: (truth.runtime_s - guess_s).abs()[truth.runtime_s > 0] for name, guess_s in guesses_s.items()}
    return {name: float(gap.mean()) / 60 for name, gap in gaps.items() if gap.notna().any()}


def energy_error_pct(truth: pd.DataFrame, guess: pd.DataFrame) -> float | None:
    """The sum of the jobs' absolute errors, as a share of their energy."""
    actual, predicted = (table.avg_node_w * table.runtime_s * truth.nodes for table in (truth, guess))
    gaps = (predicted - actual).abs()
    total = actual[gaps.notna()].sum()
    return float(100 * gaps.sum() / total) if total else None
