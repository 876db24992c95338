"""hpcpowerctl enable"""

import click

from hpcpower.cli.common import current_config, print_json
from hpcpower.cli.daemon import store_options


@click.command()
@store_options
def command(as_json: bool) -> None:
    """Undo `disable`: from its next poll the daemon holds the stored budget again."""
    from hpcpower.app.watchdog import enable

    was_disabled = enable(current_config())
    if as_json:
        print_json({"was_disabled": was_disabled})
    else:
        click.echo("Enabled." if was_disabled else "It was not disabled.")
