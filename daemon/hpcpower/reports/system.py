"""The results of `evaluate system`, as tables and as a page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hpcpower.replay.system_evaluation import Evaluation
from hpcpower.reports.page import Table, plot, render
from hpcpower.reports.running import figure, score_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def headline(summary: Mapping[str, Any]) -> str:
    own = summary["models"][summary["model"]]
    share = f", {ratio} of persistence's" if (ratio := figure(own["ratio"], ".3f")) else ""
    return (
        f"{summary['model']}, {summary['schedule']} schedule: a mean error of {own['mae_w']:,.0f} W{share}, over "
        f"{summary['origins']:,} half hours. The 90% band held {summary['band_coverage']:.1%} of them."
    )


def tables(summary: Mapping[str, Any]) -> list[Table]:
    columns = {
        "Relative error, %": ("error_pct", ".2f"),
        "Error, W": ("mae_w", ",.0f"),
        "Of persistence": ("ratio", ".3f"),
        "On the steepest tenth": ("steep_ratio", ".3f"),
    }
    found = [score_table("Mean power of the next half hour", summary["models"], columns, "Idle nodes are left out.")]
    if endings := summary["endings"]:
        shares = [f"{endings[key]:.1%}" for key in ("expected_share", "actual_share")]
        row = [*shares, *(f"{endings[key]:.4f}" for key in ("brier", "constant_brier"))]
        headers = ("Expected", "Actual", "Brier score", "Of the best constant")
        found.append(Table("Running jobs that end within the half hour", headers, [row], "A lower score is better."))
    return found


def html(evaluation: Evaluation, source: str) -> str:
    table, summary = evaluation

    def power(axes: "Axes") -> None:
        axes.plot(table.origin, table.power_w / 1000, label="forecast", linewidth=1)
        axes.plot(table.origin, table.actual_w / 1000, label="recorded", linewidth=1)
        axes.set(ylabel="kW")

    def errors(axes: "Axes") -> None:
        lower, upper, actual = ((table[name] - table.power_w) / 1000 for name in ("lower_w", "upper_w", "actual_w"))
        axes.fill_between(table.origin, lower, upper, alpha=0.25, label="90% band")
        axes.plot(table.origin, actual, ".", markersize=3, label="recorded")
        axes.set(ylabel="kW above the forecast")

    plots = [plot("Power", power), plot("Errors and the band", errors)]
    return render(f"System forecasts on {source}", [headline(summary), *tables(summary), *plots])
