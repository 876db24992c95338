"""A log as a workload: what each job asks for, and the truth about it that no scheduler may see."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job, JobState, Label

Floats = NDArray[np.float64]
Samples = tuple[NDArray[np.int64], Floats]  # times since the epoch, and watts per node
MAX_JOBS = 5_000_000


class Curve(NamedTuple):
    """`node_w[i]` is the mean up to `ends_s[i]`, counted from the job's start; the last one lasts to the job's end."""

    ends_s: Floats
    node_w: Floats


class Run(NamedTuple):
    job: Job  # as it was submitted: no start, end or label
    queued_s: int
    runtime_s: int
    avg_node_w: float
    curve: Curve | None
    label: Label | None

    def steps(self) -> Curve:
        """The draw from start to end."""
        if self.curve is None:
            return Curve(np.array([float(self.runtime_s)]), np.array([self.avg_node_w]))
        return Curve(np.append(self.curve.ends_s[:-1], self.runtime_s), self.curve.node_w)


def highest_between(ends_s: Floats, values: Floats, edges_s: Floats) -> Floats:
    """The maximum between each edge and the next, of steps that last until `ends_s`; the final step goes on."""
    first = np.minimum(np.searchsorted(ends_s, edges_s[:-1], side="right"), len(values) - 1)
    last = np.minimum(np.searchsorted(ends_s, edges_s[1:]), len(values) - 1)
    return np.maximum(np.maximum.reduceat(values[: last[-1] + 1], first), values[last])


def _curve(job: Job, samples: Samples | None) -> Curve | None:
    if samples is None or job.start_s is None or not job.runtime_s:
        return None
    ends_s, node_w = (samples[0] - job.start_s).astype(float), samples[1]
    inside = (ends_s >= 0) & (ends_s <= job.runtime_s) & np.isfinite(node_w)
    return Curve(ends_s[inside], node_w[inside]) if inside.any() else None


def _average_node_w(job: Job, curve: Curve | None) -> float | None:
    if curve is not None and job.runtime_s:
        return float(np.diff(curve.ends_s[:-1], prepend=0, append=job.runtime_s) @ curve.node_w) / job.runtime_s
    return job.label.avg_node_w if job.label else None


def build_workload(
    jobs: Iterable[Job],
    curves: Mapping[str, Samples] | None = None,
    *,
    saturate: bool = False,
    repeat: int = 1,
) -> list[Run]:
    """The jobs that ran to an end, in priority order. `curves` are by job id."""
    ended = [job for job in jobs if job.runtime_s is not None and job.runtime_s >= 0]
    if not ended:
        raise InputError("no job has both a start and an end time; a simulation needs finished jobs")
    if len(ended) * repeat > MAX_JOBS:
        raise InputError(f"{len(ended) * repeat:,} jobs are more than the {MAX_JOBS:,} that one simulation takes")
    ended = list({job.key: job for job in ended}.values())
    ended.sort(key=lambda job: (job.start_s or 0) if saturate else job.key.submit_s)
    shapes = [_curve(job, curves.get(job.key.job_id)) if curves else None for job in ended]
    averages = [_average_node_w(job, curve) for job, curve in zip(ended, shapes, strict=True)]
    known = [
        (node_w, job.request.nodes * (job.runtime_s or 0))
        for job, node_w in zip(ended, averages, strict=True)
        if node_w is not None
    ]
    if not any(node_s for _, node_s in known):
        raise InputError("no job has plausible watts per node; give a log with avg_node_w, or curves")
    mean_w = sum(node_w * node_s for node_w, node_s in known) / sum(node_s for _, node_s in known)

    outset_s = ended[0].start_s or 0
    period_s = max(job.end_s or 0 for job in ended) - min(job.key.submit_s for job in ended)
    runs = []
    for copy in range(repeat):
        for job, curve, node_w in zip(ended, shapes, averages, strict=True):
            key = job.key
            if copy:
                key = key._replace(job_id=f"{key.job_id}#{copy + 1}", submit_s=key.submit_s + copy * period_s)
            label = job.label
            if label is None and curve is not None and node_w is not None:
                label = Label(node_w, float(curve.node_w.min()), float(curve.node_w.max()))
            waiting = Job(key, job.request, JobState.PENDING)
            queued_s = outset_s if saturate else key.submit_s
            runs.append(Run(waiting, queued_s, job.runtime_s or 0, mean_w if node_w is None else node_w, curve, label))
    return runs
