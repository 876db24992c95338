"""hpcpowerctl export"""

from datetime import datetime
from pathlib import Path

import click

from hpcpower.cli.common import current_config, print_json, progress
from hpcpower.cli.daemon import store_options


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--since", type=click.DateTime(), help="Only the jobs that ended at this local time or later.")
@store_options
def command(file: Path, since: datetime | None, as_json: bool) -> None:
    """Write the finished jobs, with their power and predictions, to a new .csv or .parquet file."""
    from hpcpower.app.backups import export

    with progress("Exporting") as advance:
        jobs = export(current_config(), file, since.timestamp() if since else 0, advance)
    if as_json:
        print_json({"exported": jobs})
    else:
        click.echo(f"Exported {jobs:,} jobs to {file}.")
