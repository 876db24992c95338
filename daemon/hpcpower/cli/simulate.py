"""hpcpowerctl simulate"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from hpcpower.cli.common import (
    config_option,
    current_config,
    json_option,
    print_json,
    print_table,
    progress,
    reader_options,
    setting,
)
from hpcpower.replay.simulate_site import POLICIES, Site

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


def print_comparison(rows: Sequence[Mapping[str, Any]]) -> None:
    from hpcpower.reports.simulate import tables

    for index, table in enumerate(tables(rows)):
        if index:
            click.echo()
        print_table(table.headers, table.rows, table.title)


def _print_notes(summary: Mapping[str, Any]) -> None:
    notes = [
        f"{count:,} {text}: {reason}"
        for key, text in (("skipped_rows", "rows skipped"), ("without_power", "jobs without power in the log"))
        for reason, count in summary[key].items()
    ]
    if count := summary["jobs_without_time_limit"]:
        notes.append(f"{count:,} jobs have no time limit, so backfill cannot plan for their ends")
    if count := summary["never_started"]:
        named = ", ".join(summary["never_started_ids"]) + (", ..." if count > len(summary["never_started_ids"]) else "")
        notes.append(f"{count:,} jobs can never fit the nodes or the budget under {summary['policy']}: {named}")
    for note in notes:
        click.echo(note, err=True)


@click.command()
@click.argument("files", nargs=-1, required=True, type=_INPUT)
@click.option("--nodes", type=click.IntRange(1), required=True, help="The machine's size.")
@click.option("--budget-w", type=float, multiple=True, required=True, help="The budget; repeat it to sweep.")
@click.option(
    "--policy",
    type=click.Choice([*POLICIES, "all"], case_sensitive=False),
    multiple=True,
    default=["hpcpower"],
    show_default=True,
    help="What a job reserves; repeat it to compare.",
)
@click.option("--saturate", is_flag=True, help="All jobs wait from the outset, in their recorded start order.")
@click.option("--curves", type=_INPUT, help="Power samples of the jobs: job_id, time, node_w.")
@click.option("--repeat", type=click.IntRange(1), default=1, help="Play the log this many times, end to end.")
@click.option("--idle-node-w", type=float, default=0.0, show_default=True, help="What a node draws without a job.")
@click.option("--rated-node-w", type=float, help="A node's nameplate watts.")
@click.option("--delay-s", type=float, default=Site.delay_s, show_default=True, help="How late readings arrive.")
@click.option("--cycle-s", type=int, default=Site.cycle_s, show_default=True, help="How often the scheduler acts.")
@click.option("--risk", type=float, help="The share of the time that power may be over budget.")
@click.option("--all-refits", is_flag=True, help="Refit the model as often as the daemon would; much slower.")
@click.option("--output", type=_OUTPUT, help="Write each job's start time to this Parquet file.")
@click.option("--html", type=_OUTPUT, help="Write a self-contained page that plots power against the budget.")
@reader_options
@config_option
@json_option
def command(files: tuple[Path, ...], reading: dict[str, Any], as_json: bool, **given: Any) -> None:
    """Play a job log under a power budget, through the daemon's own controller.

    FILES are sacct dumps or job tables with watts. No daemon and no scheduler are needed. With --config, its
    [control] and [model] settings are used.
    """
    from hpcpower.app.embedding import embedder_for
    from hpcpower.app.simulate import Setup, simulate_files

    sites = [
        Site(
            given["nodes"],
            budget_w,
            given["idle_node_w"],
            given["rated_node_w"],
            given["cycle_s"],
            delay_s=given["delay_s"],
        )
        for budget_w in dict.fromkeys(given["budget_w"])
    ]
    policies = POLICIES if "all" in given["policy"] else tuple(dict.fromkeys(given["policy"]))
    setup = Setup(all_refits=given["all_refits"])
    if setting("--config"):
        config = current_config()
        setup = setup._replace(control=config.control, model=config.model, embedder=embedder_for(config.model))
    if given["risk"] is not None:
        try:
            setup = setup._replace(control=replace(setup.control, risk=given["risk"]))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--risk") from error
    options = {name: given[name] for name in ("saturate", "repeat", "curves", "output")}
    with progress("Simulating") as advance:
        summary = simulate_files(
            files, reading, sites, policies, setup, page=given["html"], progress=advance, **options
        )
    if as_json:
        print_json(summary)
        return
    print_comparison(summary["results"])
    _print_notes(summary)
