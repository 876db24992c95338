"""hpcpowerctl evaluate system"""

from pathlib import Path
from typing import Any

import click

from hpcpower.cli.common import print_evaluation, progress, reader_options
from hpcpower.cli.evaluate_running import INPUT, forecast_options
from hpcpower.forecast.settings import ForecastSettings


@click.command()
@click.argument("jobs", type=INPUT)
@click.option("--curves", type=INPUT, help="Power samples of running jobs: job_id, time, node_w.")
@click.option(
    "--schedule",
    type=click.Choice(["blind", "logged"], case_sensitive=False),
    default="blind",
    show_default=True,
    help="blind knows only the queue and the past, like the daemon; logged also knows the starts and ends to come.",
)
@forecast_options(3.0, "tpc when logged, else none")
@reader_options
def command(jobs: Path, schedule: str, reading: dict[str, Any], as_json: bool, **given: Any) -> None:
    """Show how well the machine's power would have been forecast, half an hour ahead.

    JOBS is a sacct dump or a job table, with watts unless --curves gives them.
    """
    from hpcpower.app.evaluate_system import evaluate_files
    from hpcpower.reports.system import headline, tables

    settings, logged = ForecastSettings(given.pop("model"), network=given.pop("network")), schedule == "logged"
    if (baselines := given.pop("baselines")) and not logged:
        raise click.UsageError("The paper's models are compared on its protocol: add --schedule logged.")
    if baselines is None:
        baselines = ("tpc",) if logged else ()
    with progress("Replaying") as advance:
        summary = evaluate_files(jobs, reading, settings, baselines, logged=logged, progress=advance, **given)
    print_evaluation(summary, headline(summary), tables(summary), as_json)
