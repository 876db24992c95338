"""Evaluates submit-time prediction on job files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from hpcpower.app.embedding import MAX_CACHED_TEXTS, embedder_for
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job, RunKey
from hpcpower.formats.curves import read_curves
from hpcpower.formats.jobs import read_jobs
from hpcpower.formats.options import ReadOptions
from hpcpower.predict.published import sentence
from hpcpower.replay.jobs_evaluation import Evaluation, Plan, evaluate_jobs
from hpcpower.replay.jobs_scores import TARGETS
from hpcpower.reports.jobs import html


def evaluate_files(
    paths: Sequence[Path],
    reading: Mapping[str, Any],
    plan: Plan,
    *,
    curves: Path | None = None,
    output: Path | None = None,
    page: Path | None = None,
    progress: Callable[[float], None] = lambda done: None,
) -> dict[str, Any]:
    check_outputs([path for path in (output, page) if path], [*paths, *([curves] if curves else [])])
    options = ReadOptions(**reading)
    jobs, left_out = read_finished(paths, options)
    dates = ReadOptions(timezone=options.timezone, day_first=options.day_first)
    samples = read_curves(curves, dates) if curves else None
    if samples is not None and not any(job.key.job_id in samples for job in jobs):
        raise InputError(f"No curve in {curves} belongs to a job, whose ids are such as {jobs[0].key.job_id!r}.")
    name = next((name for name in plan.baselines if name.startswith("sb+")), plan.settings.name)
    embedder = embedder_for(replace(plan.settings, name=name))
    if embedder is not None:
        embedder([sentence(job.request) for job in jobs[:MAX_CACHED_TEXTS]])  # many times quicker than one by one
    evaluation = evaluate_jobs(jobs, plan, embedder, samples, progress)
    try:
        if output is not None:
            _predictions(evaluation).to_parquet(output, index=False)
        if page is not None:
            page.write_text(html(evaluation, ", ".join(path.name for path in paths)), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the result: {error}") from error
    return evaluation.summary | left_out


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Before the replay, which may take minutes."""
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
        if path.resolve() in taken:
            raise InputError(f"{path} is already an input or an output. Choose another name.")
        taken.add(path.resolve())


def read_finished(paths: Sequence[Path], options: ReadOptions) -> tuple[list[Job], dict[str, Any]]:
    jobs: dict[RunKey, Job] = {}
    left_out: dict[str, Any] = {"skipped_rows": {}, "without_power": {}, "notes": []}
    for path in paths:
        source = read_jobs(path, options)
        jobs.update((job.key, job) for job in source if job.runtime_s is not None)
        left_out["notes"] += source.notes
        for key, counts in (("skipped_rows", source.reasons), ("without_power", source.unlabelled)):
            totals = left_out[key]
            totals.update({reason: totals.get(reason, 0) + count for reason, count in counts.items()})
    if not jobs:
        reasons = "".join(f"; {count} skipped: {reason}" for reason, count in left_out["skipped_rows"].items())
        raise InputError(f"There is no finished job in {', '.join(map(str, paths))}{reasons}.")
    return list(jobs.values()), left_out


def _predictions(evaluation: Evaluation) -> pd.DataFrame:
    truth, predicted, _ = evaluation
    table = predicted.drop(columns=[target for target in TARGETS if truth[target].isna().all()])
    table.insert(0, "job_id", truth.job_id)
    table.insert(1, "submit_time", pd.to_datetime(truth.submit_s, unit="s", utc=True))
    return table.assign(energy_j=predicted.avg_node_w * predicted.runtime_s * truth.nodes)
