"""Stored jobs as events in time order: to bring a learner back, to train, and to refit inside a replay."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Job, JobState
from hpcpower.engine.learner import Learner
from hpcpower.predict.examples import Example
from hpcpower.predict.model import Model
from hpcpower.predict.published import Embedder
from hpcpower.predict.settings import DEFAULT_MODEL, ModelSettings
from hpcpower.predict.training import Training, refit

__all__ = ["Event", "Refitter", "Step", "Training", "events", "restore", "train"]

CALIBRATION_JOBS = 2000


class Step(IntEnum):
    """In the order taken within one second, so that no prediction sees a label from the second in which it is made."""

    SUBMIT = 0
    START = 1
    END = 2


class Event(NamedTuple):
    time_s: int
    step: Step
    job: Job  # as it was known then


def events(jobs: Sequence[Job]) -> Iterator[Event]:
    moments = []
    for index, job in enumerate(jobs):
        time_s = min(job.key.submit_s, job.key.submit_s if job.start_s is None else job.start_s)
        for step, recorded_s in zip(Step, (time_s, job.start_s, job.end_s), strict=True):
            if recorded_s is not None:
                time_s = max(time_s, recorded_s)
                moments.append((time_s, step, index))
    moments.sort()
    for time_s, step, index in moments:
        job = jobs[index]
        if step is Step.SUBMIT:
            job = Job(job.key, job.request)
        elif step is Step.START:
            job = Job(job.key, job.request, JobState.RUNNING, job.start_s, node_list=job.node_list)
        elif job.state is not JobState.ENDED:
            job = job._replace(state=JobState.ENDED)
        yield Event(time_s, step, job)


class Refitter:
    """Stands in for the trainer process on a virtual clock: call `poll` before each event."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.refits = 0
        self._examples: deque[Example] = deque(maxlen=learner.settings.max_jobs)
        learner.on_example = self._examples.append

    def poll(self, now_s: float) -> None:
        if self.learner.refit_due(now_s):
            self.refit(now_s)

    def refit(self, now_s: float) -> None:
        learner = self.learner
        learner.refit_started(now_s)
        examples = _usable(self._examples, learner)
        model = refit(examples, learner.settings, learner.predictor.model, learner.embedder, rehearse=False).model
        if model is not None:
            learner.install(model)
            self.refits += 1


def train(
    jobs: Iterable[Job],
    settings: ModelSettings,
    incumbent: Model | None,
    machine: Machine,
    embedder: Embedder | None = None,
) -> Training:
    """Jobs that still wait or run may be among `jobs`: they were part of what was known about the others."""
    learner = Learner(ModelSettings())
    examples: list[Example] = []
    learner.on_example = examples.append
    for event in events(list(jobs)):
        _play(learner, event, machine, predict=settings.name == DEFAULT_MODEL)
    learner.settings = settings
    return refit(_usable(examples, learner), settings, incumbent, embedder)


def restore(
    jobs: Iterable[Job],
    settings: ModelSettings,
    model: Model | None,
    machine: Machine,
    embedder: Embedder | None = None,
) -> Learner:
    """Learns from finished jobs. The newest are predicted again, by a model that has not seen them, to calibrate."""
    finished = sorted((job for job in jobs if job.runtime_s is not None), key=lambda job: job.end_s or 0)
    finished = finished[-settings.max_jobs :]
    learner = Learner(settings, model, embedder)
    model = tried = learner.predictor.model
    scored = [job for job in finished if job.label][-CALIBRATION_JOBS:]
    if model is not None:
        if sum((job.end_s or 0) > model.trained_s for job in scored) < CALIBRATION_JOBS // 2:
            tried = model.rehearsal or model
        scored = [job for job in scored if (job.end_s or 0) > (tried or model).trained_s]
    keys = {job.key for job in scored}
    since_s = min((job.key.submit_s for job in scored), default=float("inf"))
    older = [job for job in finished if (job.end_s or 0) < since_s]
    for job in older:
        learner.ended(job, job.end_s or 0, score_unseen=False)
    learner.install(tried)
    for event in events(finished[len(older) :]):
        _play(learner, event, machine, predict=event.job.key in keys)
    if learner.predictor.model is tried:  # else the labels changed scope
        learner.install(model)
    return learner


def _play(learner: Learner, event: Event, machine: Machine, *, predict: bool) -> None:
    time_s, step, job = event
    if step is Step.END:
        learner.ended(job, time_s)
    elif not predict:
        learner.follow(job, start_s=job.start_s)
    elif step is Step.SUBMIT:
        learner.submitted(job, time_s, machine.hardware(job.request.partition))
    else:
        learner.started(job, time_s, machine.hardware(job.request.partition))


def _usable(examples: Iterable[Example], learner: Learner) -> list[Example]:
    """Without the labels from before a change of scope."""
    return [
        each
        if each.job.label is None or each.job.label.scope is learner.scope
        else Example(each.job._replace(label=None), each.rows)
        for each in examples
        if each.rows or learner.settings.name != DEFAULT_MODEL
    ]
