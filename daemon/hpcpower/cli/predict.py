"""hpcpowerctl predict"""

import getpass
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpcpower.cli.common import print_fields, print_json, span, watts
from hpcpower.cli.daemon import call, store_options
from hpcpower.cli.report import tariff_options
from hpcpower.domain.errors import InputError

if TYPE_CHECKING:
    from hpcpower_proto.v1.usage_pb2 import TariffChoice

BASES = {
    "model": "the model and recent similar jobs",
    "history": "recent similar jobs; no model is trained yet",
    "guess": "a guess from the hardware; no job like this has been measured",
}


@click.command()
@click.argument("script", required=False, type=click.Path(path_type=Path))
@click.option("--user", default=getpass.getuser, show_default="you")
@click.option("--name", help="The job's name.")
@click.option("--account")
@click.option("--partition")
@click.option("--qos")
@click.option("--nodes", type=click.IntRange(1))
@click.option("--cpus", type=click.IntRange(1), help="For the whole job.")
@click.option("--gpus", type=click.IntRange(0), help="For the whole job.")
@click.option("--mem", help="For each node, such as 64G.")
@click.option("--time", help="The time limit as sbatch takes it: 90, 1:30:00 or 2-12.")
@click.option("--exclusive", is_flag=True)
@store_options
@tariff_options
def command(script: Path | None, tariff: "TariffChoice", as_json: bool, **given: Any) -> None:
    """Predict a job's watts per node, from options, a batch script's #SBATCH lines, or both.

    Its cost and carbon are those of a start now.
    """
    from hpcpower.app.inputs import submission_of
    from hpcpower.reports.usage import figure

    reply = call("Predict", submission_of(script, given))
    prediction = reply.pop("prediction")
    reply |= _priced(reply["energy_j"], prediction["runtime_s"], tariff)
    if as_json:
        print_json(prediction | {"guess": prediction["basis"] == "guess"} | reply)
        return
    request = reply["request"]
    print_fields(
        [
            ("Job", size(request)),
            *prediction_fields(prediction),
            ("Energy", energy(reply["energy_j"])),
            ("Cost", None if reply["cost"] is None else f"{figure(reply['cost'], 2)} {reply['currency']}".strip()),
            ("Carbon", None if reply["carbon_kg"] is None else f"{figure(reply['carbon_kg'], 1)} kg CO2e"),
            ("Reserves", f"{watts(reply['reserve_w'])} for the whole job, above idle"),
        ]
    )


def _priced(energy_j: float | None, runtime_s: float | None, tariff: "TariffChoice") -> Mapping[str, Any]:
    from hpcpower_proto.v1.usage_pb2 import PriceQuery

    try:
        if energy_j is not None:
            return call("Price", PriceQuery(energy_j=energy_j, runtime_s=runtime_s or 0, tariff=tariff))
    except InputError as error:
        if tariff.ListFields():
            raise
        # A fault in the site's table of rates is no reason to withhold the watts.
        click.echo(f"No cost or carbon: {error}", err=True)
    return {"cost": None, "currency": "", "carbon_kg": None}


def size(request: Mapping[str, Any]) -> str:
    counts = ((request[name], word) for name, word in (("nodes", "node"), ("cpus", "CPU"), ("gpus", "GPU")))
    where = f" in {request['partition']}" if request["partition"] else ""
    return ", ".join(f"{count:,} {word}{'s' * (count > 1)}" for count, word in counts if count) + where


def energy(energy_j: float | None) -> str | None:
    if energy_j is None:
        return None
    return f"{energy_j / 3.6e6:,.1f} kWh" if energy_j >= 3.6e6 else f"{energy_j / 3600:,.1f} Wh"


def prediction_fields(prediction: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    low, mean, high = (watts(prediction[f"{part}_node_w"]) for part in ("min", "avg", "max"))
    yield "Per node", f"{mean} on average, from {low} to {high}"
    yield "95% bounds", f"{watts(prediction['upper_node_w'])} average, {watts(prediction['upper_max_node_w'])} maximum"
    yield "Run time", span(prediction["runtime_s"])
    yield "Basis", BASES[prediction["basis"]]
