"""Replays jobs and their curves through the engine and its forecasts."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Job, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine
from hpcpower.engine.forecasts import Forecasts
from hpcpower.engine.learner import Learner
from hpcpower.forecast.running.forecaster import RunningForecaster
from hpcpower.forecast.running.tracks import Track
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.learning.forest import Array
from hpcpower.predict.settings import ModelSettings
from hpcpower.replay.history import Event, Step, events

Curves = Mapping[RunKey, tuple[Array, Array]]  # times, and watts per node
TRAINED_STEPS = 200_000


class Samples(NamedTuple):
    """Every sample of every curve, in time order."""

    run: Array  # its place among `keys`
    time_s: Array
    node_w: Array
    keys: list[RunKey]

    @classmethod
    def of(cls, curves: Curves) -> "Samples":
        run = np.repeat(np.arange(len(curves)), [len(times_s) for times_s, _ in curves.values()])
        time_s, node_w = (np.concatenate([np.zeros(0), *(each[side] for each in curves.values())]) for side in (0, 1))
        order = np.argsort(time_s, kind="stable")
        return cls(run[order], time_s[order].astype(np.int64), node_w[order], list(curves))


class Round(NamedTuple):
    """The samples of one second. They are heard after its starts and before its ends."""

    time_s: int
    step: float
    rows: slice
    readings: dict[RunKey, Reading]


def rounds(samples: Samples) -> Iterator[Round]:
    edges = [*np.flatnonzero(np.diff(samples.time_s, prepend=-(2**62))).tolist(), len(samples.time_s)]
    for rows in itertools.starmap(slice, itertools.pairwise(edges)):
        time_s = int(samples.time_s[rows.start])
        pairs = zip(samples.run[rows].tolist(), samples.node_w[rows].tolist(), strict=True)
        yield Round(time_s, Step.END - 0.5, rows, {samples.keys[run]: Reading(time_s, node_w) for run, node_w in pairs})


def refit_if_due(forecaster: RunningForecaster, now_s: float) -> None:
    """Stands in for the trainer's process."""
    if forecaster.refit_due(now_s):
        forecaster.refit_started(now_s)
        if model := forecaster.fit(now_s):
            forecaster.install(model)


class Replayed(NamedTuple):
    band_w: Array  # (samples from the warm-up's end, 3, leads): the forecast, its lower and its upper bound
    members: list[str]


def replay_running(
    jobs: Sequence[Job],
    samples: Samples,
    models: Sequence[ForecastSettings],
    from_s: float,
    progress: Callable[[float], None] = lambda done: None,
) -> list[Replayed]:
    """Each job's span must hold its samples. The first fit is at `from_s`, since nothing before it is scored."""
    engine = Engine(Learner(ModelSettings()), Machine())
    panel = [Forecasts(engine, settings, keep_examples=True) for settings in models]
    engine.forecast = panel[0].level_node_w
    first = int(np.searchsorted(samples.time_s, from_s))
    results = [np.zeros((len(samples.time_s) - first, 3, each.steps), np.float32) for each in models]
    timeline: Iterator[Event | Round] = heapq.merge(events(jobs), rounds(samples), key=lambda each: each[:2])
    for event in timeline:
        if isinstance(event, Event):
            engine.observe(event.job, event.time_s)
            for forecasts in panel if event.step is Step.END else ():
                forecasts.finished(event.job, forecasts.left(event.job.key))
            continue
        scored = event.time_s >= from_s
        for forecasts, result in zip(panel, results, strict=True):
            if scored:
                refit_if_due(forecasts.jobs, event.time_s)
            forecasts.hear(event.readings, event.time_s)
            if scored:
                latest = forecasts.jobs.latest([forecasts.jobs.tracks[key] for key in event.readings])
                result[event.rows.start - first : event.rows.stop - first] = np.stack(latest[2:], axis=1)
        for key, reading in event.readings.items():
            engine.measure(key, reading)
        progress(event.rows.stop / len(samples.time_s))
    return [Replayed(result, each.jobs.method.members()) for each, result in zip(panel, results, strict=True)]


def train(tracks: Sequence[Track], settings: ForecastSettings, now_s: float) -> bytes | None:
    """From stored curves, oldest first. They are played again, so that each example holds only what was known then."""
    totals = np.cumsum([len(track.values) for track in reversed(tracks)])
    tracks = tracks[max(len(tracks) - 1 - int(np.searchsorted(totals, TRAINED_STEPS)), 0) :]
    forecaster, step_s = RunningForecaster(settings, keep_examples=True), settings.step_s
    # On one grid for all jobs, which makes the batches few and large.
    curves, jobs = {}, {track.job.key: track.job for track in tracks}
    for track in tracks:
        if len(heard := np.flatnonzero(~np.isnan(values := np.array(track.values)))):
            first_s = int(track.anchor_s // step_s) * step_s
            curves[track.job.key] = first_s + heard * step_s, values[heard]
            jobs[track.job.key] = track.job._replace(start_s=first_s)
    for time_s, _, _, readings in rounds(Samples.of(curves)):
        forecaster.hear([(jobs[key], reading) for key, reading in readings.items()], time_s)
        for key in readings:
            if time_s == curves[key][0][-1] and (finished := forecaster.leave(key)):
                forecaster.remember(finished)
    return forecaster.fit(now_s)
