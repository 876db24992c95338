"""hpcpowerctl budget schedule"""

from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import click

from hpcpower.cli.budget import Watts, change, change_options
from hpcpower.cli.common import print_json, print_table, watts, when
from hpcpower.cli.daemon import call, store_options


@click.group()
def command() -> None:
    """Windows of lower power, for demand response. The scheduler drains ahead of them."""


@command.command()
@click.argument("power", type=Watts())
@click.option("--start", required=True, help="A local time such as 18:00 or '2027-03-01 18:00', or one with an offset.")
@click.option("--end", required=True, help="Likewise.")
@click.option("--daily", is_flag=True, help="Repeat every day, by the daemon's local clock.")
@change_options
def add(power: float, start: str, end: str, daily: bool, as_json: bool, dry_run: bool) -> None:
    """Hold the budget at POWER from --start to --end."""
    now = datetime.now().astimezone()
    starts = _moment(start, now.date(), "--start")
    ends = _moment(end, starts.date(), "--end")
    if ends <= starts and _is_clock_time(end):
        ends = _moment(end, starts.date() + timedelta(1), "--end")
    if ends <= now and _is_clock_time(start) and _is_clock_time(end):
        starts, ends = (
            _moment(start, starts.date() + timedelta(1), "--start"),
            _moment(end, ends.date() + timedelta(1), "--end"),
        )
    if daily and _is_clock_time(start) and _is_clock_time(end):
        # From yesterday, whose window may still be open.
        starts, ends = (
            _moment(start, starts.date() - timedelta(1), "--start"),
            _moment(end, ends.date() - timedelta(1), "--end"),
        )
    window = {"start_s": starts.timestamp(), "end_s": ends.timestamp(), "watts": power, "daily": daily}
    change(as_json, add_windows=[window], dry_run=dry_run)


def _is_clock_time(text: str) -> bool:
    return ":" in text.strip()[:3]


def _moment(text: str, day: date, option: str) -> datetime:
    try:
        if _is_clock_time(text):
            clock = text.strip()
            return datetime.combine(day, time.fromisoformat(clock if clock[2] == ":" else f"0{clock}")).astimezone()
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, IndexError, OverflowError) as error:
        raise click.BadParameter(
            f"{text!r} is not a time such as 18:00 or '2027-03-01 18:00'", param_hint=option
        ) from error


@command.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--replace", is_flag=True, help="Remove the present windows first.")
@click.option("--timezone", default="local", show_default=True, help="The zone of times that name none.")
@click.option("--day-first/--month-first", default=None, help="How to read a date such as 01/02/2027.")
@change_options
def load(file: Path, replace: bool, timezone: str, day_first: bool | None, as_json: bool, dry_run: bool) -> None:
    """Add windows from a table with the columns start, watts (or kw or mw) and, optionally, end."""
    from hpcpower.app.inputs import read_windows

    change(as_json, add_windows=read_windows(file, timezone, day_first), clear_windows=replace, dry_run=dry_run)


@command.command()
@click.argument("numbers", nargs=-1, type=click.IntRange(1, 2**31))
@click.option("--all", "clear_windows", is_flag=True, help="Every window.")
@change_options
def remove(numbers: tuple[int, ...], as_json: bool, **fields: Any) -> None:
    """Remove windows by their numbers."""
    change(as_json, remove_windows=numbers, **fields)


@command.command("list")
@store_options
def list_windows(as_json: bool) -> None:
    """List the windows that have not ended."""
    from hpcpower_proto.v1.admin_pb2 import BudgetQuery

    windows = sorted(call("GetBudget", BudgetQuery())["windows"], key=lambda window: window["start_s"])
    if as_json:
        print_json({"windows": windows})
    else:
        rows = (
            (w["number"], when(w["start_s"]), when(w["end_s"]), watts(w["watts"]), "daily" * w["daily"])
            for w in windows
        )
        print_table(("Window", "Start", "End", "Budget", "Repeats"), rows)
