"""Evaluates system forecasts on a job file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcpower.app.evaluate_jobs import check_outputs, read_finished
from hpcpower.app.evaluate_running import curves_beside, write_results
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.formats.options import ReadOptions
from hpcpower.replay.system_evaluation import evaluate_system
from hpcpower.reports.system import html


def evaluate_files(
    jobs: Path,
    reading: Mapping[str, Any],
    settings: ForecastSettings,
    baselines: Sequence[str],
    *,
    curves: Path | None,
    warmup_days: float,
    logged: bool,
    output: Path | None,
    page: Path | None,
    progress: Callable[[float], None],
) -> dict[str, Any]:
    check_outputs([path for path in (output, page) if path], [path for path in (jobs, curves) if path])
    options = ReadOptions(**reading)
    runs, left_out = read_finished([jobs], options)
    by_id = curves_beside(curves, options) if curves else None
    evaluation = evaluate_system(runs, by_id, settings, baselines, warmup_days, logged=logged, progress=progress)
    write_results(evaluation.forecasts, output, lambda: html(evaluation, jobs.name), page)
    return evaluation.summary | left_out
