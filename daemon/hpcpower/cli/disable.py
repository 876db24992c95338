"""hpcpowerctl disable"""

import click

from hpcpower.cli.common import current_config, print_json
from hpcpower.cli.daemon import store_options


@click.command()
@store_options
def command(as_json: bool) -> None:
    """Release every licence, drain and withheld watt now. Needs neither the daemon nor its database."""
    from hpcpower.app.watchdog import disable

    result = disable(current_config())
    if as_json:
        print_json(result)
    else:
        click.echo(f"Disabled until `hpcpowerctl enable`. Jobs released: {result['released_jobs']:,}.")
    if result["refusals"]:
        raise click.ClickException(f"{result['refusals'][0]}. A job may just have ended; run this again.")
