"""Simulations as rows, a table and a page."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcpower.replay.simulate import Outcome
from hpcpower.reports.page import Plot, Table, plot, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLOT_POINTS = 600
RESERVES = {
    "none": "No budget is enforced.",
    "nameplate": "Every node reserves its rating, or else the highest watts in the log.",
    "percentile": "Every node reserves the 95th percentile of the log's jobs.",
    "peak": "A job reserves its predicted maximum to its end.",
    "hpcpower": "A job reserves a bound, then follows its measurements, beside a guard band.",
    "perfect": "Every job's draw is known in advance.",
}
_COLOURS = {"hpcpower": "#1f5fa8", "perfect": "#2e8b57", "peak": "#d9730d", "percentile": "#8a4fb0", "none": "#b03030"}


def rows(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """Work is compared with perfect knowledge and with nameplate where they ran under the same budget."""
    work = {(each.site.budget_w, each.policy): each.score.mean_busy_nodes for each in outcomes}
    table = []
    for each in outcomes:
        row = {"policy": each.policy, "budget_w": each.site.budget_w, **each.score._asdict()}
        for other in ("perfect", "nameplate"):
            base = work.get((each.site.budget_w, other))
            row[f"work_over_{other}"] = each.score.mean_busy_nodes / base if base else None
        table.append(row)
    return table


def _wait(wait_s: float) -> str:
    return f"{wait_s / 3600:,.1f} h" if wait_s >= 3600 else f"{wait_s / 60:.1f} min"


def tables(results: Sequence[Mapping[str, Any]]) -> list[Table]:
    """One for each budget; a column that says nothing is left out."""
    found = []
    for budget_w in dict.fromkeys(row["budget_w"] for row in results):
        cells = [_cells(row) for row in results if row["budget_w"] == budget_w]
        headers = [header for header in cells[0] if any(row[header] is not None for row in cells)]
        found.append(Table(f"Budget {budget_w:,.0f} W", headers, [[row[name] for name in headers] for row in cells]))
    return found


def _cells(row: Mapping[str, Any]) -> dict[str, str | None]:
    return {
        "Policy": row["policy"],
        "Busy nodes": f"{row['mean_busy_nodes']:,.1f}",
        "Of perfect": None if row["work_over_perfect"] is None else f"{row['work_over_perfect']:.1%}",
        "Used": f"{row['budget_used']:.1%}",
        "Time over": f"{row['time_over_budget_pct']:.3f}%",
        "Peak": f"{row['peak_over_budget']:.3f}",
        "kWh": f"{row['energy_kwh']:,.0f}",
        "kWh over": f"{row['energy_over_budget_kwh']:,.1f}",
        "Wait": _wait(row["mean_wait_s"]),
        "Never fit": f"{row['never_started']:,}" if row["never_started"] else None,
    }


def _draw_power(outcome: Outcome, span_s: float, top_w: float, axes: "Axes") -> None:
    power = outcome.power
    edges_s = np.linspace(power.times_s[0], power.times_s[0] + span_s, PLOT_POINTS + 1)
    edges_s = edges_s[: np.searchsorted(edges_s, power.times_s[-1]) + 1]
    hours = (edges_s - edges_s[0]) / 3600
    colour = _COLOURS.get(outcome.policy, "#777777")
    if len(edges_s) > 1:
        # A mean would hide a short excursion, so each interval's highest is drawn behind it.
        highest_w = power.highest(edges_s)
        axes.stairs(highest_w / 1000, hours, color=colour, alpha=0.25, fill=True, linewidth=0)
        means_w = np.diff(power.integrals(edges_s)) / np.diff(edges_s)
        axes.stairs(means_w / 1000, hours, baseline=None, color=colour, linewidth=0.9)
    axes.axhline(outcome.site.budget_w / 1000, color="black", linewidth=0.8, linestyle="--")
    axes.set(xlabel="hours", ylabel="kW", xlim=(0, span_s / 3600), ylim=(0, 1.05 * top_w / 1000))


def _draw_sweep(outcomes: Sequence[Outcome], axes: "Axes") -> None:
    for policy in dict.fromkeys(each.policy for each in outcomes):
        points = sorted((e.site.budget_w / 1000, e.score.mean_busy_nodes) for e in outcomes if e.policy == policy)
        axes.plot(*zip(*points, strict=True), marker="o", label=policy, color=_COLOURS.get(policy, "#777777"))
    axes.set(xlabel="budget, kW", ylabel="mean busy nodes", ylim=(0, None))


def html(outcomes: Sequence[Outcome], source: str) -> str:
    first = outcomes[0]
    blocks: list[str | Table | Plot] = [
        f"{first.score.jobs + first.score.never_started:,} jobs of {source} on {first.site.nodes:,} nodes. "
        "In the plots the line is mean power, the shading is peak power, and the dashed line is the budget."
    ]
    budgets = tables(rows(outcomes))
    if len(budgets) > 1:
        blocks.append(plot("Work against the budget", partial(_draw_sweep, outcomes)))
    for table, budget_w in zip(budgets, dict.fromkeys(each.site.budget_w for each in outcomes), strict=True):
        blocks.append(table)
        alike = [each for each in outcomes if each.site.budget_w == budget_w]
        span_s = max(1.0, *(each.power.times_s[-1] - each.power.times_s[0] for each in alike))
        top_w = budget_w * max(1.0, *(each.score.peak_over_budget for each in alike))
        for each in alike:
            draw = partial(_draw_power, each, span_s, top_w)
            blocks.append(plot(f"{each.policy} at {budget_w:,.0f} W", draw, RESERVES[each.policy], height_in=2.2))
    return render("Power under a budget", blocks)
