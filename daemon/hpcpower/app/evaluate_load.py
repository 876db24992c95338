"""Evaluates the load forecast on a file of node series."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hpcpower.app.evaluate_jobs import check_outputs
from hpcpower.domain.errors import InputError
from hpcpower.forecast.load.cluster import Cluster, with_jobs
from hpcpower.forecast.load.graph import Stint, in_rack_order
from hpcpower.forecast.load.settings import METRICS
from hpcpower.formats.jobs import read_jobs
from hpcpower.formats.node_series import NodeSeries, read_dependencies, read_node_series, read_placement
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.slurm_fields import expand_nodes
from hpcpower.learning.forest import Array
from hpcpower.replay.load import Evaluation, Plan, evaluate, origin_times
from hpcpower.reports.load import html


class Files(NamedTuple):
    nodes: Path
    jobs: Path | None = None
    placement: Path | None = None
    dependencies: Path | None = None


def evaluate_files(
    files: Files,
    reading: Mapping[str, Any],
    plan: Plan,
    *,
    output: Path | None = None,
    page: Path | None = None,
    progress: Callable[[float], None] = lambda done: None,
) -> dict[str, Any]:
    check_outputs([path for path in (output, page) if path], [path for path in files if path])
    options = ReadOptions(**reading)
    record = read_node_series(files.nodes, options)
    stints = _stints(files, ReadOptions(timezone=options.timezone, day_first=options.day_first), set(record.names))
    cluster, cells = _on_one_clock(record, stints)
    rows = np.flatnonzero(np.isin(record.times_s, origin_times(record.times_s, plan.settings.horizon)))
    evaluation = evaluate(cluster, cells[rows], plan, progress)
    try:
        if output is not None:
            _rows(record, rows, evaluation).to_parquet(output, index=False)
        if page is not None:
            page.write_text(html(evaluation, files.nodes.name), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the result: {error}") from error
    return evaluation.summary | {"jobs": len(stints)}


def _stints(files: Files, options: ReadOptions, known: set[str]) -> list[Stint]:
    if files.jobs is None:
        return []
    placement = read_placement(files.placement, options) if files.placement else {}
    after = read_dependencies(files.dependencies, options) if files.dependencies else {}
    stints = []
    for job in read_jobs(files.jobs, options):
        job_id = job.key.job_id
        try:
            nodes = known.intersection(placement.get(job_id) or expand_nodes(job.node_list))
        except ValueError as error:
            raise InputError(f"{files.jobs}, job {job_id}: {error}") from error
        if nodes and job.start_s is not None:
            end_s = math.inf if job.end_s is None else job.end_s
            stints.append(Stint(job_id, tuple(sorted(nodes)), job.start_s, end_s, tuple(after.get(job_id, ()))))
    if not stints:
        raise InputError(
            f"No job of {files.jobs} is known to have run on a node of {files.nodes}. Give --placement, a table of "
            "job_id and node, in which both are spelt as in those files."
        )
    return stints


def _on_one_clock(record: NodeSeries, stints: list[Stint]) -> tuple[Cluster, Array]:
    """The cluster, and each row's origin in it. Where two rows fall on one step, the earlier counts."""
    names = in_rack_order(record.names)
    place = {name: n for n, name in enumerate(names)}
    start_s = int(record.times_s.min())
    steps = np.rint((record.times_s - start_s) / record.step_s).astype(np.intp)
    count = int(steps.max()) + 1
    cells = np.array([place[name] for name in record.names])[record.nodes] * count + steps
    values = np.full((len(names) * count, record.values.shape[1]), np.nan, np.float32)
    taken, first = np.unique(cells, return_index=True)
    values[taken] = record.values[first]
    cluster = Cluster(names, start_s, record.step_s, values.reshape(len(names), count, -1), record.switches, stints)
    return with_jobs(cluster), cells


def _rows(record: NodeSeries, rows: Array, evaluation: Evaluation) -> pd.DataFrame:
    leads = evaluation.forecast.shape[1]
    origins_s = record.times_s[rows]
    times_s = origins_s[:, None] + record.step_s * np.arange(1, leads + 1)
    columns = {
        "node": np.array(record.names)[record.nodes[rows]].repeat(leads),
        "origin": pd.to_datetime(origins_s.repeat(leads), unit="s", utc=True),
        "time": pd.to_datetime(times_s.ravel(), unit="s", utc=True),
    }
    scored = evaluation.summary["scores"]
    return pd.DataFrame(
        columns | {m: evaluation.forecast[..., n].ravel() for n, m in enumerate(METRICS) if m in scored}
    )
