"""Evaluates running-job forecasts on a job file and its curves."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hpcpower.app.evaluate_jobs import check_outputs, read_finished
from hpcpower.domain.errors import InputError
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.formats.curves import Curve, read_curves
from hpcpower.formats.options import ReadOptions
from hpcpower.replay.running_evaluation import evaluate_running
from hpcpower.reports.running import html


def curves_beside(path: Path, job_options: ReadOptions) -> dict[str, Curve]:
    return read_curves(path, ReadOptions(timezone=job_options.timezone, day_first=job_options.day_first))


def write_results(table: pd.DataFrame, output: Path | None, render: Callable[[], str], page: Path | None) -> None:
    try:
        if output is not None:
            table.to_parquet(output, index=False)
        if page is not None:
            page.write_text(render(), encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write the result: {error}") from error


def evaluate_files(
    jobs: Path,
    curves: Path,
    reading: Mapping[str, Any],
    settings: ForecastSettings,
    baselines: Sequence[str],
    *,
    warmup_days: float,
    output: Path | None,
    page: Path | None,
    progress: Callable[[float], None],
) -> dict[str, Any]:
    check_outputs([path for path in (output, page) if path], [jobs, curves])
    options = ReadOptions(**reading)
    runs, left_out = read_finished([jobs], options)
    evaluation = evaluate_running(runs, curves_beside(curves, options), settings, baselines, warmup_days, progress)
    write_results(evaluation.forecasts, output, lambda: html(evaluation, curves.name), page)
    if unknown := evaluation.summary["curves_without_job"]:
        left_out["notes"].append(f"{unknown:,} curves belong to no finished job, and were forecast without a request.")
    return evaluation.summary | left_out
