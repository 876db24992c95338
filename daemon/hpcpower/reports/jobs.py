"""The tables and the page of `evaluate jobs`."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpower.replay.jobs_evaluation import OURS, Evaluation
from hpcpower.reports.page import COLOURS, Plot, Table, plot, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Summary = Mapping[str, Any]

SHOWN_USERS = 10
_NAMES = {"avg_node_w": "Average", "max_node_w": "Maximum", "min_node_w": "Minimum"}
_BOUNDS = {"upper_node_w": "Average", "upper_max_node_w": "Maximum"}
_ERROR_HEADERS = ("MAPE %", "By node-hours %", "MAE W", "R²")


def headline(summary: Summary) -> str:
    moment = "their start" if summary["at"] == "start" else "submission"
    text = f"{summary['jobs']:,} jobs predicted at {moment} by the {summary['model']} model, {summary['setting']}. "
    if not summary["measured_jobs"]:
        return text + "None has measured power, so only run times are scored."
    own = summary["power"]["avg_node_w"][OURS]
    return text + (
        f"On the {summary['measured_jobs']:,} with measured power, the average watts per node were off by "
        f"{own['mape']:.1f}% ({own['weighted_mape']:.1f}% weighted by node-hours)."
    )


def tables(summary: Summary) -> list[Table]:
    return [table for table in _tables(summary) if table.rows]


def _tables(summary: Summary) -> Iterator[Table]:
    for target, name in _NAMES.items():
        rows = [(model, *_error_cells(each)) for model, each in summary["power"].get(target, {}).items()]
        yield Table(f"{name} watts per node", ("Model", *_ERROR_HEADERS), rows)
    yield Table(
        "95% upper bounds",
        ("Bound on", "Jobs covered", "Sum over the truth"),
        [(_BOUNDS[name], f"{b['coverage']:.1%}", f"{b['over_truth']:.2f}") for name, b in summary["bounds"].items()],
    )
    yield Table(
        "Daily system power",
        ("From each job's", "Mean error %", "R²"),
        [(_NAMES[name], f"{each['mean_error_pct']:.1f}", _r2(each)) for name, each in summary["system"].items()],
    )
    yield Table(
        "Run time",
        ("Predicted by", "Mean error, minutes"),
        [(name, f"{minutes:,.1f}") for name, minutes in summary["runtime_mae_min"].items()],
    )
    yield Table(
        "Largest users",
        ("User", "Jobs", "Node-hours", "MAPE %"),
        [
            (user["user"] or None, f"{user['jobs']:,}", f"{user['node_hours']:,.0f}", f"{user['mape']:.1f}")
            for user in summary["users"][:SHOWN_USERS]
            if len(summary["users"]) > 1
        ],
    )
    yield Table(
        "Window and refit period",
        ("Window, days", "Period, days", "Refits", *_ERROR_HEADERS),
        [(f"{r['window_days']:g}", f"{r['refit_days']:g}", r["refits"], *_error_cells(r)) for r in summary["sweep"]],
    )


def _error_cells(errors: Summary) -> tuple[str | None, ...]:
    return f"{errors['mape']:.1f}", f"{errors['weighted_mape']:.1f}", f"{errors['mae_w']:.1f}", _r2(errors)


def _r2(errors: Summary) -> str | None:
    return None if math.isnan(errors["r2"]) else f"{errors['r2']:.2f}"


def html(evaluation: Evaluation, source: str) -> str:
    summary = evaluation.summary
    method = "Each prediction used only what had been reported before it. MAPE is the mean absolute percentage error."
    return render(f"Job power prediction: {source}", [headline(summary), method, *_plots(evaluation), *tables(summary)])


def _plots(evaluation: Evaluation) -> Iterator[Plot]:
    summary = evaluation.summary
    if not summary["measured_jobs"]:
        return
    yield plot("Error of the average watts per node", partial(_draw_models, summary["power"]["avg_node_w"]))
    yield plot("Predicted against measured", partial(_draw_jobs, evaluation), "On the line, a prediction was exact.", 4)
    note = "The scored jobs' watts, summed for each hour in which they ran and averaged over the day (UTC)."
    yield plot("System power by day", partial(_draw_days, summary["system"]["avg_node_w"]), note)
    if len(summary["users"]) > 1:
        yield plot("Error by user", partial(_draw_users, [user["mape"] for user in summary["users"]]))


def _draw_models(scores: Summary, axes: "Axes") -> None:
    places = np.arange(len(scores))
    for shift, key, label in ((-0.2, "mape", "by job"), (0.2, "weighted_mape", "by node-hours")):
        axes.bar_label(axes.bar(places + shift, [each[key] for each in scores.values()], 0.4, label=label), fmt="%.1f")
    axes.set_xticks(places, list(scores))
    axes.set(ylabel="MAPE, %")
    axes.margins(y=0.3)


def _draw_jobs(evaluation: Evaluation, axes: "Axes") -> None:
    known = evaluation.truth.avg_node_w.notna()
    actual, predicted = evaluation.truth.avg_node_w[known], evaluation.predicted.avg_node_w[known]
    low, high = 0.95 * min(actual.min(), predicted.min()), 1.05 * max(actual.max(), predicted.max())
    cells = axes.hexbin(actual, predicted, gridsize=50, mincnt=1, cmap="viridis_r", extent=(low, high, low, high))
    axes.figure.colorbar(cells, label="jobs")
    axes.plot([low, high], [low, high], color=COLOURS[1], linewidth=1)
    axes.set(xlabel="measured, W per node", ylabel="predicted, W per node")


def _draw_days(system: Summary, axes: "Axes") -> None:
    days = np.array(system["days"], "datetime64[D]")
    for key, label in (("actual_w", "measured"), ("predicted_w", "predicted")):
        axes.plot(days, np.array(system[key]) / 1000, marker="o", markersize=3, label=label)
    axes.set(ylabel="kW", ylim=(0, None))


def _draw_users(errors: list[float], axes: "Axes") -> None:
    axes.hist(errors, bins=20)
    axes.set(xlabel="MAPE of a user's jobs, %", ylabel="users")
