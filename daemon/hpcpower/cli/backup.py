"""hpcpowerctl backup"""

from pathlib import Path

import click

from hpcpower.cli.common import current_config, print_json, progress
from hpcpower.cli.daemon import store_options


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@store_options
def command(file: Path, as_json: bool) -> None:
    """Copy the store to a new file. The daemon may go on running."""
    from hpcpower.app.backups import backup

    with progress("Copying") as advance:
        rows = backup(current_config(), file, advance)
    if as_json:
        print_json(rows)
    else:
        click.echo(f"Copied {rows['jobs']:,} jobs and {rows['curves']:,} curves to {file}.")
