"""hpcpowerctl forecast"""

from collections.abc import Sequence
from typing import Any

import click

from hpcpower.cli.chart import chart
from hpcpower.cli.common import print_fields, print_json, print_table, span, watts, when
from hpcpower.cli.daemon import TEXT, call, store_options
from hpcpower.cli.main import LazyGroup

_BAND = ("power_w", "lower_w", "upper_w")
MOST_DRAWN = 10


def _draw(steps: Sequence[dict[str, float]], step_s: int) -> None:
    click.echo("\n".join(chart([step["power_w"] for step in steps])))
    rows = [(f"+{span((n + 1) * step_s)}", *(watts(step[name]) for name in _BAND)) for n, step in enumerate(steps)]
    print_table(("Until", "Forecast", "90% from", "to"), rows)


def _print_domain(domain: dict[str, Any], reply: dict[str, Any]) -> None:
    power, lower, upper = (watts(domain["mean"][name]) for name in _BAND)
    band = f"{lower} to {upper}" + ("" if domain["calibrated"] else " (not calibrated yet)")
    fields = [("Domain", domain["name"]), ("Now", watts(domain["now_w"])), (f"Next {span(reply['horizon_s'])}", power)]
    parts = [(f"  {name}", watts(domain[f"{name}_w"])) for name in ("idle", "running", "starting")]
    print_fields([*fields, *parts, ("90% band", band)])
    _draw(domain["steps"], reply["step_s"])


def _print_job(job: dict[str, Any], reply: dict[str, Any]) -> None:
    ending = (f"Ends within {span(reply['horizon_s'])}", f"{job['end_chance']:.0%} likely")
    now = watts(job["now_node_w"]) or "not measured"
    print_fields([("Job", job["job_id"]), ("Nodes", job["nodes"]), ("Each node now", now), ending])
    _draw(job["steps"], reply["step_s"])


@click.group(cls=LazyGroup, modules={"gpu": "forecast_gpu", "load": "forecast_load"}, invoke_without_command=True)
@click.option("--job", "job_id", type=TEXT, help="One running job, in watts per node.")
@store_options
@click.pass_context
def command(ctx: click.Context, job_id: str | None, as_json: bool) -> None:
    """Show the power to come: of the machine and its power domains, or of one job."""
    if ctx.invoked_subcommand is not None:
        if job_id is not None or as_json:
            raise click.UsageError(f"Put --job and --json after `{ctx.invoked_subcommand}`.")
        return
    from hpcpower_proto.v1.forecast_pb2 import PowerQuery

    reply = call("ForecastPower", PowerQuery(job_id=job_id or ""))
    if as_json:
        print_json(reply)
        return
    click.echo(f"From {when(reply['origin_s'])}, by {', '.join(reply['members'])}.")
    for show, entries in ((_print_domain, reply["domains"]), (_print_job, reply["jobs"][:MOST_DRAWN])):
        for entry in entries:
            click.echo()
            show(entry, reply)
    if len(reply["jobs"]) > MOST_DRAWN:
        click.echo(f"{len(reply['jobs']) - MOST_DRAWN:,} more tasks are running; --json lists them all.", err=True)
    if reply["components_only"]:
        click.echo("The sensors see only parts of each node, so these watts are too low.", err=True)
