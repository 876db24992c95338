"""Replays a log through the engine, and forecasts the whole machine as the daemon would."""

import heapq
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.domain.budget import WHOLE_MACHINE
from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Job, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine, Tracked
from hpcpower.engine.forecasts import Area, Forecasts
from hpcpower.engine.learner import SETTLED_S, Learner
from hpcpower.forecast.running.tracks import Track
from hpcpower.forecast.settings import PAPER_MODELS, ForecastSettings
from hpcpower.forecast.system.forecaster import SystemForecast
from hpcpower.learning.forest import Array
from hpcpower.predict.settings import ModelSettings
from hpcpower.replay.history import Event, Refitter, Step, events
from hpcpower.replay.running import Curves, Round, Samples, refit_if_due, rounds

TICK_S = 60
QUEUE_HEAD = 500
_AREAS = {WHOLE_MACHINE: Area(0.0)}


class Replayed(NamedTuple):
    forecasts: list[list[SystemForecast]]  # for each model, at each origin
    endings: Array  # for each job that ran at an origin: the chance given that it ends in time, and whether it did


class _Tick(NamedTuple):
    time_s: int
    step: float = Step.END + 0.5


class _Replay:
    def __init__(
        self, jobs: Sequence[Job], steady_w: dict[RunKey, float], models: Sequence[ForecastSettings], logged: bool
    ):
        self.engine = Engine(Learner(ModelSettings()), Machine())
        self.refitter = Refitter(self.engine.learner)
        self.spans_s = {job.key: (job.start_s or 0, job.end_s or 0) for job in jobs}
        self.logged, self.steady_w = logged, steady_w
        schedule = self.spans_s if logged else None
        self.panel = [Forecasts(self.engine, each, keep_examples=True, schedule=schedule) for each in models]
        self.by_start = sorted(jobs, key=lambda job: job.start_s or 0)
        self.starts_s = np.array([job.start_s for job in self.by_start])
        self.running: dict[RunKey, Tracked] = {}
        self.waiting: dict[RunKey, Tracked] = {}

    def play(self, event: Event) -> None:
        time_s, step, job = event
        if step is not Step.END:
            self.refitter.poll(time_s)
        self.waiting.pop(job.key, None)
        if tracked := self.engine.observe(job, time_s):
            (self.running if step is Step.START else self.waiting)[job.key] = tracked
            return
        del self.running[job.key]
        for forecasts in self.panel:
            track = forecasts.left(job.key)
            if job.key in self.steady_w and forecasts.settings.model in PAPER_MODELS:
                track = Track(job, job.start_s or 0, forecasts.settings.step_s)
                track.values = array("f", [self.steady_w[job.key]]) * ((job.runtime_s or 0) // track.step_s + 1)
            forecasts.finished(job, track)

    def hear(self, event: Round) -> None:
        steady = {key: reading for key, reading in event.readings.items() if key in self.steady_w}
        curved = {key: reading for key, reading in event.readings.items() if key not in steady}
        for forecasts in self.panel:
            forecasts.hear(steady, event.time_s, steady=True)
            forecasts.hear(curved, event.time_s)
        for key, reading in event.readings.items():
            self.engine.measure(key, reading)

    def forecast(self, forecasts: Forecasts, now_s: int) -> tuple[SystemForecast, Array]:
        if forecasts.settings.model in PAPER_MODELS:
            # These models compare readings with past curves, so they are shown the steady jobs' too.
            seen = (k for k in self.running if k in self.steady_w and self.spans_s[k][0] + SETTLED_S <= now_s)
            forecasts.hear({key: Reading(now_s, self.steady_w[key]) for key in seen}, now_s)
        running = list(self.running.values())
        of_jobs = forecasts.of_jobs(running, now_s)
        waiting = list(itertools.islice(self.waiting.values(), QUEUE_HEAD))
        if self.logged:
            first, last = np.searchsorted(self.starts_s, [now_s + 1, now_s + forecasts.settings.horizon_s])
            waiting = [self.waiting.get(job.key) or self._unsubmitted(job, now_s) for job in self.by_start[first:last]]
        return forecasts.of_system(running, of_jobs, waiting, _AREAS, now_s)[WHOLE_MACHINE], of_jobs.ends[:, -1]

    def _unsubmitted(self, job: Job, now_s: int) -> Tracked:
        hardware = self.engine.machine.hardware(job.request.partition)
        return Tracked(Job(job.key, job.request), self.engine.learner.predict(job.request, now_s, hardware), hardware)


def replay_system(
    jobs: Sequence[Job],
    curves: Curves,
    steady_w: dict[RunKey, float],
    models: Sequence[ForecastSettings],
    origins_s: range,
    *,
    logged: bool,
    progress: Callable[[float], None] = lambda done: None,
) -> Replayed:
    """`steady_w` is the draw of each job without a curve, which is seen a minute after its start."""
    replay = _Replay(jobs, steady_w, models, logged)
    first_readings = {
        key: (np.array([start_s + SETTLED_S]), np.array([steady_w[key]]))
        for key, (start_s, end_s) in replay.spans_s.items()
        if key in steady_w and start_s + SETTLED_S <= end_s
    }
    ticks_s = range(origins_s[-1], int(replay.starts_s[0]) - 1, -TICK_S)[::-1]
    timeline: Iterator[Event | Round | _Tick] = heapq.merge(
        events(jobs), rounds(Samples.of({**curves, **first_readings})), map(_Tick, ticks_s), key=lambda each: each[:2]
    )
    result: list[list[SystemForecast]] = [[] for _ in models]
    endings = []
    for event in itertools.takewhile(lambda each: each.time_s <= origins_s[-1], timeline):
        if isinstance(event, Event):
            replay.play(event)
        elif isinstance(event, Round):
            replay.hear(event)
        else:
            now_s, scored = event.time_s, event.time_s in origins_s
            for forecasts, found in zip(replay.panel, result, strict=True):
                # The first model also forecasts between origins, from which it learns its correction and its band.
                own, settings = forecasts is replay.panel[0], forecasts.settings
                every_s = origins_s.step if settings.model in PAPER_MODELS or logged else settings.step_s
                if now_s >= origins_s.start:
                    refit_if_due(forecasts.jobs, now_s)
                if own or scored:
                    forecasts.observe(list(replay.running.values()), _AREAS, now_s)
                if scored or (own and (now_s - origins_s.start) % every_s == 0):
                    forecast, chances = replay.forecast(forecasts, now_s)
                    found += [forecast] * scored
                    if own and scored:
                        ended = [replay.spans_s[key][1] <= now_s + settings.horizon_s for key in replay.running]
                        endings.append(np.column_stack([chances, ended]))
            progress((now_s - ticks_s.start + 1) / (ticks_s[-1] - ticks_s.start + 1))
    return Replayed(result, np.vstack(endings))
