"""Keeps every job's reservation and their totals current, and decides what to withhold.

Totals change with each event, so a tick visits only the jobs that have fallen silent or are capped.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hpcpower.budget.admission import Admission, spare_w
from hpcpower.budget.guard import Guard
from hpcpower.budget.reservation import Tracked, bound_w, followed_w
from hpcpower.budget.settings import ControlSettings
from hpcpower.budget.shedding import Shed, Shedder
from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W, JobState, RunKey
from hpcpower.domain.reading import Reading

# A reading further ahead of the last tick comes from a wrong clock, and would hide the true ones after it.
CLOCK_SKEW_S = 60.0
# A gap below this share of the budget is filled without a look at the queue; the least guard band covers it.
SMALL_GAP = 0.005


class Decision(NamedTuple):
    """Watts above idle, over the running jobs."""

    guard_w: float
    measured_w: float  # of the jobs that are measured
    reserved_w: float
    reclaimed_w: float  # what reservations have given back of their bounds
    shed: tuple[Shed, ...]


def _tidy_w(power_w: float) -> float:
    """A running sum's rounding error must not become a whole watt of licence."""
    return max(round(power_w, 6), 0.0)


@dataclass(slots=True)
class _Totals:
    """Over the running jobs."""

    reserved_w: float = 0.0
    measured_w: float = 0.0
    reclaimed_w: float = 0.0
    headroom_w: float = 0.0  # from reservations up to ceilings
    unused_w: float = 0.0  # from readings up to reservations
    swing_w: float = 0.0  # from readings up to each job's highest

    def count(self, tracked: Tracked, sign: int) -> None:
        self.reserved_w += sign * tracked.reserve_w
        if tracked.bound_w > tracked.reserve_w:
            self.reclaimed_w += sign * (tracked.bound_w - tracked.reserve_w)
        if tracked.measured_w is not None:
            self.measured_w += sign * tracked.measured_w
            self.headroom_w += sign * (tracked.ceiling_w - tracked.reserve_w)
            if not tracked.throttled:
                self.unused_w += sign * (tracked.reserve_w - tracked.measured_w)
                self.swing_w += sign * (tracked.peak_w - tracked.measured_w)


class Controller:
    def __init__(self, control: ControlSettings) -> None:
        self.control = control
        self.running: dict[RunKey, Tracked] = {}
        self._admission = Admission(control)
        self._guard = Guard(control)
        self._shedder = Shedder(control)
        self._silences: list[tuple[float, int, Tracked]] = []  # a heap: when to check on each measured job
        self._serial = itertools.count()
        self._now_s = self._overdue_checked_s = -math.inf
        self._budget_w = 0.0
        self._overdue_w: list[float] = []  # the needs of the head's jobs that have waited long, ascending
        self._sum = _Totals()
        self._raised_w = 0.0  # since the last tick

    def remove(self, tracked: Tracked) -> None:
        key = tracked.job.key
        if self.running.pop(key, None):
            self._sum.count(tracked, -1)
            self._raised_w -= tracked.reserve_w
        self._admission.left(key)

    def update(self, tracked: Tracked, now_s: float) -> None:
        """Takes in a new job, or a change of state, request or prediction."""
        job = tracked.job
        new_bound_w = bound_w(job.request, tracked.prediction, tracked.hardware)
        new_bound_w = self._admission.informed_w(tracked, new_bound_w, self._budget_w)
        if job.state is JobState.RUNNING and job.key in self.running:
            self._sum.count(tracked, -1)
            if tracked.measured_w is None:
                above_w = tracked.reserve_w if tracked.reserve_w > tracked.bound_w else 0.0
                tracked.reserve_w = max(new_bound_w, above_w)
            tracked.bound_w = new_bound_w
            self._sum.count(tracked, 1)
            return
        if job.state is not JobState.PENDING or job.key in self.running:
            self.remove(tracked)
        tracked.bound_w = new_bound_w
        tracked.reserve_w = new_bound_w if job.state in (JobState.PENDING, JobState.RUNNING) else 0.0
        tracked.measured_w, tracked.throttled, tracked.falls_from_s = None, False, math.inf
        if job.state is JobState.RUNNING:
            first_run = tracked.heard_s == -math.inf and job.start_s is not None
            tracked.heard_s = min(job.start_s or 0, now_s) if first_run else now_s
            self.running[job.key] = tracked
            self._sum.count(tracked, 1)
            self._admission.started(tracked, tracked.heard_s)
        elif job.state is JobState.PENDING:
            self._admission.queued(tracked)
        else:
            tracked.heard_s = now_s

    def measure(self, tracked: Tracked, reading: Reading, level_node_w: float) -> None:
        """`level_node_w` is what the reservation follows: the reading, or a forecast made from it."""
        job, time_s, stale_s = tracked.job, reading.time_s, self.control.stale_s
        if job.state is not JobState.RUNNING or not 0 <= reading.node_w <= MAX_PLAUSIBLE_NODE_W:
            return
        age_s = self._now_s - time_s if self._now_s > -math.inf else 0.0
        if time_s <= tracked.heard_s or not -max(stale_s, CLOCK_SKEW_S) <= age_s <= stale_s:
            return
        power_w = level_w = tracked.hardware.above_idle_w(job.request, reading.node_w)
        if level_node_w > reading.node_w:
            level_w = tracked.hardware.above_idle_w(job.request, level_node_w)
        if tracked.measured_w is None:
            heapq.heappush(self._silences, (time_s + stale_s, next(self._serial), tracked))
        self._raised_w -= self._admission.measured(tracked, reading.node_w)
        self._sum.count(tracked, -1)
        before_w = tracked.reserve_w
        tracked.throttled = reading.lower_bound or self._shedder.holds_down(job.key, power_w)
        if tracked.throttled:
            tracked.reserve_w = max(before_w, level_w)
        else:
            if tracked.falls_from_s == math.inf:
                # A reading is the mean since the start, unless there was silence in between.
                since_s = tracked.heard_s if time_s - tracked.heard_s <= stale_s else time_s
                tracked.falls_from_s = since_s + self.control.settle_s
            tracked.reserve_w = followed_w(tracked, level_w, time_s, self.control)
        tracked.measured_w, tracked.heard_s = power_w, time_s
        tracked.peak_w = max(tracked.peak_w, power_w)
        tracked.ceiling_w = self._admission.ceiling_w(tracked)
        self._raised_w += tracked.reserve_w - before_w
        self._sum.count(tracked, 1)

    def expire(self, now_s: float) -> None:
        stale_s = self.control.stale_s
        while self._silences and self._silences[0][0] < now_s:
            _, serial, tracked = heapq.heappop(self._silences)
            if tracked.measured_w is None or self.running.get(tracked.job.key) is not tracked:
                continue
            if tracked.heard_s + stale_s >= now_s:
                heapq.heappush(self._silences, (tracked.heard_s + stale_s, serial, tracked))
                continue
            self._silence(tracked)

    def _silence(self, tracked: Tracked) -> None:
        self._sum.count(tracked, -1)
        tracked.reserve_w = max(tracked.reserve_w, tracked.bound_w)
        tracked.measured_w, tracked.throttled, tracked.falls_from_s = None, False, math.inf
        self._sum.count(tracked, 1)

    def _rewind(self, now_s: float) -> None:
        """The clock was set back. Readings from its future would pass for fresh, and hide the true ones."""
        self._silences.clear()
        for tracked in self.running.values():
            self._silence(tracked)
            tracked.heard_s = min(tracked.heard_s, now_s)

    def tick(self, now_s: float, budget_w: float | None, head: Sequence[RunKey] | None) -> Decision:
        if now_s < self._now_s:
            self._rewind(now_s)
        self.expire(now_s)
        if self.running:
            elapsed_s = min(max(now_s - self._now_s, 0.0), self.control.stale_s) if self._now_s > -math.inf else 0.0
            self._guard.record(self._raised_w, self._sum.swing_w, self._sum.unused_w, elapsed_s)
        else:
            self._sum = _Totals()  # sheds the rounding errors
            self._guard.clear_debt()
        self._now_s, self._raised_w = now_s, 0.0
        if budget_w is not None:
            budget_w = max(budget_w, 0.0)
        self._budget_w = budget_w or 0.0
        totals = self._sum
        return Decision(
            _tidy_w(self._guard_w(now_s, budget_w, head)),
            _tidy_w(totals.measured_w),
            _tidy_w(totals.reserved_w),
            _tidy_w(totals.reclaimed_w),
            self._shedder.decide(self.running, _tidy_w(totals.measured_w), budget_w, now_s),
        )

    def _guard_w(self, now_s: float, budget_w: float | None, keys: Sequence[RunKey] | None) -> float:
        least_w = SMALL_GAP * self._budget_w if self._admission.measuring else 0.0
        # However large an error was once, the jobs now running can rise no further than their ceilings.
        learnt_w = self._guard.band_w + self._guard.swing_cover_w
        self._admission.wary = self._guard.band_w > max(self._sum.headroom_w, least_w)
        guard_w = min(learnt_w, max(self._sum.headroom_w, 0.0)) + least_w + self._admission.unproven_w(now_s)
        if budget_w is None:
            self._admission.room_w = math.inf
            return guard_w
        guard_w = min(guard_w, self._room_for_guard_w(now_s, budget_w, keys))
        free_w = self._admission.room_w = budget_w - self._sum.reserved_w - guard_w
        if free_w > SMALL_GAP * budget_w:
            guard_w += self._admission.next_stake_w(self._admission.head(keys), free_w, budget_w - guard_w)
        return guard_w

    def _room_for_guard_w(self, now_s: float, budget_w: float, keys: Sequence[RunKey] | None) -> float:
        """A scheduler neither starts nor plans for a job above the budget less the guard band, which so gives way."""
        if not self.running:
            return spare_w((tracked.needed_w for tracked in self._admission.head(keys)), budget_w)
        wait_s = self.control.large_job_wait_s
        if not 0 <= now_s - self._overdue_checked_s < wait_s / 10:
            head = self._admission.head(keys)
            self._overdue_w = sorted(each.needed_w for each in head if each.job.key.submit_s <= now_s - wait_s)
            self._overdue_checked_s = now_s
        fitting = bisect.bisect(self._overdue_w, budget_w)
        return spare_w(self._overdue_w[max(fitting - 1, 0) : fitting], budget_w)

    def state(self) -> dict[str, Any]:
        return {**self._guard.state(), "hottest": self._admission.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._guard.restore(state)
        self._admission.restore(state["hottest"])
