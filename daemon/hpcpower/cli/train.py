"""hpcpowerctl train"""

import click

from hpcpower.cli.common import print_json, progress
from hpcpower.cli.daemon import call, store_options


@click.command()
@store_options
def command(as_json: bool) -> None:
    """Fit a model to the stored jobs, and use it unless it is worse on the most recent ones.

    Exits with 1 if there is no model afterwards.
    """
    from hpcpower_proto.v1.admin_pb2 import TrainRequest

    with progress("Training"):
        result = call("Train", TrainRequest())
    if as_json:
        print_json(result)
    elif result["installed"]:
        error = result["holdout_mape_pct"]
        held_out = "" if error is None else f"; its error on the newest, held out, was {error:.1f}%"
        click.echo(f"Trained on {result['jobs']:,} jobs{held_out}.")
    else:
        click.echo(f"No new model: {result['reason']}")
    if result["model"] is None:
        raise SystemExit(1)
