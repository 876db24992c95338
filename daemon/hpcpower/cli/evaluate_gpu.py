"""hpcpowerctl evaluate gpu"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from hpcpower.cli.common import json_option, print_evaluation, progress, reader_options
from hpcpower.forecast.gpu.settings import MEMBERS, MODELS, PAPER_SIZES, SHORTEST_STEP_S, GpuSettings

if TYPE_CHECKING:
    from hpcpower.app.evaluate_gpu import Source
    from hpcpower.forecast.load.settings import LoadSettings

Settings = TypeVar("Settings", GpuSettings, "LoadSettings")
DEFAULTS = GpuSettings()
INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)

_TRACE_OPTIONS = (
    click.option("--model", type=click.Choice(MODELS, case_sensitive=False), help="[default: auto]"),
    click.option("--context", type=int, help=f"Samples that a forecast sees.  [default: {DEFAULTS.context}]"),
    click.option("--horizon", type=int, help=f"Samples ahead.  [default: {DEFAULTS.horizon}]"),
    click.option("--univariate", is_flag=True, default=None, help="Forecast each target from its own past alone."),
    click.option("--step-s", type=click.FloatRange(SHORTEST_STEP_S, 3600), help="Average the samples to this step."),
    click.option("--active", is_flag=True, help="Keep only each trace's longest stretch in use."),
    click.option("--gpus", type=click.IntRange(1, 1024), help="How many GPUs take turns in a file with no index."),
    click.option("--period-s", type=click.FloatRange(0.001, 3600), help="The step of a file with no times."),
    reader_options,
)


def trace_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_TRACE_OPTIONS):
        function = option(function)
    return function


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """With each of the options that was given and is named as a setting."""
    names = {field.name for field in dataclasses.fields(settings)}
    try:
        return dataclasses.replace(settings, **{k: v for k, v in changes.items() if k in names and v not in (None, ())})
    except ValueError as error:
        raise click.UsageError(f"{error}.") from error


def source_of(path: Path, given: Mapping[str, Any]) -> "Source":
    from hpcpower.app.evaluate_gpu import Source

    return Source(path, *(given[name] for name in Source._fields[1:]))


@click.command()
@click.argument("file", type=INPUT)
@trace_options
@click.option("--all-models", is_flag=True, help=f"Let auto choose from all, not only {', '.join(DEFAULTS.members)}.")
@click.option("--paper-sizes", is_flag=True, help="Networks as large as the paper's, which are slow without a GPU.")
@click.option("--epochs", type=int, help=f"The most for a network.  [default: {DEFAULTS.epochs}]")
@click.option("--train-s", type=float, help=f"The most CPU time for a network.  [default: {DEFAULTS.train_s:g}]")
@click.option("--output", type=OUTPUT, help="Write each forecast to this Parquet file.")
@click.option("--html", type=OUTPUT, help="Write a self-contained page with a plot.")
@json_option
def command(file: Path, as_json: bool, **given: Any) -> None:
    """Show how well a GPU's power and utilisation would have been forecast, and what caps would gain.

    FILE is the CSV of nvidia-smi --query-gpu, or a table of name, run, time, power_w and util_pct.
    """
    from hpcpower.app.evaluate_gpu import evaluate_file
    from hpcpower.reports.gpu import headline, tables

    sizes = PAPER_SIZES if given["paper_sizes"] else {}
    settings = changed(DEFAULTS, {**sizes, **given, "members": MEMBERS if given["all_models"] else None})
    with progress("Training") as advance:
        summary = evaluate_file(
            source_of(file, given), settings, output=given["output"], page=given["html"], progress=advance
        )
    print_evaluation(summary, headline(summary), tables(summary), as_json)
