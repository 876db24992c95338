"""hpcpowerctl forecast gpu"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from hpcpower.cli.chart import chart
from hpcpower.cli.common import print_json, print_table, progress, watts
from hpcpower.cli.daemon import call, store_options
from hpcpower.cli.evaluate_gpu import DEFAULTS, changed, source_of, trace_options

CHARTS = 2
_JOB_ID = re.compile(r"\d+([_+]\d+|\[\d*\])?(\.[\w.-]+)?")


@click.command()
@click.argument("subject", metavar="JOB_ID|FILE")
@trace_options
@store_options
def command(subject: str, as_json: bool, **given: Any) -> None:
    """Forecast the power and utilisation of a running job's GPUs, or of those in a file.

    FILE is the CSV of nvidia-smi --query-gpu. The forecast learns from it and starts at its end; the options that
    choose a model or read a trace are for files alone.
    """
    if Path(subject).is_file():
        from hpcpower.app.evaluate_gpu import forecast_file

        with progress("Training") as advance:
            result = forecast_file(source_of(Path(subject), given), changed(DEFAULTS, given), advance)
    elif not _JOB_ID.fullmatch(subject) or subject.endswith(".csv"):
        raise click.UsageError(f"{subject!r} is neither a file nor a job id.")
    elif any(given.pop("reading").values()) or any(given.values()):
        raise click.UsageError("A running job is forecast as the daemon's [gpu_forecast] says; drop the options.")
    else:
        from hpcpower_proto.v1.node_forecast_pb2 import GpuForecastRequest

        result = call("ForecastGpu", GpuForecastRequest(job_id=subject))
    for note in result.get("notes", ()):
        click.echo(note, err=True)
    if as_json:
        print_json(result)
    else:
        _show(result)


def _show(result: Mapping[str, Any]) -> None:
    gpus, models = result["gpus"], result["models"]
    ahead_s = result["step_s"] * len(gpus[0]["power_w"])
    click.echo(f"The next {ahead_s:.0f} s; power by {models['power_w']}, utilisation by {models['util_pct']}.\n")
    print_table(
        ("GPU", "Now", "Mean", "Highest", "95% bound on the peak", "Utilisation", ""),
        [
            (
                _name(gpu),
                *(watts(_known(each)) for each in (gpu["past_power_w"][-1], fmean(gpu["power_w"]))),
                *(watts(_known(each)) for each in (max(gpu["power_w"]), gpu["peak_w"])),
                _percent(gpu["util_pct"]),
                "throttled" * gpu["throttled"],
            )
            for gpu in gpus
        ],
    )
    if result["gpus_left_out"]:
        click.echo(f"and {result['gpus_left_out']:,} more")
    for gpu in gpus if len(gpus) <= CHARTS else ():
        if _known(gpu["power_w"][0]) is not None:
            past = gpu["past_power_w"][-len(gpu["power_w"]) :]
            click.echo(f"\n{_name(gpu)}, the last {result['step_s'] * len(past):.0f} s and then the forecast:")
            click.echo("\n".join(chart([*past, *gpu["power_w"]])))


def _name(gpu: Mapping[str, Any]) -> str:
    return f"{gpu['node']} {gpu['gpu']}".strip()


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _percent(values: Sequence[float]) -> str | None:
    return None if math.isnan(values[0]) else f"{fmean(values):.0f}%"
