"""hpcpowerctl watchdog"""

import click

from hpcpower.cli.common import current_config
from hpcpower.cli.daemon import store_options


@click.command()
@store_options
def command(as_json: bool) -> None:
    """Run beside the daemon, and withhold the watts that it has lent if it falls silent. The log is always JSON."""
    from hpcpower.app.log import set_up_logging
    from hpcpower.app.watchdog import watch
    from hpcpower.service.process import stop_on_signals

    config = current_config()
    set_up_logging(config.log_level, "watchdog")
    watch(config, stop_on_signals())
