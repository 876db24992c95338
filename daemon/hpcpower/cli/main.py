"""The hpcpowerctl command. A subcommand's file is imported only when it runs, so that start-up stays quick."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from hpcpower.cli.common import remembered
from hpcpower.domain.errors import DeniedError, HpcpowerError, InputError, NotFoundError, UnavailableError

EXIT_CODES: Mapping[type[HpcpowerError], int] = {InputError: 2, UnavailableError: 3, NotFoundError: 4, DeniedError: 5}
EXIT_HELP = (
    "Exit codes: 0 done, 1 failed, 2 bad input or usage, 3 daemon, scheduler or store unavailable, 4 not found, "
    "5 not allowed."
)


class LazyGroup(click.Group):
    """`modules` maps a subcommand to the module of hpcpower.cli that defines `command`."""

    def __init__(self, *args: Any, modules: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, epilog=EXIT_HELP, **kwargs)
        self.modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.modules, *self.commands])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.modules:
            return self.commands.get(cmd_name)
        command: click.Command = importlib.import_module(f"hpcpower.cli.{self.modules[cmd_name]}").command
        command.epilog = command.epilog or EXIT_HELP
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HpcpowerError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 1))


@click.group(
    cls=LazyGroup,
    modules={
        "backup": "backup",
        "budget": "budget",
        "demo": "demo",
        "disable": "disable",
        "doctor": "doctor",
        "enable": "enable",
        "explain": "explain",
        "export": "export",
        "forecast": "forecast",
        "import": "import_jobs",
        "job": "job",
        "jobs": "jobs",
        "nodes": "nodes",
        "on-cluster": "on_cluster",
        "predict": "predict",
        "report": "report",
        "restore": "restore",
        "setup": "setup",
        "simulate": "simulate",
        "status": "status",
        "top": "top",
        "train": "train",
        "watchdog": "watchdog",
    },
)
@click.version_option(package_name="hpcpower")
@remembered("--config", type=click.Path(path_type=Path), help="The daemon's configuration file.")
@remembered("--state-dir", type=click.Path(path_type=Path), help="Work on this store.")
def main() -> None:
    """Predict the power of batch jobs, and hold a cluster to a power budget."""


@main.group(
    cls=LazyGroup,
    modules={
        "gpu": "evaluate_gpu",
        "jobs": "evaluate_jobs",
        "load": "evaluate_load",
        "running": "evaluate_running",
        "system": "evaluate_system",
    },
)
def evaluate() -> None:
    """Replay recorded data through the engine, and score it."""
