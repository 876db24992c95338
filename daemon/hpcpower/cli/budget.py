"""hpcpowerctl budget"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import click

from hpcpower.cli.common import Function, print_fields, print_json, print_table, watts, when
from hpcpower.cli.daemon import TEXT, call, store_options
from hpcpower.cli.main import LazyGroup

MODES = click.Choice(["annotate", "shadow", "enforce"])
SHOWN_JOBS = 10


class Watts(click.ParamType[float, str]):
    name = "watts"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not (found := re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?) ?([km]?)w?", value.strip().lower())):
            self.fail(f"{value!r} is not a power such as 950000, 950kW or 1.1MW", param, ctx)
        return float(found[1]) * {"": 1, "k": 1e3, "m": 1e6}[found[2]]


def change_options(function: Function) -> Function:
    dry_run = click.option("--dry-run", is_flag=True, help="Change nothing; list the jobs that would wait.")
    return dry_run(store_options(function))


def change(as_json: bool, **fields: Any) -> None:
    from hpcpower_proto.v1.admin_pb2 import BudgetChange

    print_budget(call("ChangeBudget", BudgetChange(**fields)), as_json)


@click.group(cls=LazyGroup, modules={"schedule": "budget_schedule"})
def command() -> None:
    """Show and change the power budget."""


@command.command()
@store_options
def show(as_json: bool) -> None:
    """Show the budget, what is reserved, and who waits for watts."""
    from hpcpower_proto.v1.admin_pb2 import BudgetQuery

    print_budget(call("GetBudget", BudgetQuery()), as_json)


@command.command("set")
@click.argument("power", type=Watts())
@click.option("--domain", type=TEXT, default="", help="A power domain from the configuration.")
@click.option("--mode", type=MODES, help="For all partitions. If none was ever chosen, the budget is enforced.")
@change_options
def set_budget(power: float, as_json: bool, **fields: Any) -> None:
    """Set the budget at the metering point, at once. POWER is such as 950000, 950kW or 1.1MW."""
    change(as_json, watts=power, **fields)


@command.command()
@click.option("--domain", type=TEXT, default="", help="Only this power domain's.")
@change_options
def clear(as_json: bool, **fields: Any) -> None:
    """Remove the budget. Jobs are still annotated."""
    change(as_json, clear=True, **fields)


@command.command()
@click.argument("mode", type=MODES)
@click.option("--partition", "partitions", type=TEXT, multiple=True, help="Only this one; may be repeated.")
@change_options
def mode(as_json: bool, **fields: Any) -> None:
    """Only annotate jobs, also report which would wait (shadow), or make them wait (enforce)."""
    change(as_json, **fields)


@command.command()
@click.argument("job_id", type=TEXT)
@click.option("--watts", "override_w", type=Watts(), help="What it reserves to start; by default, as much as fits.")
@click.option("--remove", "remove_override", is_flag=True, help="Take the override back.")
@change_options
def override(job_id: str, as_json: bool, **fields: Any) -> None:
    """Let a job start on fewer watts than its bound. Once it runs, all its watts count."""
    change(as_json, override_job=job_id, **fields)


@command.command()
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True)
@store_options
def audit(limit: int, as_json: bool) -> None:
    """List who changed what, newest first."""
    from hpcpower_proto.v1.admin_pb2 import AuditQuery

    reply = call("ListAudit", AuditQuery(limit=limit))
    if as_json:
        print_json(reply)
    else:
        print_table(("Time", "Who", "Change"), ((when(e["time_s"]), e["actor"], e["change"]) for e in reply["entries"]))


def print_budget(state: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(state)
        return
    if state["dry_run"]:
        click.echo("Dry run: nothing was changed. This is how it would be.\n")
    modes = [state["mode"], *(f"{name}: {mode}" for name, mode in sorted(state["partition_modes"].items()))]
    print_fields(
        [
            ("Budget", watts(state["budget_w"]) or "none; jobs are only annotated"),
            ("Mode", "; ".join(modes)),
            ("Guard band", watts(state["guard_w"] or None)),
            ("Windows", len(state["windows"]) or None),
            ("Overrides", ", ".join(state["overrides"])),
            *_outlook(state["outlook"]),
        ]
    )
    if state["domains"]:
        click.echo()
        amounts = ("budget_w", "allowed_w", "fixed_w", "reserved_w", "free_w", "licence_total_w")
        print_table(
            ("Domain", "Budget", "Allowed now", "With no jobs", "Reserved", "Free", "Licence total"),
            ((each["name"] or "all nodes", *(watts(each[name]) for name in amounts)) for each in state["domains"]),
        )
    if state["outlook"] and state["outlook"]["shortfall_w"]:
        _jobs("Largest running jobs", state["outlook"]["jobs"])
    _jobs(f"{'Would wait' if state['dry_run'] else 'Waiting'} for watts: {state['blocked_count']:,}", state["blocked"])
    _jobs("Can never fit; see `hpcpowerctl budget override`", state["never_fit"])
    _jobs("Running, but would have waited", state["would_have_waited"])
    _jobs("Capped by", state["capped"])
    for warning in state["warnings"]:
        click.echo(f"Warning: {warning}", err=True)


def _outlook(outlook: Mapping[str, Any] | None) -> list[tuple[str, object]]:
    if not outlook or not outlook["shortfall_w"]:
        return []
    return [
        ("Reachable now", f"{watts(outlook['power_w'])}; with caps, {watts(outlook['capped_w'])}"),
        ("Shortfall", watts(outlook["shortfall_w"])),
        ("Expected to be met", when(outlook["expected_s"]) or "unknown"),
        ("Met at the latest", when(outlook["latest_s"]) or "unknown; a job has no time limit"),
    ]


def _jobs(title: str, jobs: Sequence[Mapping[str, Any]]) -> None:
    if jobs:
        click.echo(f"\n{title}")
        rows = ((j["job_id"], j["user"], j["name"], watts(j["watts"]), j["note"]) for j in jobs[:SHOWN_JOBS])
        print_table(("Job", "User", "Name", "Watts", ""), rows)
        if len(jobs) > SHOWN_JOBS:
            click.echo("... --json lists more")
