"""hpcpowerctl on-cluster"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from hpcpower.cli.common import json_option, print_json, print_table, progress

MAX_JOBS = 1000  # Slurm's default MaxArraySize
COMMANDS = ("evaluate", "simulate")
SHOWN_FIGURES = 6


def _choices(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, list[str]]:
    choices: dict[str, list[str]] = {}
    for text in given:
        name, _, values = text.removeprefix("--").partition("=")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or not all(map(str.strip, values.split(","))):
            raise click.BadParameter(f"{text!r} is not OPTION=A,B")
        choices[name] = list(dict.fromkeys([*choices.get(name, ()), *map(str.strip, values.split(","))]))
    if math.prod(map(len, choices.values())) > MAX_JOBS:
        raise click.BadParameter(f"that makes more than {MAX_JOBS:,} jobs")
    return choices


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, required=True, metavar="COMMAND...")
@click.option(
    "--each", multiple=True, metavar="OPTION=A,B", callback=_choices, help="A job for each value; repeatable."
)
@click.option("--show", metavar="TEXT", default="", help="Show the figures with this in their names.")
@click.option("--partition")
@click.option("--account")
@click.option("--qos")
@click.option("--time", default="4:00:00", show_default=True, help="Each job's limit, as sbatch takes it.")
@click.option("--cpus", type=click.IntRange(1), default=1, show_default=True, help="For each job.")
@click.option("--gpus", type=click.IntRange(0), default=0, help="For each job.")
@click.option("--mem", help="For each job, such as 16G.")
@click.option(
    "--at-once", type=click.IntRange(1), default=16, show_default=True, help="The most jobs that run together."
)
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="hpcpower-jobs",
    show_default=True,
    help="For logs and results; the nodes must see it.",
)
@json_option
def command(
    arguments: tuple[str, ...], each: dict[str, list[str]], show: str, folder: Path, as_json: bool, **asked: Any
) -> None:
    """Run `evaluate` or `simulate` as Slurm jobs, one for each combination of options, and compare the results.

    The nodes must see this installation and the files. In COMMAND, {} stands for the combination, as in
    --output run-{}.parquet.

    \b
    hpcpowerctl on-cluster --each window-days=15,30 --each refit-days=1,5 evaluate jobs history.txt
    """
    from hpcpower.app.cluster_jobs import Resources, run_on_cluster

    trials = [dict(zip(each, values, strict=True)) for values in itertools.product(*each.values())]
    commands = [_command(arguments, trial) for trial in trials]
    written = [path for argv in commands for path in _outputs(argv)]
    if len(set(written)) < len(written):
        raise click.UsageError("Two jobs would write the same file. Put {} in its name.")

    def submitted(job_id: str, own: Path) -> None:
        click.echo(f"Submitted job {job_id}; its logs and results go to {own}. Ctrl-C cancels it.", err=True)

    with progress("Running") as advance:
        outcomes = run_on_cluster(commands, Resources(**asked), folder, submitted, advance)
    runs = [{"options": trial, **outcome._asdict()} for trial, outcome in zip(trials, outcomes, strict=True)]
    if as_json or "--json" in arguments:
        print_json({"runs": runs})
    else:
        _compare(runs, show)
    if failed := [outcome for outcome in outcomes if outcome.error is not None]:
        raise click.ClickException("\n".join(f"job {outcome.job_id}: {outcome.error}" for outcome in failed))


def _command(arguments: Sequence[str], trial: Mapping[str, str]) -> list[str]:
    label = re.sub(r"[^\w.+-]", "_", "_".join(trial.values())) or "run"
    argv = [argument.replace("{}", label) for argument in arguments]
    end = argv.index("--") if "--" in argv else len(argv)
    if twice := [name for name in trial if f"--{name}" in (each.partition("=")[0] for each in argv[:end])]:
        raise click.UsageError(f"--{twice[0]} is both in --each and in the command.")
    return [*argv[:end], *(f"--{name}={value}" for name, value in trial.items()), "--json", *argv[end:]]


def _outputs(argv: Sequence[str]) -> Iterator[Path]:
    """Parses the command, so that a mistake shows now and not after a wait in the queue."""
    ctx, rest = click.get_current_context().find_root(), list(argv)
    if rest[0] not in COMMANDS:
        raise click.UsageError(f"COMMAND must begin with {' or '.join(COMMANDS)}; options of the jobs go before it.")
    while isinstance(ctx.command, click.Group):
        name, found, rest = ctx.command.resolve_command(ctx, rest)
        assert found is not None
        ctx = click.Context(found, ctx, name) if isinstance(found, click.Group) else found.make_context(name, rest, ctx)
    for param in ctx.command.params:
        if isinstance(param.type, click.Path) and param.type.writable and (path := ctx.params.get(param.name or "")):
            yield Path(path).resolve()


def _figures(value: object, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _figures(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield name, value


def _compare(runs: Sequence[Mapping[str, Any]], show: str) -> None:
    """A row for each job, and a column for the first figures in which they differ."""
    figures = [dict(_figures(run["result"])) for run in runs]
    names = [name for name in dict.fromkeys(itertools.chain(*figures)) if show in name]
    if not show:
        names = [name for name in names if len({each.get(name) for each in figures if each}) > 1] or names
    shown = names if show else names[:SHOWN_FIGURES]
    rows = (
        (run["job_id"], *run["options"].values(), *(f"{each[name]:.6g}" if name in each else None for name in shown))
        for run, each in zip(runs, figures, strict=True)
    )
    print_table(("Job", *runs[0]["options"], *shown), rows)
    if len(names) > len(shown):
        click.echo(f"{len(names) - len(shown):,} more figures are in each job's JSON file.", err=True)
