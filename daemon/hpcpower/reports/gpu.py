"""The result of `evaluate gpu`, as tables and as a page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpower.replay.gpu import Evaluation
from hpcpower.replay.gpu_caps import GPUS_PER_CAP
from hpcpower.reports.page import Table, plot, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TITLES = {"power_w": "Power, W", "util_pct": "Utilisation, points"}


def headline(summary: Mapping[str, Any]) -> str:
    return (
        f"Trained on {summary['trained_on']}; forecast {summary['horizon']} steps of {summary['step_s']:.2f} s ahead "
        f"on {summary['tested_runs']:,} trace(s)."
    )


def tables(summary: Mapping[str, Any]) -> list[Table]:
    headers = ("Model", "MAE", "MSE", "Of persistence", "In validation", "95% bound covers", "Its margin", "CPU s")
    found = [
        Table(TITLES[target], headers, [_row(summary, name, target) for name in summary["models"]])
        for target in summary["scores"]
    ]
    caps = [
        (row["cap"], *(f"{row[key]:.1f}" for key in ("freed_w", "clipped_w", "uniform_clipped_w")))
        for row in summary["caps"]
    ]
    columns = ("Cap", "Freed", "Demand clipped", "By a uniform cap")
    note = f"Cuts are from the highest draw seen. {GPUS_PER_CAP} GPUs, drawn at random from the windows, share each."
    return [*found, Table("Caps, mean W per GPU", columns, caps, note)] if caps else found


def _row(summary: Mapping[str, Any], name: str, target: str) -> tuple[str, ...]:
    score = summary["models"][name][target]
    return (
        name + " (chosen)" * (summary["chosen"][target] == name and len(summary["models"]) > 1),
        *(f"{score['mae']:.2f}", f"{score['mse']:.1f}", f"{score['ratio']:.3f}"),
        f"{summary['validation'][name][target]:.3f}",
        *(f"{score['upper_coverage']:.1%}", f"{score['upper_margin']:.1f}", f"{summary['training_cpu_s'][name]:.0f}"),
    )


def html(evaluation: Evaluation, source: str) -> str:
    summary, runs, _, forecast, past, truth = evaluation
    step_s, row = summary["step_s"], len(runs) // 2
    ahead_s = step_s * np.arange(1, truth.shape[1] + 1)

    def example(axes: "Axes") -> None:
        axes.plot(step_s * np.arange(1 - past.shape[1], truth.shape[1] + 1), [*past[row, :, 0], *truth[row, :, 0]])
        axes.plot(ahead_s, forecast.point[row, :, 0], label="forecast")
        axes.fill_between(
            ahead_s, forecast.lower[row, :, 0], forecast.upper[row, :, 0], color="C1", alpha=0.25, label="5 to 95%"
        )
        axes.set(xlabel="seconds from the origin", ylabel="W")

    plots = [plot(f"A forecast for {runs[row]}", example)] if "power_w" in summary["scores"] else []
    return render(f"GPU forecasts on {source}", [headline(summary), *tables(summary), *plots])
