"""hpcpowerctl restore"""

from pathlib import Path

import click

from hpcpower.cli.common import current_config, print_json, progress
from hpcpower.cli.daemon import store_options


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@store_options
def command(file: Path, as_json: bool) -> None:
    """Fill an empty store, SQLite or PostgreSQL, from a backup. Stop the daemon first."""
    from hpcpower.app.backups import restore

    with progress("Copying") as advance:
        rows = restore(current_config(), file, advance)
    if as_json:
        print_json(rows)
    else:
        click.echo(
            f"Restored {rows['jobs']:,} jobs and {rows['curves']:,} curves. The daemon will train a model from them."
        )
