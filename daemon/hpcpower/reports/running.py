"""The results of `evaluate running`, as tables and as a page."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpower.replay.running_evaluation import Evaluation
from hpcpower.reports.page import Table, plot, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_DRAWN = 200


def figure(value: float | None, form: str) -> str | None:
    return None if value is None or math.isnan(value) else format(value, form)


def score_table(title: str, models: Mapping[str, Any], columns: Mapping[str, tuple[str, str]], note: str) -> Table:
    """`columns` maps a header to a score's key and its format."""
    rows = [[name, *(figure(scores[key], form) for key, form in columns.values())] for name, scores in models.items()]
    return Table(title, ["Model", *columns], rows, note)


def _minutes(time_s: float) -> str:
    return f"{time_s:g} s" if time_s < 120 else f"{time_s / 60:.3g} min"


def headline(summary: Mapping[str, Any]) -> str:
    own = summary["models"][summary["model"]]
    share = f", {ratio} of persistence's" if (ratio := figure(own["ratio"], ".3f")) else ""
    return (
        f"{summary['model']} ({', '.join(own['members'])}): a mean error of {own['mae_w']:.1f} W per node{share}, "
        f"over {summary['points']:,} forecasts of {summary['jobs']:,} jobs."
    )


def _split(summary: Mapping[str, Any], by: str, headers: Sequence[str]) -> Table:
    rows = [[name, *(figure(v, ".2f") for v in s[f"relative_pct_by_{by}"])] for name, s in summary["models"].items()]
    return Table(f"Relative error by {by}, %", ["Model", *headers], rows)


def tables(summary: Mapping[str, Any]) -> list[Table]:
    columns = {
        "Error, W": ("mae_w", ".2f"),
        "Of persistence": ("ratio", ".3f"),
        "On the steepest tenth": ("steep_ratio", ".3f"),
        "Relative, %": ("relative_pct", ".2f"),
        "RMSEP, %": ("rmsep_pct", ".2f"),
        "In the 90% band": ("band_coverage", ".1%"),
    }
    note = "Persistence forecasts the last sample. RMSEP is each job's root mean square error over the highest watts."
    leads = range(1, len(summary["models"]["persistence"]["relative_pct_by_lead"]) + 1)
    return [
        score_table("Accuracy", summary["models"], columns, note),
        _split(summary, "lead", [_minutes(lead * summary["step_s"]) for lead in leads]),
        _split(summary, "age", [f"from {_minutes(edge_s)}" for edge_s in summary["age_edges_s"]]),
    ]


def html(evaluation: Evaluation, source: str) -> str:
    forecasts, summary, truth_w = evaluation
    known = forecasts.assign(actual_w=truth_w)[
        (forecasts.time - forecasts.origin).dt.total_seconds() == summary["step_s"]
    ]
    job_id = known.groupby("job_id").actual_w.count().idxmax()
    shown = known[known.job_id == job_id][:MOST_DRAWN]

    def by_age(axes: "Axes") -> None:
        edges = [_minutes(edge_s) for edge_s in summary["age_edges_s"]]
        for name, scores in summary["models"].items():
            axes.plot(edges, np.array(scores["relative_pct_by_age"], float), marker="o", label=name)
        axes.set(xlabel="Age of the job", ylabel="Relative error, %", ylim=0)

    def one_job(axes: "Axes") -> None:
        axes.fill_between(shown.time, shown.lower_w, shown.upper_w, alpha=0.2, label="90% band")
        axes.plot(shown.time, shown.node_w, label="forecast")
        axes.plot(shown.time, shown.actual_w, label="recorded")
        axes.set(ylabel="Watts per node")

    plots = [plot("Error by age", by_age), plot(f"The longest job, {job_id}, one step ahead", one_job)]
    return render(f"Running-job forecasts on {source}", [headline(summary), *tables(summary), *plots])
