"""hpcpowerctl import"""

from pathlib import Path
from typing import Any

import click

from hpcpower.cli.common import current_config, print_json, progress, reader_options
from hpcpower.cli.daemon import store_options


@click.command()
@click.argument("files", nargs=-1, type=click.Path(path_type=Path))
@click.option("--from-slurm", is_flag=True, help="Ask sacct instead of reading files.")
@click.option("--days", type=click.FloatRange(0.001, 3660), default=90, show_default=True, help="For --from-slurm.")
@reader_options
@store_options
def command(files: tuple[Path, ...], from_slurm: bool, days: float, reading: dict[str, Any], as_json: bool) -> None:
    """Add finished jobs from job tables, sacct output or SWF logs. Importing twice changes nothing."""
    if bool(files) == from_slurm:
        raise click.UsageError("give either files or --from-slurm")
    from hpcpower.app.importing import import_files, import_from_slurm
    from hpcpower.app.session import open_session

    config = current_config()
    with open_session(config, create=True) as session, progress("Importing") as advance:
        if from_slurm:
            result = import_from_slurm(session, config, days, advance)
        else:
            result = import_files(session, files, reading, advance)
    if as_json:
        print_json(result)
        return
    click.echo(f"Imported {result['imported']:,} jobs; skipped {result['skipped']:,}.")
    for reason, count in result["reasons"].items():
        click.echo(f"  skipped {count:,}: {reason}")
    for example in result["examples"]:
        click.echo(f"    {example['file']}, line {example['line']}: {example['reason']}")
    for reason, count in result["without_power"].items():
        click.echo(f"  {count:,} kept without power: {reason}")
    for note in result["notes"]:
        click.echo(note, err=True)
