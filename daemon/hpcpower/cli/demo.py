"""hpcpowerctl demo"""

from pathlib import Path

import click

from hpcpower.cli.common import json_option, print_json, print_table, watts


@click.command()
@click.option("--history", type=click.Path(path_type=Path), help="Train on this job log instead of a synthetic one.")
@click.option("--slurm", is_flag=True, help="Submit with sbatch to a private four-node Slurm.")
@json_option
def command(history: Path | None, slurm: bool, as_json: bool) -> None:
    """Train a model, start the daemon, submit jobs and apply a budget, all in a scratch folder."""
    from hpcpower.app.demo import run_demo
    from hpcpower.cli.simulate import print_comparison

    result = run_demo(history, slurm, lambda step: click.echo(step, err=as_json))
    if as_json:
        print_json(result)
        return
    click.echo(f"\nWatts per node, and what a budget of {watts(result['budget_w'])} admits:\n")
    print_table(
        ("User", "Job", "Nodes", "Min", "Average", "Max", "Bound", "Reserves", "Outcome"),
        (
            (
                *(job[field] for field in ("user", "name", "nodes")),
                *(watts(job[f"{part}_node_w"]) for part in ("min", "avg", "max", "upper")),
                watts(job["reserve_w"]),
                job["outcome"],
            )
            for job in result["jobs"]
        ),
    )
    click.echo(f"\nThe {result['history']} again, with a full queue, under each way of holding a budget:\n")
    print_comparison(result["comparison"])
