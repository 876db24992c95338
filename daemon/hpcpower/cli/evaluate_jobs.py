"""hpcpowerctl evaluate jobs"""

import math
from pathlib import Path
from typing import Any

import click

from hpcpower.cli.common import json_option, print_evaluation, progress, reader_options
from hpcpower.predict.settings import MODELS, PUBLISHED_MODELS, ModelSettings

DEFAULTS = ModelSettings()
PAPER_WINDOW_DAYS = (15.0, 30.0, 45.0, 60.0)
PAPER_REFIT_DAYS = (1.0, 2.0, 5.0, 10.0)

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


def _baselines(ctx: click.Context, param: click.Parameter, text: str) -> tuple[str, ...]:
    names = {"none": (), "all": PUBLISHED_MODELS}.get(text.lower(), text.lower().replace(",", " ").split())
    if unknown := [name for name in names if name not in PUBLISHED_MODELS]:
        raise click.BadParameter(f"{unknown[0]!r} is not all, none, or one of {', '.join(PUBLISHED_MODELS)}")
    return tuple(dict.fromkeys(names))


def _days(ctx: click.Context, param: click.Parameter, values: tuple[float, ...]) -> tuple[float, ...]:
    if not all(math.isfinite(days) and days > 0 for days in values):
        raise click.BadParameter("give a number of days above 0")
    return values


@click.command()
@click.argument("files", nargs=-1, required=True, type=_INPUT)
@click.option(
    "--warmup-days",
    type=click.FloatRange(0),
    default=3.0,
    show_default=True,
    help="Score the jobs submitted this long after the first start.",
)
@click.option(
    "--at",
    type=click.Choice(["submit", "start"]),
    default="submit",
    show_default=True,
    help="Which of a job's predictions to score.",
)
@click.option("--model", type=click.Choice(MODELS, case_sensitive=False), default=DEFAULTS.name, show_default=True)
@click.option(
    "--baselines",
    default="int+rf,int+xg,mean,mfreq",
    show_default=True,
    callback=_baselines,
    help="Published models to show beside it: a list, all or none.",
)
@click.option("--offline", is_flag=True, help="Fit once, on the first 70% of the jobs, and score the rest.")
@click.option(
    "--window-days",
    "--alpha",
    type=float,
    multiple=True,
    callback=_days,
    help=f"Days of history in a fit; repeat it to sweep.  [default: {DEFAULTS.window_days:g}]",
)
@click.option(
    "--refit-days",
    "--beta",
    type=float,
    multiple=True,
    callback=_days,
    help=f"Days between fits; repeat it to sweep.  [default: {DEFAULTS.refit_days:g}]",
)
@click.option("--sweep", is_flag=True, help="Also try the paper's windows (15 to 60) and periods (1 to 10).")
@click.option(
    "--max-jobs", type=click.IntRange(100), default=DEFAULTS.max_jobs, show_default=True, help="The most jobs in a fit."
)
@click.option("--curves", type=_INPUT, help="Power samples of running jobs: job_id, time, node_w.")
@click.option("--embedding-model", default=DEFAULTS.embedding_model, help="For sb+*: a folder or a model's name.")
@click.option("--output", type=_OUTPUT, help="Write each job's prediction to this Parquet file.")
@click.option("--html", type=_OUTPUT, help="Write a self-contained page with plots.")
@reader_options
@json_option
def command(files: tuple[Path, ...], reading: dict[str, Any], as_json: bool, **given: Any) -> None:
    """Show how well job power would have been predicted on your own history.

    FILES are sacct dumps, job tables or SWF logs. No daemon and no scheduler are needed.
    """
    from hpcpower.app.evaluate_jobs import evaluate_files
    from hpcpower.replay.jobs_evaluation import Plan
    from hpcpower.reports.jobs import headline, tables

    windows = given["window_days"] or (DEFAULTS.window_days,)
    periods = given["refit_days"] or (DEFAULTS.refit_days,)
    settings = ModelSettings(given["model"], windows[0], periods[0], given["max_jobs"], given["embedding_model"])
    if given["sweep"]:
        windows, periods = given["window_days"] or PAPER_WINDOW_DAYS, given["refit_days"] or PAPER_REFIT_DAYS
    swept = (windows, periods) if len(windows) * len(periods) > 1 else ((), ())
    if given["offline"] and (given["sweep"] or given["window_days"] or given["refit_days"]):
        raise click.UsageError("--offline fits once on all earlier jobs, so it takes no window, period or sweep.")
    plan = Plan(settings, given["warmup_days"], given["at"] == "start", given["offline"], given["baselines"], *swept)
    with progress("Replaying") as advance:
        summary = evaluate_files(
            files, reading, plan, curves=given["curves"], output=given["output"], page=given["html"], progress=advance
        )
    print_evaluation(summary, headline(summary), tables(summary), as_json)
