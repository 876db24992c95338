"""The screen of `top`. `now` is an OverviewReply as a dict. Every cell is Text, so no name is read as markup."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from hpcpower.domain.job import clean_text

Now = Mapping[str, Any]

SHOWN_PROBLEMS = 3
SHOWN_DOMAINS = 4
LABEL_WIDTH = 10
_PARTS = (("idle", "▓", "bright_black"), ("reserved", "█", "blue"), ("guard", "▒", "yellow"), ("free", "░", "green"))


def power(power_w: float | None) -> str:
    if power_w is None:
        return "-"
    if abs(power_w) < 1e4:
        return f"{power_w:,.0f} W"
    return f"{power_w / 1e3:,.1f} kW" if abs(power_w) < 1e6 else f"{power_w / 1e6:,.2f} MW"


def _age(duration_s: float) -> str:
    seconds = max(int(duration_s), 0)
    if seconds < 3600:
        return f"{seconds // 60}m {seconds % 60:02}s"
    hours = seconds // 3600
    return f"{hours}h {seconds // 60 % 60:02}m" if hours < 48 else f"{hours // 24}d {hours % 24:02}h"


def _line(label: str, *parts: str | Text | tuple[str, str]) -> Text:
    return Text.assemble((label.ljust(LABEL_WIDTH), "bold"), *parts, no_wrap=True, overflow="ellipsis")


def heading(now: Now, time_s: float) -> Text:
    role = now["mode"] if now["acting"] else "standby: ask the acting daemon for the machine's state"
    polled = "" if now["polled_s"] is None else f"   queue read {_age(time_s - now['polled_s'])} ago"
    clock = f"{datetime.fromtimestamp(time_s).astimezone():%H:%M:%S}"
    return _line("hpcpower", f"{clean_text(now['cluster'])}   ".lstrip(), (role, "cyan"), f"   {clock}{polled}")


def summary(now: Now, width: int) -> list[Text]:
    lines = [_line("Power", *_power(now)), *_budget(now, width)]
    if now["forecast"]:
        lines.append(_forecast(now["forecast"]))
    counts = {"waiting": "waiting for watts", "never_fit": "over the budget", "capped": "capped"}
    notable = "".join(f", {now[f'{name}_jobs']:,} {text}" for name, text in counts.items() if now[f"{name}_jobs"])
    lines.append(
        _line("Jobs", f"{now['running_jobs']:,} running, {now['pending_jobs']:,} pending", (notable, "yellow"))
    )
    faults = {"silent": "silent", "troubled": "with a fault"}
    notable = "".join(f", {now[f'{name}_nodes']:,} {text}" for name, text in faults.items() if now[f"{name}_nodes"])
    lines.append(_line("Nodes", f"{now['reporting_nodes']:,} reporting", (notable, "red")))
    accuracy = "no measured job has ended yet"
    if now["scored_jobs"]:
        within = f"{now['bound_coverage']:.0%} within their bound"
        accuracy = f"{now['mape_pct']:.1f}% mean error on the last {now['scored_jobs']:,} jobs, {within}"
    lines.append(_line("Accuracy", accuracy))
    problems = [clean_text(text) for _, text in sorted(now["problems"].items())]
    if len(problems) > SHOWN_PROBLEMS:
        problems[SHOWN_PROBLEMS - 1 :] = [f"and {len(problems) - SHOWN_PROBLEMS + 1} more; see `hpcpowerctl status`"]
    return lines + [_line("Problem", (text, "red")) for text in problems]


def _power(now: Now) -> Iterator[str | tuple[str, str]]:
    kinds = {"measured_w": "measured on whole nodes", "components_w": "on other nodes' components"}
    measured = ", ".join(f"{power(now[name])} {text}" for name, text in kinds.items() if now[name] is not None)
    if now["power_w"] is not None:
        over = now["power_w"] > now["domains"][0]["allowed_w"]
        yield f"{power(now['power_w'])} counted{', over the budget' * over}", "bold red" if over else "bold"
        yield "; "
    yield measured or "nothing measured"


def _forecast(forecast: Now) -> Text:
    whole = forecast["domains"][0]
    mean, lower, upper = (power(whole["mean"][name]) for name in ("power_w", "lower_w", "upper_w"))
    band = f"{'90%' if whole['calibrated'] else 'roughly'} {lower} to {upper}"
    partial = "; components only" * forecast["components_only"]
    return _line("Forecast", f"{mean} over the next {forecast['horizon_s'] / 60:g} minutes ({band}{partial})")


def _budget(now: Now, width: int) -> Iterator[Text]:
    if not now["domains"]:
        yield _line("Budget", "none")
        return
    whole, *others = now["domains"]
    lowered = f" now, of {power(whole['budget_w'])}" if whole["allowed_w"] < whole["budget_w"] else ""
    limit = f"{power(whole['allowed_w'])}{lowered} "
    amounts_w = (whole["fixed_w"], whole["reserved_w"], now["guard_w"], whole["free_w"])
    cells_per_w = max(width - LABEL_WIDTH - len(limit), 0) / max(whole["allowed_w"], sum(amounts_w), 1)
    bar, legend, so_far_w = Text(), Text(), 0.0
    for (name, mark, colour), amount_w in zip(_PARTS, amounts_w, strict=True):
        so_far_w += amount_w
        bar.append(mark * (round(so_far_w * cells_per_w) - len(bar)), colour)
        legend.append(mark, colour).append(f" {power(amount_w)} {name}  ")
    yield _line("Budget", (limit, "bold"), bar)
    yield _line("", legend)
    # The tightest, where there are many.
    for each in sorted(others, key=lambda domain: domain["free_w"])[:SHOWN_DOMAINS]:
        held = f"{power(each['reserved_w'])} reserved, {power(each['free_w'])} free"
        yield _line("", f"{clean_text(each['name'])}: {power(each['allowed_w'])}, {held}")


def job_tables(now: Now, time_s: float, width: int, lines: int) -> Iterator[RenderableType]:
    """They share `lines` between them."""
    running, waiting = now["largest"], now["waiting"]
    rows = max(lines - 3 * (bool(running) + bool(waiting)), 2)
    waiting = waiting[: max(rows // 3, rows - len(running), 1)]
    running = running[: rows - len(waiting)]
    if running:
        yield _jobs(f"Largest of {now['running_jobs']:,} running", running, time_s, width, started=True)
    if waiting:
        yield _jobs(f"First of {now['waiting_jobs']:,} waiting for watts", waiting, time_s, width, started=False)


def _jobs(title: str, jobs: Sequence[Now], time_s: float, width: int, *, started: bool) -> Group:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), expand=True, header_style="reverse")
    figures = ("Nodes", "Running" if started else "Waiting", "Predicted", "Now", "Reserves" if started else "Needs")
    table.add_column("Job", width=11, no_wrap=True)
    table.add_column("User", width=9, no_wrap=True)
    table.add_column("Name", ratio=1, no_wrap=True)
    for header, size in zip(figures, (5, 8, 9, 8, 9), strict=True):
        table.add_column(header if started or header != "Now" else "", width=size, justify="right", no_wrap=True)
    wide = width >= 96
    if wide:
        table.add_column(" Notes" if started else "", width=18, no_wrap=True, style="yellow")
    for job in jobs:
        cells = [
            *(clean_text(job[name]) for name in ("job_id", "user", "name")),
            f"{job['nodes']:,}",
            _age(time_s - job["since_s"]),
            power(job["predicted_node_w"]),
            power(job["now_node_w"]) if started else "",
            power(job["reserve_w"]),
            *[" " + " ".join(job["flags"])] * wide,
        ]
        table.add_row(*map(Text, cells))
    units = "Predicted and Now are for each node" if started else "next to start first"
    return Group(Text(), _line(title, (f"   {units}", "dim")), table)
