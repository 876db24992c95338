"""hpcpowerctl evaluate load"""

import math
from pathlib import Path
from typing import Any

import click

from hpcpower.cli.common import json_option, print_evaluation, progress, reader_options
from hpcpower.cli.evaluate_gpu import INPUT, OUTPUT, changed
from hpcpower.forecast.load.settings import METRICS, MODELS, PAPER_SIZES, PARTS, LoadSettings

DEFAULTS = LoadSettings()


def _tolerances(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, float]:
    found = {}
    for pair in pairs:
        metric, _, size = pair.partition("=")
        if metric not in METRICS:
            raise click.BadParameter(f"{pair!r} is not METRIC=SIZE with one of {', '.join(METRICS)}")
        found[metric] = click.FLOAT(size, param, ctx)
        if not 0 <= found[metric] < math.inf:
            raise click.BadParameter(f"the tolerance in {pair!r} must be 0 or more")
    return found


@click.command()
@click.argument("nodes", type=INPUT)
@click.option("--jobs", type=INPUT, help="A sacct dump or job table: adds shared jobs to the graph, and run time.")
@click.option("--placement", type=INPUT, help="job_id and node, where the jobs have no node list.")
@click.option("--dependencies", type=INPUT, help="job_id and after: the jobs that each waited for.")
@click.option("--model", type=click.Choice(MODELS, case_sensitive=False), default="auto", show_default=True)
@click.option("--horizon", type=int, help=f"Steps ahead.  [default: {DEFAULTS.horizon}]")
@click.option(
    "--ablate",
    type=click.Choice([*PARTS, "all"]),
    multiple=True,
    help="Also train the hybrid without this branch or loss term; may be repeated.",
)
@click.option(
    "--missing",
    type=click.FloatRange(0, 90),
    multiple=True,
    metavar="PERCENT",
    help="Also score with this share of the inputs lost; may be repeated.",
)
@click.option(
    "--tolerance",
    multiple=True,
    callback=_tolerances,
    metavar="METRIC=SIZE",
    help="For PACR.  [default: a tenth of the metric's mean]",
)
@click.option("--paper-sizes", is_flag=True, help="A hybrid over seven days at full width, which needs a GPU.")
@click.option("--epochs", type=int, help=f"The most for the hybrid.  [default: {DEFAULTS.epochs}]")
@click.option("--train-s", type=float, help=f"The most CPU time for the hybrid.  [default: {DEFAULTS.train_s:g}]")
@click.option("--output", type=OUTPUT, help="Write each forecast to this Parquet file.")
@click.option("--html", type=OUTPUT, help="Write a self-contained page with a plot.")
@reader_options
@json_option
def command(nodes: Path, reading: dict[str, Any], as_json: bool, **given: Any) -> None:
    """Show how well each node's load would have been forecast.

    NODES is a table of node, time and any of cpu, mem, io_kbs, power_w and runtime_s.
    """
    from hpcpower.app.evaluate_load import Files, evaluate_files
    from hpcpower.replay.load import Plan
    from hpcpower.reports.load import headline, tables

    if not given["jobs"] and (given["placement"] or given["dependencies"]):
        raise click.UsageError("--placement and --dependencies need --jobs, which says when each job ran.")
    settings = changed(DEFAULTS, {**(PAPER_SIZES if given["paper_sizes"] else {}), **given})
    ablations = PARTS if "all" in given["ablate"] else tuple(dict.fromkeys(given["ablate"]))
    plan = Plan(settings, ablations, given["missing"], given["tolerance"])
    files = Files(nodes, given["jobs"], given["placement"], given["dependencies"])
    with progress("Training") as advance:
        summary = evaluate_files(files, reading, plan, output=given["output"], page=given["html"], progress=advance)
    print_evaluation(summary, headline(summary), tables(summary), as_json)
