"""A usage report as tables, CSV and a page. `report` is a UsageReport as a dict."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, tzinfo
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TextIO

from hpcpower.reports.page import Plot, Table, plot, render
from hpcpower.reports.spreadsheet import write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Report = Mapping[str, Any]

TITLES = {"node": "Whole nodes", "components": "Components only (CPUs and GPUs)", "unmeasured": "No measurement"}
BARS = 12
_OF_JOB = ("job_name", "user", "account", "partition")
_AMOUNTS = ("jobs", "partial_jobs", "node_hours", "energy_kwh", "cost", "carbon_kg")


def _moment(time_s: float, zone: tzinfo | None) -> datetime:
    return datetime.fromtimestamp(time_s, zone).astimezone(zone)


def headline(report: Report, zone: tzinfo | None) -> str:
    begin, end = (f"{_moment(report[name], zone):%Y-%m-%d %H:%M %Z}" for name in ("from_s", "to_s"))
    return f"Energy by {report['by']}, from {begin} to {end}"


def shortened(report: Report, limit: int) -> Report:
    """With the first `limit` rows of each scope; 0 keeps all."""
    scopes = groupby(report["rows"], itemgetter("scope"))
    return {**report, "rows": [row for _, rows in scopes for row in islice(rows, limit or None)]}


def figure(amount: float | None, decimals: int) -> str | None:
    """A small amount keeps two digits, and so never reads as nothing."""
    if amount is None:
        return None
    return f"{amount:.2g}" if 0 < abs(amount) < 10**-decimals else f"{amount:,.{decimals}f}"


def tables(report: Report) -> Iterator[Table]:
    by_job = report["by"] == "job"
    names = {"job_name": "Name", "user": "User"} if by_job else {}
    amounts = {
        "jobs": ("Jobs", 0),
        "node_hours": ("Node-hours", 1),
        "energy_kwh": ("kWh", 1),
        "cost": (f"Cost {report['currency']}".strip(), 2),
        "carbon_kg": ("kg CO2e", 1),
    }
    for scope in report["scopes"]:
        total = scope["total"]
        rows = [row for row in report["rows"] if row["scope"] == total["scope"]]
        shown = [name for name in list(amounts)[by_job:] if any(row[name] is not None for row in rows)]
        whole = "Total" if len(rows) == scope["rows"] else f"Total of all {scope['rows']:,}"
        yield Table(
            TITLES[total["scope"]],
            [report["by"].capitalize(), *names.values(), *(amounts[name][0] for name in shown)],
            [
                [
                    row["name"] or "(none)",
                    *(row[name] for name in names),
                    *(figure(row[name], amounts[name][1]) for name in shown),
                ]
                for row in (*rows, total | {"name": whole})
            ],
        )


def csv(report: Report, out: TextIO, zone: tzinfo | None) -> None:
    """No totals, so that a column can be summed within a scope."""
    by_job = report["by"] == "job"

    def cells(row: Report) -> Iterator[object]:
        yield row["name"]
        if by_job:
            yield from (*(row[name] for name in _OF_JOB), _moment(row["start_s"], zone).isoformat())
        yield row["scope"]
        yield from (row[name] and round(row[name], 6) for name in _AMOUNTS)
        yield report["currency"]

    headers = (report["by"], *((*_OF_JOB, "start") if by_job else ()), "scope", *_AMOUNTS, "currency")
    write_csv(out, headers, map(cells, report["rows"]))


def html(report: Report, zone: tzinfo | None) -> str:
    blocks: list[str | Table | Plot] = [*report["notes"]]
    over_time = partial(_over_time, report, zone)
    for scope, table in zip(report["scopes"], tables(report), strict=True):
        blocks.append(table)
        if scope["power_w"]:
            rows = [row for row in report["rows"] if row["scope"] == scope["total"]["scope"]][:BARS]
            blocks.append(plot(f"{table.title}: most energy", partial(_bars, rows), height_in=0.8 + 0.25 * len(rows)))
            draw = partial(over_time, [power_w / 1000 for power_w in scope["power_w"]], "kW")
            blocks.append(plot(f"{table.title}: power", draw, "These jobs alone, each at its mean power.", 2.6))
    for name, title, unit in (
        ("price_per_kwh", "Price", f"{report['currency']} per kWh"),
        ("carbon_g_per_kwh", "Carbon intensity", "g CO2e per kWh"),
    ):
        if report[name]:
            blocks.append(plot(title, partial(over_time, report[name], unit), height_in=2))
    return render(headline(report, zone), blocks)


def _bars(rows: Sequence[Report], axes: "Axes") -> None:
    names = (f"{row['name']} {row['job_name']}".strip() or "(none)" for row in rows)
    labels = [name if len(name) <= 32 else f"{name[:31]}…" for name in names]
    axes.barh(range(len(rows)), [row["energy_kwh"] for row in rows], tick_label=labels)
    axes.invert_yaxis()
    axes.set_xlabel("kWh")


def _over_time(report: Report, zone: tzinfo | None, values: Sequence[float], unit: str, axes: "Axes") -> None:
    edges_s = [*range(report["from_s"], report["to_s"], report["step_s"]), report["to_s"]]
    # Without their zone, or the axis would show UTC.
    edges: Any = [_moment(edge_s, zone).replace(tzinfo=None) for edge_s in edges_s]
    axes.step(edges, [*values, values[-1]], where="post", linewidth=1)
    axes.set_xlim(edges[0], max(edges))
    axes.set_ylim(bottom=min((value for value in values if value < 0), default=0))
    axes.set_ylabel(unit)
