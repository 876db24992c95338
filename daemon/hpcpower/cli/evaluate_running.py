"""hpcpowerctl evaluate running"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hpcpower.cli.common import (
    Function,
    json_option,
    print_evaluation,
    progress,
    reader_options,
)
from hpcpower.forecast.settings import DEFAULT, MODELS, PAPER_MODELS, ForecastSettings

INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


def _models(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[str, ...] | None:
    if text is None:
        return None
    names = {"none": (), "all": PAPER_MODELS}.get(text.lower(), text.lower().replace(",", " ").split())
    if unknown := [name for name in names if name not in MODELS]:
        raise click.BadParameter(f"{unknown[0]!r} is not all, none, or one of {', '.join(MODELS)}")
    return tuple(names)


def _days(ctx: click.Context, param: click.Parameter, days: float) -> float:
    if not 0 <= days < math.inf:
        raise click.BadParameter("give a number of days, 0 or more")
    return days


def forecast_options(warmup_days: float, baselines: str) -> Callable[[Function], Function]:
    """Those of both forecast evaluations."""
    options = (
        click.option(
            "--warmup-days", default=warmup_days, show_default=True, callback=_days, help="Only learn for this long."
        ),
        click.option("--model", type=click.Choice(MODELS, case_sensitive=False), default=DEFAULT, show_default=True),
        click.option(
            "--baselines",
            callback=_models,
            help=f"Models to show beside it: a list, all or none.  [default: {baselines}]",
        ),
        click.option("--network/--no-network", default=True, help="Whether the default model may use its network."),
        click.option("--output", type=_OUTPUT, help="Write the forecasts to this Parquet file."),
        click.option("--html", "page", type=_OUTPUT, help="Write a self-contained page with plots."),
        json_option,
    )

    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


@click.command()
@click.argument("jobs", type=INPUT)
@click.argument("curves", type=INPUT)
@forecast_options(1.0, "none")
@reader_options
def command(jobs: Path, curves: Path, reading: dict[str, Any], as_json: bool, **given: Any) -> None:
    """Show how well running jobs would have been forecast, six samples ahead.

    JOBS is a sacct dump or a job table. CURVES has a row for each sample: job_id, time, node_w.
    """
    from hpcpower.app.evaluate_running import evaluate_files
    from hpcpower.reports.running import headline, tables

    settings = ForecastSettings(given.pop("model"), network=given.pop("network"))
    baselines = given.pop("baselines") or ()
    with progress("Replaying") as advance:
        summary = evaluate_files(jobs, curves, reading, settings, baselines, progress=advance, **given)
    print_evaluation(summary, headline(summary), tables(summary), as_json)
