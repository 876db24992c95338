"""hpcpowerctl explain"""

import click

from hpcpower.cli.common import print_fields, print_json, print_table, watts
from hpcpower.cli.daemon import TEXT, call, store_options
from hpcpower.cli.predict import prediction_fields


@click.command()
@click.argument("job_id", type=TEXT)
@store_options
def command(job_id: str, as_json: bool) -> None:
    """Show the similar past jobs and the fields behind a job's figure, with what is known now."""
    from hpcpower_proto.v1.admin_pb2 import JobQuery

    reply = call("Explain", JobQuery(job_id=job_id))
    if as_json:
        print_json(reply)
        return
    job = reply["job"]
    then = job["predicted"] and f"{watts(job['predicted']['avg_node_w'])} on average"
    print_fields(
        [("Job", f"{job['job_id']} {job['request']['name']}"), ("Was given", then), *prediction_fields(reply["now"])]
    )
    for title, key in (("Source", "sources"), ("Field in the model", "fields")):
        if reply[key]:
            click.echo()
            print_table((title, "Weight"), ((each["name"], f"{each['weight']:.0%}") for each in reply[key]))
    if reply["similar"]:
        click.echo()
        print_table(
            ("Similar job", "User", "Name", "Nodes", "Per node", "In common"),
            (
                (s["job_id"], s["user"], s["name"], s["nodes"], watts(s["avg_node_w"]), f"{s['similarity']:.0%}")
                for s in reply["similar"]
            ),
        )
