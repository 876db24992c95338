"""Replays a job history through the engine, keeping each job's prediction at submission and at its start."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Job, RunKey
from hpcpower.domain.prediction import Prediction
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine
from hpcpower.engine.learner import Learner
from hpcpower.learning.forest import Array
from hpcpower.predict.published import Embedder
from hpcpower.predict.settings import ModelSettings
from hpcpower.replay.history import Event, Refitter, Step, events

FIGURES = Prediction._fields[:6]
Curves = Mapping[str, tuple[Array, Array]]  # by job id: times, and watts per node


class Replayed(NamedTuple):
    """A row of FIGURES for each job."""

    at_submit: Array
    at_start: Array
    refits: int


class _Sample(NamedTuple):
    time_s: int
    step: float
    key: RunKey
    node_w: float


def replay_jobs(
    jobs: Sequence[Job],
    settings: ModelSettings,
    *,
    embedder: Embedder | None = None,
    curves: Curves | None = None,
    fit_once_s: float | None = None,
    progress: Callable[[float], None] = lambda done: None,
) -> Replayed:
    """With `fit_once_s` the model is fitted at that time and never again."""
    engine = Engine(Learner(settings, embedder=embedder), Machine())
    refitter = Refitter(engine.learner)
    places = {job.key: place for place, job in enumerate(jobs)}
    figures = np.full((2, len(jobs), len(FIGURES)), np.nan)
    online = fit_once_s is None
    timeline: Iterator[Event | _Sample] = events(jobs)
    if curves:
        timeline = heapq.merge(timeline, _samples(jobs, curves), key=lambda each: each[:2])
    ended = 0
    for event in timeline:
        if isinstance(event, _Sample):
            engine.measure(event.key, Reading(event.time_s, event.node_w))
            continue
        time_s, step, job = event
        if step is Step.END:
            ended += 1
            if ended % 256 == 0:
                progress(ended / len(jobs))
        elif online:
            refitter.poll(time_s)
        elif fit_once_s is not None and time_s >= fit_once_s:
            refitter.refit(time_s)
            fit_once_s = None
        if tracked := engine.observe(job, time_s):
            figures[int(step), places[job.key]] = tracked.prediction[: len(FIGURES)]
    return Replayed(figures[Step.SUBMIT], figures[Step.START], refitter.refits)


def _samples(jobs: Sequence[Job], curves: Curves) -> Iterator[_Sample]:
    """Each is heard after that second's predictions, and before its job's end."""

    def own(job: Job) -> Iterator[_Sample]:
        times_s, node_w = curves[job.key.job_id]
        for index in np.flatnonzero((times_s >= (job.start_s or 0)) & (times_s <= (job.end_s or 0))):
            yield _Sample(int(times_s[index]), Step.END - 0.5, job.key, float(node_w[index]))

    return heapq.merge(*(own(job) for job in jobs if job.key.job_id in curves))
