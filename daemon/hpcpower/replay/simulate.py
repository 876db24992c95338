"""A recorded log under a budget and a policy."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.errors import InputError
from hpcpower.domain.hardware import Hardware, Machine
from hpcpower.engine.engine import Engine
from hpcpower.engine.learner import Learner
from hpcpower.predict.published import Embedder
from hpcpower.predict.settings import ModelSettings
from hpcpower.replay.history import Refitter
from hpcpower.replay.simulate_backfill import UNLIMITED_S
from hpcpower.replay.simulate_policies import Closed, Fixed, Perfect, PredictedPeak
from hpcpower.replay.simulate_scheduler import Scheduler
from hpcpower.replay.simulate_score import Score, Trace, power_trace, score
from hpcpower.replay.simulate_site import POLICIES, Site
from hpcpower.replay.simulate_workload import Floats, Run

PERCENTILE = 95
FIRST_REFIT_JOBS, REFIT_GROWTH = 1000, 4


class Setup(NamedTuple):
    """The daemon's settings, for the policies that run its engine."""

    control: ControlSettings = ControlSettings()
    model: ModelSettings = ModelSettings()
    embedder: Embedder | None = None
    all_refits: bool = False


DEFAULT_SETUP = Setup()


class Outcome(NamedTuple):
    policy: str
    site: Site
    starts_s: Floats  # by place in the workload; NaN for a job that can never run
    power: Trace
    score: Score


class _RareRefits:
    """Fits would take most of a simulation's time, so the model is fitted only as the finished jobs multiply."""

    def __init__(self, learner: Learner) -> None:
        self._refitter = Refitter(learner)
        self._ended, self._next = 0, FIRST_REFIT_JOBS

    def job_ended(self, now_s: float) -> None:
        self._ended += 1
        if self._ended == self._next:
            self._next *= REFIT_GROWTH
            self._refitter.refit(now_s)


def _highest_node_w(run: Run) -> float:
    if run.curve is not None:
        return float(run.curve.node_w.max())
    return run.avg_node_w


def _fixed_node_w(name: str, runs: Sequence[Run], site: Site) -> float:
    if name == "percentile":
        return float(np.percentile([run.avg_node_w for run in runs], PERCENTILE))
    if name == "nameplate":
        return site.rated_node_w or max(map(_highest_node_w, runs))
    return 0.0


def _policy(name: str, runs: Sequence[Run], site: Site, setup: Setup) -> Fixed:
    if name not in POLICIES:
        raise InputError(f"unknown policy {name!r}; give one of {', '.join(POLICIES)}")
    if name == "perfect":
        return Perfect(runs, site)
    if name in ("peak", "hpcpower"):
        learner = Learner(setup.model, embedder=setup.embedder)
        machine = Machine(other=Hardware(idle_node_w=site.idle_node_w, rated_node_w=site.rated_node_w))
        # No simulated collector fails, so a gap in a curve is not silence.
        engine = Engine(learner, machine, dataclasses.replace(setup.control, stale_s=UNLIMITED_S))
        refit = Refitter(learner).poll if setup.all_refits else _RareRefits(learner).job_ended
        return (Closed if name == "hpcpower" else PredictedPeak)(runs, site, engine, refit)
    node_w = _fixed_node_w(name, runs, site)
    return Fixed(np.array([site.above_idle_w(run.job.request, node_w) for run in runs]), site.jobs_budget_w)


def simulate(
    runs: Sequence[Run],
    site: Site,
    policy: str = "hpcpower",
    setup: Setup = DEFAULT_SETUP,
    progress: Callable[[float], None] = lambda done: None,
) -> Outcome:
    starts_s = Scheduler(runs, site, _policy(policy, runs, site, setup)).run(progress)
    power = power_trace(runs, starts_s, site)
    return Outcome(policy, site, starts_s, power, score(runs, starts_s, site, power))
