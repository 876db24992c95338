"""hpcpowerctl jobs"""

from collections.abc import Iterable, Mapping
from typing import Any

import click

from hpcpower.cli.common import print_json, print_table, watts, when
from hpcpower.cli.daemon import TEXT, call, store_options


@click.command()
@click.option("--user", type=TEXT, default="")
@click.option("--state", type=click.Choice(["pending", "running", "suspended", "ended"]))
@click.option("--limit", type=click.IntRange(1, 50_000), default=50, show_default=True)
@store_options
def command(user: str, state: str | None, limit: int, as_json: bool) -> None:
    """List the newest jobs, with their predicted and measured watts per node."""
    from hpcpower_proto.v1.admin_pb2 import JobQuery

    reply = call("ListJobs", JobQuery(user=user, state=state or "", limit=limit))
    if as_json:
        print_json(reply)
    else:
        print_jobs(reply["jobs"])


def print_jobs(jobs: Iterable[Mapping[str, Any]]) -> None:
    print_table(
        ("Job", "User", "Name", "Nodes", "Submitted", "State", "Predicted", "Measured", "Reserves", "Notes"),
        (
            (
                job["job_id"],
                *(job["request"][field] for field in ("user", "name", "nodes")),
                when(job["submit_s"]),
                job["state"],
                watts(job["predicted"] and job["predicted"]["avg_node_w"]),
                watts(job["measured"]["avg_node_w"] if job["measured"] else job["now_node_w"]),
                watts(job["reserve_w"]),
                " ".join(filter(None, (job["reason"], *job["flags"]))),
            )
            for job in jobs
        ),
    )
