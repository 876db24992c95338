"""hpcpowerctl setup"""

import re
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpcpower.cli.budget import Watts
from hpcpower.cli.common import Function, config_option, json_option, print_json, setting

if TYPE_CHECKING:
    from hpcpower.app.setup.plan import Plan

HOST = r"[A-Za-z0-9][A-Za-z0-9._-]*"


class Shaped(click.ParamType[str, str]):
    def __init__(self, name: str, pattern: str, example: str) -> None:
        self.name, self._pattern, self._example = name, pattern, example

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(self._pattern, value):
            self.fail(f"{value!r} is not such as {self._example}", param, ctx)
        return value


def plan_options(function: Function) -> Function:
    apply = click.option("--apply", is_flag=True, help="Make the changes. Without it they are only shown.")
    return apply(json_option(config_option(function)))


def site_options(function: Function) -> Function:
    options = (
        click.option("--idle-node-w", type=Watts(), help="What a node draws with no job."),
        click.option("--rated-node-w", type=Watts(), help="The most that a node can draw."),
        click.option(
            "--listen",
            type=Shaped("address", rf"(?:{HOST}|\[[0-9a-fA-F:]+\]):[1-9]\d{{0,4}}", "10.0.0.1:7461"),
            is_flag=False,
            flag_value="0.0.0.0:7461",
            help="Take collectors' reports over TLS, and make the certificates. Without an address, 0.0.0.0:7461.",
        ),
        click.option(
            "--name",
            "names",
            type=Shaped("host", rf"{HOST}|[0-9a-fA-F:]+", "head1 or 10.0.0.1"),
            multiple=True,
            help="How nodes reach each daemon, if not as they reach the controller; may be repeated.",
        ),
        click.option("--undo", is_flag=True, help="Release all jobs, stop the services, and remove what was added."),
        plan_options,
    )
    for option in reversed(options):
        function = option(function)
    return function


@click.group()
def command() -> None:
    """Connect hpcpower to the scheduler, or undo that."""


@command.command()
@click.option("--watts", type=Watts(), help="The most that jobs may ever draw above idle, such as 950kW.")
@click.option("--holder-node", metavar="NODE", help="A node that runs no compute jobs, for the holder's partition.")
@click.option(
    "--plugin-prefix",
    type=click.Path(path_type=Path, resolve_path=True),
    default="/usr",
    show_default=True,
    help="The PREFIX that the plugin was installed with.",
)
@site_options
def slurm(
    holder_node: str | None,
    plugin_prefix: Path,
    watts: float | None,
    undo: bool,
    apply: bool,
    as_json: bool,
    **rest: Any,
) -> None:
    """Chain the submit plugin, define the licence and start the daemon. Run it as root beside slurmctld.

    It can be run again to add an option, and changes only what differs.
    """
    from hpcpower.app.setup.daemon import Wishes
    from hpcpower.app.setup.slurm import plan_install, plan_undo

    if undo:
        plan = plan_undo(_config_path())
    else:
        total = None if watts is None else round(watts)
        plan = plan_install(Wishes(_config_path(), **rest), total, holder_node, plugin_prefix)
    _carry_out(plan, apply, as_json)


@command.command()
@site_options
def pbs(undo: bool, apply: bool, as_json: bool, **rest: Any) -> None:
    """Create the resources and hooks, and start the daemon. Run it as root beside pbs_server, and after an upgrade."""
    from hpcpower.app.setup.daemon import Wishes
    from hpcpower.app.setup.pbs import plan_install, plan_undo

    _carry_out(plan_undo(_config_path()) if undo else plan_install(Wishes(_config_path(), **rest)), apply, as_json)


@command.command()
@click.argument("names", nargs=-1, required=True, type=Shaped("name", r"(?=.{1,64}$)(?:user:)?\w[\w.@-]*", "user:ada"))
@click.option("--output", type=click.Path(path_type=Path, file_okay=False), default=".", help="A folder for the files.")
@plan_options
def certificate(names: tuple[str, ...], output: Path, apply: bool, as_json: bool) -> None:
    """Sign certificates for nodes, or for people as user:NAME. Only a site without MUNGE needs them."""
    from hpcpower.app.setup.plan import Plan
    from hpcpower.app.setup.tls import plan_client, tls_files

    plan = Plan()
    for name in dict.fromkeys(names):
        plan_client(plan, tls_files(_config_path().parent), name, output.absolute() / name)
    _carry_out(plan, apply, as_json)


def _config_path() -> Path:
    from hpcpower.app.config import DEFAULT_PATH

    if setting("--state-dir"):
        raise click.UsageError("setup works on a configuration file, so give state_dir there in place of --state-dir")
    return Path(setting("--config") or DEFAULT_PATH).absolute()


def _carry_out(plan: "Plan", apply: bool, as_json: bool) -> None:
    from hpcpower.app.setup import plan as plans
    from hpcpower.app.setup.daemon import existing_config

    steps = plan.described()
    for number, step in enumerate([] if as_json else steps, 1):
        click.secho(f"{number}. {step['summary']}" + (f": {step['path']}" if step["path"] else ""), bold=True)
        for line in (step["diff"] or "").splitlines():
            click.secho(f"     {line}", fg={"+": "green", "-": "red"}.get(line[:1]))
    backups = plans.apply(plan, existing_config(_config_path()).state_dir) if apply else None
    if as_json:
        print_json({"applied": apply, "steps": steps, "notes": plan.notes, "backups": backups})
        return
    if not steps:
        click.echo("There is nothing to change.")
    elif apply:
        click.echo("\nDone." + (f" The old files are in {backups}." if backups else ""))
    else:
        click.echo("\nNothing was changed. Add --apply to do this.")
    for note in plan.notes:
        click.echo(
            textwrap.fill(note, 100, initial_indent="Note: ", subsequent_indent="      ", break_on_hyphens=False)
        )
