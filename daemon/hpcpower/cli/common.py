"""Options and output that the commands share."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from hpcpower.app.config import Config
    from hpcpower.reports.page import Table as ReportTable

Function = TypeVar("Function", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def remembered(flag: str, **attributes: Any) -> Callable[[Function], Function]:
    """An option that may stand before or after the subcommand; `setting` reads it."""

    def keep(ctx: click.Context, param: click.Parameter, value: object) -> None:
        typed = ctx.get_parameter_source(flag[2:].replace("-", "_")) is click.core.ParameterSource.COMMANDLINE
        if typed or flag not in ctx.meta:
            ctx.meta[flag] = value

    envvar = "HPCPOWER_" + flag[2:].replace("-", "_").upper()
    return click.option(flag, envvar=envvar, show_envvar=True, expose_value=False, callback=keep, **attributes)


def setting(flag: str) -> Any:
    return click.get_current_context().meta.get(flag)


def config_option(function: Function) -> Function:
    return remembered("--config", type=click.Path(path_type=Path), help="The daemon's configuration file.")(function)


def current_config() -> "Config":
    from hpcpower.app.config import load_config

    return load_config(setting("--config"), setting("--state-dir"))


def reader_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of the job readers, and hands them over as `reading`, the fields of a ReadOptions."""

    @click.option("--format", "file_format", help="The files' format, where it is not recognised.")
    @click.option("--columns", help="Column names, with commas, for a file without a header.")
    @click.option("--map", "mapping", multiple=True, metavar="FIELD=COLUMN", help="Read FIELD from COLUMN.")
    @click.option("--timezone", help="The zone of times that name none, such as Europe/Rome.")
    @click.option("--day-first/--month-first", default=None, help="How to read a date such as 01/02/2026.")
    @click.option("--cluster", help="The cluster's name, where the file has none.")
    @click.option("--all-jobs", is_flag=True, help="The sacct dump leaves out no job that ran on its nodes.")
    @functools.wraps(function)
    def wrapped(
        *,
        file_format: str | None,
        columns: str | None,
        mapping: tuple[str, ...],
        timezone: str | None,
        day_first: bool | None,
        cluster: str | None,
        all_jobs: bool,
        **rest: Any,
    ) -> None:
        if bad := [pair for pair in mapping if "=" not in pair]:
            raise click.BadParameter(f"{bad[0]!r} is not FIELD=COLUMN", param_hint="--map")
        given = {
            "format": file_format,
            "columns": tuple(name.strip() for name in columns.split(",")) if columns else None,
            "mapping": dict(pair.split("=", 1) for pair in mapping) or None,
            "timezone": timezone,
            "day_first": day_first,
            "cluster": cluster,
            "all_jobs": all_jobs,
        }
        function(reading={name: value for name, value in given.items() if value is not None}, **rest)

    return wrapped


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(result: object) -> None:
    click.echo(json.dumps(_finite(result), default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Cells are plain text, never markup; None shows as a dash."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, title=title and Text(title), title_justify="left", title_style="bold")
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    console = Console()
    # A pipe has no width to fit.
    (console if console.is_terminal else Console(width=1000)).print(table)


def print_evaluation(summary: Mapping[str, Any], headline: str, tables: Iterable["ReportTable"], as_json: bool) -> None:
    if as_json:
        print_json(summary)
        return
    click.echo(headline)
    for table in tables:
        click.echo()
        print_table(table.headers, table.rows, table.title)
    for key, text in (("skipped_rows", "rows skipped"), ("without_power", "jobs without power")):
        for reason, count in summary.get(key, {}).items():
            click.echo(f"{count:,} {text}: {reason}", err=True)
    for note in summary.get("notes", ()):
        click.echo(note, err=True)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """One name and value a line, leaving out those without a value."""
    shown = [(name, value) for name, value in fields if value not in (None, "")]
    width = max((len(name) for name, _ in shown), default=0)
    for name, value in shown:
        click.echo(f"{name:<{width}}  {value}")


def watts(power_w: float | None) -> str | None:
    return None if power_w is None else f"{power_w:,.0f} W"


def when(time_s: float | None) -> str | None:
    return None if time_s is None else f"{datetime.fromtimestamp(time_s).astimezone():%Y-%m-%d %H:%M:%S}"


def span(duration_s: float | None) -> str | None:
    if duration_s is None:
        return None
    minutes, seconds = divmod(round(duration_s), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextmanager
def progress(description: str) -> Iterator[Callable[[float], None]]:
    """A bar on standard error, at a terminal only. Call what it yields with the share done, 0 to 1."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(description), total=None)
        yield lambda done: bar.update(task, completed=done, total=1.0)
