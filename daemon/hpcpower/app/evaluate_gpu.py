"""GPU forecasts from a file: scored on its later part, or carried on from its end."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpcpower.app.evaluate_jobs import check_outputs
from hpcpower.app.gpu_forecasting import gpu_message
from hpcpower.app.messages import as_dict
from hpcpower.domain.errors import InputError
from hpcpower.forecast.gpu.fitting import active_region, fewest_steps, fit, most_readings
from hpcpower.forecast.gpu.forecaster import GpuForecaster
from hpcpower.forecast.gpu.settings import NETWORKS, GpuSettings
from hpcpower.formats.gpu_traces import Trace, read_traces
from hpcpower.formats.options import ReadOptions
from hpcpower.learning.windows import Series
from hpcpower.replay.gpu import Evaluation, Run, evaluate
from hpcpower.reports.gpu import html
from hpcpower_proto.v1 import node_forecast_pb2 as pb


class Source(NamedTuple):
    path: Path
    reading: Mapping[str, Any]  # the fields of a ReadOptions
    gpus: int | None = None
    period_s: float | None = None
    step_s: float | None = None  # average the samples to this step
    active: bool = False


def evaluate_file(
    source: Source,
    settings: GpuSettings,
    *,
    output: Path | None = None,
    page: Path | None = None,
    progress: Callable[[float], None] = lambda done: None,
) -> dict[str, Any]:
    check_outputs([path for path in (output, page) if path], [source.path])
    traces, notes = _read(source, settings)
    evaluation = evaluate([Run(*trace) for trace in traces], settings, progress)
    try:
        if output is not None:
            _rows(evaluation).to_parquet(output, index=False)
        if page is not None:
            page.write_text(html(evaluation, source.path.name), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the result: {error}") from error
    return evaluation.summary | {"notes": notes}


def forecast_file(
    source: Source, settings: GpuSettings, progress: Callable[[float], None] = lambda done: None
) -> dict[str, Any]:
    """Learns from the whole file. Networks take minutes, so they are used only when named."""
    traces, notes = _read(source, settings)
    settings = dataclasses.replace(settings, members=tuple(set(settings.members) - set(NETWORKS)) or settings.members)
    if settings.model == "auto" and most_readings(trace.values for trace in traces) < fewest_steps(settings):
        forecaster = GpuForecaster.untrained(settings)
        notes.append(f"Bounds need a trace of {fewest_steps(settings)} samples, so this forecast has none.")
    else:
        forecaster = fit([trace.values for trace in traces], settings, progress).best
    series = Series([trace.values for trace in traces])
    windows = series.past(series.starts + series.lengths - 1, settings.context)
    forecast = forecaster.forecast(windows)
    reply = pb.GpuForecastReply(step_s=np.median([trace.step_s for trace in traces]), models=forecaster.chosen)
    for row, trace in enumerate(traces):
        past = windows[row, -len(trace.values) :]
        reply.gpus.append(gpu_message("", trace.run, trace.times_us[-1] / 1e6, past, forecast, row))
    return as_dict(reply) | {"notes": notes}


def _read(source: Source, settings: GpuSettings) -> tuple[list[Trace], list[str]]:
    traces, notes = read_traces(source.path, ReadOptions(**source.reading), source.gpus, source.period_s)
    traces = [_averaged(trace, source.step_s) for trace in traces if len(trace.values) > 1]
    if source.active:
        regions = [active_region(trace.values, settings.horizon) for trace in traces]
        traces = [Trace(*t[:2], t.times_us[part], t.values[part]) for t, part in zip(traces, regions, strict=True)]
    if not (traces := [trace for trace in traces if len(trace.values) > 1]):
        raise InputError(f"{source.path} has no GPU with two samples" + (" in use." if source.active else "."))
    steps_s = [trace.step_s for trace in traces]
    if max(steps_s) > 1.5 * min(steps_s):
        notes.append(f"The traces' steps run from {min(steps_s):g} to {max(steps_s):g} s. --step-s makes them alike.")
    return traces, notes


def _averaged(trace: Trace, step_s: float | None) -> Trace:
    if step_s is None:
        return trace
    if step_s < 0.9 * trace.step_s:
        raise InputError(f"--step-s {step_s:g} is finer than the {trace.step_s:.2f} s between the file's samples.")
    count = round(step_s / trace.step_s)
    times_us = trace.times_us[count - 1 :: count]
    means = pd.DataFrame(trace.values).groupby(np.arange(len(trace.values)) // count).mean().to_numpy(np.float32)
    return trace._replace(times_us=times_us, values=means[: len(times_us)])


def _rows(evaluation: Evaluation) -> pd.DataFrame:
    _, runs, times_us, (point, lower, upper, _), _, _ = evaluation
    leads = point.shape[1]
    columns = {
        "run": np.repeat(runs, leads),
        "origin": pd.to_datetime(times_us[:, 0].repeat(leads), unit="us", utc=True),
        "time": pd.to_datetime(times_us[:, 1:].ravel(), unit="us", utc=True),
    }
    for n, target in enumerate(("power_w", "util_pct")):
        columns |= {
            side + target: each[..., n].ravel() for side, each in (("", point), ("lower_", lower), ("upper_", upper))
        }
    return pd.DataFrame(columns)
