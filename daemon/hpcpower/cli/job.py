"""hpcpowerctl job"""

from collections.abc import Mapping
from typing import Any

import click

from hpcpower.cli.chart import chart
from hpcpower.cli.common import print_fields, print_json, print_table, span, watts, when
from hpcpower.cli.daemon import TEXT, call, store_options
from hpcpower.cli.jobs import print_jobs
from hpcpower.cli.predict import BASES, energy, size


@click.command()
@click.argument("job_id", type=TEXT)
@store_options
def command(job_id: str, as_json: bool) -> None:
    """Show a job's prediction beside its measurements, its energy and its curve.

    Other runs with this id, and an array's other tasks, are listed after the newest.
    """
    from hpcpower_proto.v1.admin_pb2 import JobQuery

    job, *others = call("GetJob", JobQuery(job_id=job_id))["jobs"]
    if as_json:
        print_json(job | {"other_runs": others})
        return
    _show(job)
    if others:
        click.echo()
        print_jobs(others)


def _show(job: Mapping[str, Any]) -> None:
    request, predicted, measured, curve = job["request"], job["predicted"] or {}, job["measured"] or {}, job["curve"]
    print_fields(
        [
            ("Job", f"{job['job_id']} {request['name']}"),
            ("User", request["user"]),
            ("Size", size(request)),
            ("State", " ".join(filter(None, (job["state"], job["reason"] and f"({job['reason']})")))),
            ("Submitted", when(job["submit_s"])),
            ("Started", job["start_s"] and f"{when(job['start_s'])} {job['node_list']}"),
            ("Ended", when(job["end_s"])),
            ("Now", job["now_node_w"] and f"{watts(job['now_node_w'])} per node"),
            ("Reserves", watts(job["reserve_w"])),
            ("Predicted from", BASES.get(predicted.get("basis", ""))),
            ("Measured by", measured.get("source")),
            (
                "Scope",
                "components only, not the whole node" if (curve or measured).get("scope") == "components" else None,
            ),
            ("Flags", ", ".join(job["flags"])),
        ]
    )
    runtime_s = predicted.get("runtime_s")
    parts = (("Minimum per node", "min"), ("Average per node", "avg"), ("Maximum per node", "max"))
    click.echo()
    print_table(
        ("", "Predicted", "Measured"),
        [
            *(
                (title, watts(predicted.get(f"{part}_node_w")), watts(measured.get(f"{part}_node_w")))
                for title, part in parts
            ),
            ("95% bound on the average", watts(predicted.get("upper_node_w")), None),
            (
                "Run time",
                span(runtime_s),
                span(job["end_s"] - job["start_s"]) if job["start_s"] and job["end_s"] else None,
            ),
            (
                "Energy",
                energy(runtime_s and runtime_s * predicted["avg_node_w"] * request["nodes"]),
                energy(job["energy_j"]),
            ),
        ],
    )
    if curve:
        click.echo(f"\nPer node, over {span(curve['step_s'] * len(curve['node_w']))} from {when(curve['start_s'])}:")
        click.echo("\n".join(chart(curve["node_w"])))
