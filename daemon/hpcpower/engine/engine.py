"""The jobs that are queued or running, what is expected of each, and what each reserves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hpcpower.budget.controller import Controller, Decision
from hpcpower.budget.outlook import Outlook, look_ahead
from hpcpower.budget.reservation import Tracked
from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Job, JobState, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.engine.learner import Learner

__all__ = ["Decision", "Engine", "Forecast", "Outlook", "Tracked"]

# From a running job and its newest reading, an upper bound on its watts per node over the next minutes.
Forecast = Callable[[Tracked, Reading], float]

DEFAULT_CONTROL = ControlSettings()


class Engine:
    """Every method takes the time from its caller, so a replay and the daemon run the same code."""

    def __init__(self, learner: Learner, machine: Machine, control: ControlSettings = DEFAULT_CONTROL) -> None:
        self.learner = learner
        self.machine = machine
        self.control = control
        self.active: dict[RunKey, Tracked] = {}
        # Where set, reservations follow the forecast whenever it is above the reading.
        self.forecast: Forecast | None = None
        self._controller = Controller(control)

    def observe(self, job: Job, now_s: float) -> Tracked | None:
        """Takes a job's latest state; returns its entry unless it has ended. Report an end only once."""
        tracked = self.active.get(job.key)
        if job.state is JobState.ENDED:
            if tracked:
                self._controller.remove(self.active.pop(job.key))
            self.learner.ended(job, now_s)
            return None
        hardware = self.machine.hardware(job.request.partition)
        if tracked is None:
            waiting = job._replace(state=JobState.PENDING)
            prediction = self.learner.submitted(waiting, now_s, hardware)
            tracked = self.active[job.key] = Tracked(waiting, prediction, hardware)
        elif tracked.job == job and tracked.hardware == hardware:
            return tracked
        before, tracked.job, tracked.hardware = tracked.job, job, hardware
        if before.state is JobState.PENDING and job.state is not JobState.PENDING:
            tracked.prediction = self.learner.started(job, now_s, hardware)
        elif before.request != job.request:
            tracked.prediction = self.learner.predict(job.request, now_s, hardware, job.key.submit_s)
        self._controller.update(tracked, now_s)
        return tracked

    def release(self, key: RunKey, now_s: float) -> None:
        """Frees the watts of a job that has left the machine. It stays in `active` until its end is reported."""
        if tracked := self.active.get(key):
            tracked.job = tracked.job._replace(state=JobState.ENDED)
            self._controller.update(tracked, now_s)

    def measure(self, key: RunKey, reading: Reading) -> None:
        if tracked := self.active.get(key):
            self.learner.measured(tracked.job, reading)
            level_node_w = self.forecast(tracked, reading) if self.forecast else reading.node_w
            self._controller.measure(tracked, reading, level_node_w)

    def reconsider(self, key: RunKey, now_s: float) -> bool:
        """Predicts a waiting job again; says whether the answer changed enough to replace the old one."""
        tracked = self.active[key]
        hardware = self.machine.hardware(tracked.job.request.partition)
        fresh = self.learner.reconsidered(tracked.job, tracked.prediction, now_s, hardware)
        before_w, tracked.hardware = tracked.bound_w, hardware
        if fresh is not None:
            tracked.prediction = fresh
        self._controller.update(tracked, now_s)
        return fresh is not None or tracked.bound_w != before_w

    def holds(self, key: RunKey, licence_w: float) -> None:
        """A waiting job's licence can be above its bound, and the guard band must give way to the licence."""
        self.active[key].licence_w = licence_w

    def tick(self, now_s: float, jobs_budget_w: float | None, head: Sequence[RunKey] | None = None) -> Decision:
        """Call every few seconds, with the watts that jobs may draw above idle; None only learns.

        `head` is the jobs that may start, in the scheduler's order; without it, the order of arrival is taken.
        """
        return self._controller.tick(now_s, jobs_budget_w, head)

    def outlook(self, now_s: float, jobs_budget_w: float) -> Outlook:
        self._controller.expire(now_s)
        return look_ahead(self._controller.running.values(), now_s, jobs_budget_w, self.control)

    def guard_state(self) -> dict[str, Any]:
        """What the guard band has learnt: a few kilobytes at most, fit for JSON."""
        return self._controller.state()

    def restore_guard(self, state: Mapping[str, Any]) -> None:
        self._controller.restore(state)
