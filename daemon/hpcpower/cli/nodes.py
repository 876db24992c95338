"""hpcpowerctl nodes"""

import time
from collections.abc import Mapping
from typing import Any

import click

from hpcpower.cli.common import print_json, print_table, span, watts
from hpcpower.cli.daemon import call, store_options

NOTABLE_OFFSET_S = 30


@click.command()
@click.option("--stale", is_flag=True, help="Only the nodes that are not reporting.")
@store_options
def command(stale: bool, as_json: bool) -> None:
    """Show each node's power, its sensors, and when it was last heard."""
    from hpcpower_proto.v1.admin_pb2 import NodeQuery

    nodes = [node for node in call("ListNodes", NodeQuery())["nodes"] if node["stale"] or not stale]
    if as_json:
        print_json({"nodes": nodes})
    else:
        print_table(("Node", "Power", "Scope", "Sensors", "Jobs", "Heard", "Problems"), map(_row, nodes))


def _row(node: Mapping[str, Any]) -> tuple[object, ...]:
    heard = "never" if node["heard_s"] is None else f"{span(max(time.time() - node['heard_s'], 0))} ago"
    offset_s = node["clock_offset_s"] or 0
    clock = [f"its clock is {abs(offset_s):.0f} s off"] * (abs(offset_s) > NOTABLE_OFFSET_S)
    problems = "; ".join(["stale"] * (node["stale"] and node["heard_s"] is not None) + clock + node["problems"])
    return (
        node["name"],
        watts(node["power_w"]),
        node["scope"],
        ",".join(node["sensors"]),
        len(node["jobs"]),
        heard,
        problems,
    )
