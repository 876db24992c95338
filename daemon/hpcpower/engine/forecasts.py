"""Forecasts of the engine's jobs, one by one and in sum. The daemon and the replays both go through here."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcpower.domain.curve import Curve
from hpcpower.domain.job import Job, JobState, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine, Tracked
from hpcpower.engine.learner import SETTLED_S
from hpcpower.forecast.running.forecaster import RunningForecaster
from hpcpower.forecast.running.paper import PaperModel, continued
from hpcpower.forecast.running.tracks import Track
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.forecast.system.draws import Draws
from hpcpower.forecast.system.endings import Endings, groups_of
from hpcpower.forecast.system.forecaster import Parts, SystemForecast, SystemForecaster
from hpcpower.learning.forest import Array

Schedule = Mapping[RunKey, tuple[int, int]]  # starts and ends, for a replay that follows the paper's protocol


class Area(NamedTuple):
    """A power domain, with the share of each running and each waiting job that is inside it."""

    idle_w: float
    running: Array | float = 1.0
    waiting: Array | float = 1.0  # times the tasks, for an array


class JobForecasts(NamedTuple):
    """A row for each running job: watts per node in each step from now, should it last."""

    node_w: Array
    lower_w: Array
    upper_w: Array
    ends: Array  # the chance that it has ended by the middle of each step, and last by the horizon


@dataclass(slots=True)
class _Running:
    groups: list[int]
    node_w: float  # the newest reading, or until then what is expected
    nodes: float  # in whole nodes
    read: bool = False
    learnt: bool = False


def track_of(job: Job, curve: Curve, step_s: int) -> Track:
    parts = math.ceil(curve.step_s / step_s)
    times_s = curve.start_s + (np.arange(len(curve.node_w) * parts) + 0.5) * curve.step_s / parts
    times_s = np.maximum(times_s, job.start_s or 0)
    return Track.of(job, times_s.tolist(), np.maximum(np.repeat(curve.node_w, parts), 1).tolist(), step_s)


class Forecasts:
    def __init__(
        self,
        engine: Engine,
        settings: ForecastSettings,
        *,
        keep_examples: bool = False,
        schedule: Schedule | None = None,
    ) -> None:
        self.engine, self.settings, self._schedule = engine, settings, schedule
        self.jobs = RunningForecaster(settings, keep_examples=keep_examples)
        self.systems: defaultdict[str, SystemForecaster] = defaultdict(
            lambda: SystemForecaster(settings.step_s, settings.steps)
        )
        self._paper = self.jobs.method if isinstance(self.jobs.method, PaperModel) else None
        self._draws, self._endings = Draws(), Endings()
        self._running: dict[RunKey, _Running] = {}
        self._edges_s = np.arange(settings.steps + 1) * settings.step_s
        self._middles_s = self._edges_s[1:] - settings.step_s / 2

    def level_node_w(self, tracked: Tracked, reading: Reading) -> float:
        """For `Engine.forecast`."""
        return min(self.jobs.rise_node_w(tracked.job.key), tracked.hardware.peak_node_w(tracked.job.request))

    def hear(self, readings: Mapping[RunKey, Reading], now_s: float, *, steady: bool = False) -> None:
        """`steady` jobs are those of a log without curves: there is nothing to forecast but their one reading."""
        heard = []
        for key, reading in readings.items():
            tracked = self.engine.active.get(key)
            if tracked and tracked.job.state is JobState.RUNNING and 0 <= reading.node_w < math.inf:
                job, known = tracked.job, self._known(tracked, now_s)
                known.node_w, known.read = reading.node_w, True
                if not (known.learnt or reading.lower_bound) and reading.time_s - (job.start_s or 0) >= SETTLED_S:
                    self._draws.measured(
                        job, tracked.prediction.avg_node_w, self._runtime_s(key), reading.node_w, now_s
                    )
                    known.learnt = True
                heard.append((job, reading))
        if not steady:
            self.jobs.hear(heard, now_s)

    def left(self, key: RunKey) -> Track | None:
        """The job is off the machine; returns its curve as it was heard."""
        self._running.pop(key, None)
        return self.jobs.leave(key)

    def forget_departed(self) -> None:
        active = self.engine.active
        on_machine = (JobState.RUNNING, JobState.SUSPENDED)
        for key in [key for key in self._running if key not in active or active[key].job.state not in on_machine]:
            self.left(key)

    def finished(self, job: Job, track: Track | None) -> None:
        self._endings.finished(job)
        if track is not None:
            self.jobs.remember(track)

    def _runtime_s(self, key: RunKey) -> int | None:
        return None if self._schedule is None else self._schedule[key][1] - self._schedule[key][0]

    def _expected_node_w(self, tracked: Tracked, now_s: float) -> float:
        job = tracked.job
        return self._draws.node_w(job, tracked.prediction.avg_node_w, self._runtime_s(job.key), now_s)

    def _known(self, tracked: Tracked, now_s: float) -> _Running:
        job = tracked.job
        if (known := self._running.get(job.key)) is None:
            known = _Running(groups_of(job), self._expected_node_w(tracked, now_s), _whole_nodes(tracked))
            self._running[job.key] = known
        return known

    def observe(self, running: Sequence[Tracked], areas: Mapping[str, Area], now_s: float) -> None:
        """Notes what each area's jobs draw. Call a few times in each step, and before `of_system`."""
        known = [self._known(tracked, now_s) for tracked in running]
        nodes = np.array([each.nodes for each in known])
        jobs_w = _above_idle_w(running, nodes, np.array([each.node_w for each in known])[:, None])[:, 0]
        for name, area in areas.items():
            self.systems[name].observe(now_s, float(np.sum(jobs_w * area.running)), float(np.sum(nodes * area.running)))

    def of_jobs(self, running: Sequence[Tracked], now_s: float) -> JobForecasts:
        known = [self._known(tracked, now_s) for tracked in running]
        node_w = np.outer([each.node_w for each in known], np.ones(self.settings.steps))
        # A job without a forecast of its own has the range that was predicted for it.
        ranges_w = np.array([(t.prediction.min_node_w, t.prediction.upper_max_node_w) for t in running]).reshape(-1, 2)
        lower_w, upper_w = np.minimum(node_w, ranges_w[:, :1]), np.maximum(node_w, ranges_w[:, 1:])
        tracks = self.jobs.tracks
        ages_s = np.array([0.0 if t.job.start_s is None else now_s - t.job.start_s for t in running])
        if unread := [row for row, each in enumerate(known) if not each.read]:
            node_w[unread] = self._unread_node_w([running[row] for row in unread], ages_s[unread], now_s)
        if rows := [row for row, tracked in enumerate(running) if tracked.job.key in tracks]:
            latest = self.jobs.latest([tracks[running[row].job.key] for row in rows])
            leads = ((now_s - latest.origin_s)[:, None] + self._middles_s) // self.settings.step_s
            leads = np.clip(leads, 0, self.settings.steps - 1).astype(np.intp)
            band_w = np.array([np.take_along_axis(each, leads, axis=1) for each in latest[2:]])
            if not self._paper:
                # A reading outside all that was foreseen is news that the forecast, made a while ago, lacks.
                now_w = node_w[rows, 0]
                low_w = np.minimum(latest.last_w, latest.lower_w[:, :2].min(axis=1))
                high_w = np.maximum(latest.last_w, latest.upper_w[:, :2].max(axis=1))
                band_w = np.maximum(band_w + (now_w - np.clip(now_w, low_w, high_w))[:, None], 0)
            node_w[rows], lower_w[rows], upper_w[rows] = band_w
        limits_s = np.array([tracked.job.request.time_limit_s or math.inf for tracked in running])
        within_s = np.append(self._middles_s, self.settings.horizon_s)
        ends = self._endings.chances([each.groups for each in known], ages_s, limits_s, within_s)
        return JobForecasts(node_w, np.minimum(lower_w, node_w), np.maximum(upper_w, node_w), ends)

    def _unread_node_w(self, jobs: Sequence[Tracked], ages_s: Array, now_s: float) -> Array:
        """(jobs, steps). The age of a job that has yet to start is negative."""
        node_w = np.outer([self._expected_node_w(tracked, now_s) for tracked in jobs], np.ones(self.settings.steps))
        if self._paper:
            ranked = self.settings.model != "tpc"
            similar = {r: self._paper.topics.similar(r, ranked=ranked) for r in {each.job.request for each in jobs}}
            if jobs and all(similar.values()):
                firsts = (ages_s // self.settings.step_s).astype(int).tolist()
                return continued([similar[each.job.request][0] for each in jobs], firsts, self.settings.steps)
        return node_w

    def of_system(
        self,
        running: Sequence[Tracked],
        forecasts: JobForecasts,
        waiting: Sequence[Tracked],
        areas: Mapping[str, Area],
        now_s: float,
    ) -> dict[str, SystemForecast]:
        """`waiting` is the jobs that may start, the next first."""
        nodes, queue_nodes = (np.array([_whole_nodes(tracked) for tracked in jobs]) for jobs in (running, waiting))
        staying_w = _above_idle_w(running, nodes, forecasts.node_w)
        present, ages_s = 1 - forecasts.ends[:, :-1], np.zeros(len(waiting))
        if self._schedule is not None:
            present, ages_s = self._present(running, now_s), now_s - self._spans_s(waiting)[:, 0]
        queue_w = _above_idle_w(waiting, queue_nodes, self._unread_node_w(waiting, ages_s, now_s))
        scheduled_w = None if self._schedule is None else queue_w * self._present(waiting, now_s)
        found = {}
        for name, area in areas.items():
            inside, queued = area.running * np.ones(len(running)), area.waiting * np.ones(len(waiting))
            parts = Parts(
                inside @ staying_w,
                inside @ (staying_w * present),
                (inside * nodes) @ present,
                np.cumsum([0, *(queued * queue_nodes)]),
                np.cumsum([0, *(queued * queue_w.mean(axis=1))]),
                None if scheduled_w is None else queued @ scheduled_w,
            )
            found[name] = self.systems[name].forecast(area.idle_w, parts)
        return found

    def _spans_s(self, jobs: Sequence[Tracked]) -> Array:
        schedule = self._schedule or {}
        return np.array([schedule[tracked.job.key] for tracked in jobs], float).reshape(-1, 2)

    def _present(self, jobs: Sequence[Tracked], now_s: float) -> Array:
        """The share of each step in which each job runs, by the schedule."""
        spans_s = self._spans_s(jobs)
        return np.asarray(
            np.diff(np.clip(now_s + self._edges_s, spans_s[:, :1], spans_s[:, 1:])) / self.settings.step_s
        )


def _whole_nodes(tracked: Tracked) -> float:
    return tracked.job.request.nodes * tracked.hardware.share(tracked.job.request)


def _above_idle_w(jobs: Sequence[Tracked], whole_nodes: Array, node_w: Array) -> Array:
    """`Hardware.above_idle_w` for many jobs and steps."""
    nodes = np.array([tracked.job.request.nodes for tracked in jobs])
    idle_w = whole_nodes * np.array([tracked.hardware.idle_node_w for tracked in jobs])
    return np.asarray(np.maximum(nodes[:, None] * node_w - idle_w[:, None], 0))
