"""The result of `evaluate load`, as tables and as a page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpower.forecast.load.settings import METRICS
from hpcpower.learning.leads import against_persistence
from hpcpower.replay.load import Evaluation
from hpcpower.reports.page import Table, plot, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def headline(summary: Mapping[str, Any]) -> str:
    chosen = ", ".join(
        f"{metric} by {each['member']}"
        + (f" at gain {each['gain']:g}" if 0 < each["gain"] < 1 else "")
        + " without jumps" * each["calm"]
        for metric, each in summary["chosen"].items()
    )
    return (
        f"Trained on {summary['training_steps']:,} steps of {summary['nodes']:,} nodes; forecast {summary['horizon']} "
        f"steps of {summary['step_s']:g} s ahead: {chosen}."
    )


def tables(summary: Mapping[str, Any]) -> list[Table]:
    metrics = list(summary["scores"])
    rows = {summary["model"]: summary["scores"], **summary["models"]}
    rows |= {f"hybrid without {part}": scores for part, scores in summary["ablations"].items()}
    rows |= {f"{summary['model']}, {percent}% of inputs missing": each for percent, each in summary["missing"].items()}

    def table(title: str, key: str, style: str) -> Table:
        cells = [(name, *(format(scores[metric][key], style) for metric in metrics)) for name, scores in rows.items()]
        return Table(title, ("Model", *metrics), cells)

    within = ", ".join(f"{metric} {tolerance:.3g}" for metric, tolerance in summary["tolerances"].items())
    return [
        table("Error as a share of persistence", "ratio", ".3f"),
        table("Mean absolute error", "mae", ",.3f"),
        table(f"Share within tolerance (PACR): {within}", "pacr", ".1%"),
    ]


def html(evaluation: Evaluation, source: str) -> str:
    summary, forecast, truth, last = evaluation
    leads = np.arange(truth.shape[1])

    def by_lead(axes: "Axes") -> None:
        for metric in summary["scores"]:
            n = METRICS.index(metric)
            ratios = [against_persistence(truth[:, k, n], forecast[:, k, n], last[:, 0, n]).ratio for k in leads]
            axes.plot((leads + 1) * summary["step_s"] / 60, ratios, label=metric)
        axes.set(xlabel="minutes ahead", ylabel="share of persistence's error")

    return render(f"Load forecasts on {source}", [headline(summary), *tables(summary), plot("Error by lead", by_lead)])
