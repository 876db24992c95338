"""hpcpowerctl forecast load"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from hpcpower.cli.chart import chart
from hpcpower.cli.common import print_json, print_table, span, watts, when
from hpcpower.cli.daemon import TEXT, call, store_options

COLUMNS: dict[str, tuple[str, Callable[[float], str | None]]] = {
    "cpu": ("CPU", "{:.0f}%".format),
    "mem": ("Memory", "{:.0f}%".format),
    "io_kbs": ("I/O", "{:,.0f} kB/s".format),
    "power_w": ("Power", watts),
    "runtime_s": ("Jobs' run time", span),
}


@click.command()
@click.argument("nodes", nargs=-1, type=TEXT)
@click.option("--partition", "-p", type=TEXT, default="", help="List each node of this partition.")
@store_options
def command(nodes: tuple[str, ...], partition: str, as_json: bool) -> None:
    """Forecast CPU, memory, I/O, power and run time for each partition, and for NODES such as n[1-4].

    Listing nodes needs an administrator.
    """
    from hpcpower_proto.v1.node_forecast_pb2 import LoadForecastRequest

    result = call("ForecastLoad", LoadForecastRequest(partition=partition, nodes=nodes))
    if as_json:
        print_json(result)
        return
    everyone = result["partitions"][-1]
    steps = max(len(everyone[metric]) for metric in COLUMNS) - 1
    click.echo(f"At {when(result['origin_s'])} → {span(max(steps, 0) * result['step_s'])} later.")
    for title, rows in (("Partition", result["partitions"]), ("Node", result["nodes"])):
        if rows:
            click.echo()
            print_table((title, "Reporting", *(header for header, _ in COLUMNS.values())), map(_row, rows))
    if result["nodes_left_out"]:
        click.echo(f"and {result['nodes_left_out']:,} more")
    if everyone["power_w"]:
        click.echo(f"\nThe power of {everyone['metered']:,} metered node(s):")
        click.echo("\n".join(chart(everyone["power_w"])))


def _row(each: Mapping[str, Any]) -> Sequence[object]:
    changes = (
        f"{shown(each[metric][0])} → {shown(each[metric][-1])}" if each[metric] else None
        for metric, (_, shown) in COLUMNS.items()
    )
    return (each["name"], f"{each['reporting']}/{each['nodes']}", *changes)
