"""Runs job logs under budgets and policies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpcpower.app.evaluate_jobs import check_outputs, read_finished
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job, RunKey
from hpcpower.formats.curves import read_curves
from hpcpower.formats.options import ReadOptions
from hpcpower.replay.simulate import DEFAULT_SETUP, Outcome, Setup, simulate
from hpcpower.replay.simulate_site import POLICIES, Site
from hpcpower.replay.simulate_workload import Run, build_workload
from hpcpower.reports.simulate import html, rows

__all__ = ["Setup", "Site", "compare_policies", "simulate_files", "start_times"]

NAMED_JOBS = 20


def _outcomes(
    runs: Sequence[Run], sites: Sequence[Site], policies: Sequence[str], setup: Setup, progress: Callable[[float], None]
) -> list[Outcome]:
    cases = [(site, policy) for site in sites for policy in policies]
    outcomes: list[Outcome] = []
    for site, policy in cases:
        outcomes.append(simulate(runs, site, policy, setup, lambda done: progress((len(outcomes) + done) / len(cases))))
    return outcomes


def _short_of_power(runs: Sequence[Run]) -> Site:
    """A machine that the jobs would fill for two days, with power for three quarters of it."""
    node_s = [run.job.request.nodes * run.runtime_s for run in runs]
    nodes = max(round(sum(node_s) / (2 * 86400)), 8 * max(run.job.request.nodes for run in runs))
    mean_node_w = np.average([run.avg_node_w for run in runs], weights=node_s)
    return Site(nodes, float(f"{0.75 * nodes * mean_node_w:.2g}"))


def compare_policies(
    jobs: Iterable[Job],
    site: Site | None = None,
    *,
    saturate: bool = True,
    setup: Setup = DEFAULT_SETUP,
    progress: Callable[[float], None] = lambda done: None,
) -> list[dict[str, Any]]:
    """A row for each policy."""
    runs = build_workload(jobs, saturate=saturate)
    return rows(_outcomes(runs, [site or _short_of_power(runs)], POLICIES, setup, progress))


def start_times(
    jobs: Iterable[Job], site: Site, policy: str = "hpcpower", setup: Setup = DEFAULT_SETUP
) -> dict[RunKey, int]:
    """The jobs that start, in the order in which they do. Priority is by submit time, then by place in `jobs`."""
    runs = build_workload(jobs)
    starts_s = simulate(runs, site, policy, setup).starts_s
    order = np.argsort(starts_s, kind="stable")
    return {runs[index].job.key: int(starts_s[index]) for index in order if not np.isnan(starts_s[index])}


def simulate_files(
    paths: Sequence[Path],
    reading: Mapping[str, Any],
    sites: Sequence[Site],
    policies: Sequence[str],
    setup: Setup,
    *,
    saturate: bool = False,
    repeat: int = 1,
    curves: Path | None = None,
    output: Path | None = None,
    page: Path | None = None,
    progress: Callable[[float], None] = lambda done: None,
) -> dict[str, Any]:
    """The top-level figures and `output` are those of the first budget, under hpcpower if it ran."""
    check_outputs([path for path in (output, page) if path], [*paths, *([curves] if curves else [])])
    options = ReadOptions(**reading)
    jobs, left_out = read_finished(paths, options)
    samples = read_curves(curves, ReadOptions(timezone=options.timezone, day_first=options.day_first)) if curves else {}
    runs = build_workload(jobs, samples, saturate=saturate, repeat=repeat)
    with_curves = sum(run.curve is not None for run in runs)
    if curves and not with_curves:
        raise InputError(f"No sample of {curves} falls in the run of a job with its id. Check ids and time zones.")
    outcomes = _outcomes(runs, sites, policies, setup, progress)
    main = policies.index("hpcpower") if "hpcpower" in policies else 0
    starts_s = outcomes[main].starts_s
    ids = [run.job.key.job_id for run in runs]
    try:
        if output is not None:
            starts = pd.DataFrame({"job_id": ids, "start_time": pd.to_datetime(starts_s, unit="s", utc=True)})
            starts["submit_time"] = pd.to_datetime([run.job.key.submit_s for run in runs], unit="s", utc=True)
            starts.to_parquet(output, index=False)
        if page is not None:
            page.write_text(html(outcomes, ", ".join(path.name for path in paths)), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the result: {error}") from error
    results = rows(outcomes)
    return {
        **results[main],
        "never_started_ids": [ids[index] for index in np.flatnonzero(np.isnan(starts_s))[:NAMED_JOBS]],
        "jobs_with_curves": with_curves,
        "jobs_without_time_limit": sum(run.job.request.time_limit_s is None for run in runs),
        "results": results,
        **left_out,
    }
