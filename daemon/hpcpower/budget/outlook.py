"""What a new budget can reach, and when, if no job starts and none is killed."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from hpcpower.budget.reservation import Tracked
from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.job import RunKey


class Consumer(NamedTuple):
    key: RunKey
    power_w: float  # as measured; its reservation where it is unmeasured or throttled
    measured: bool
    expected_end_s: float | None
    latest_end_s: float | None


class Outlook(NamedTuple):
    """Watts above idle. A time is None where it depends on a job whose end is unknown."""

    power_w: float  # what stopping admissions reaches now
    shortfall_w: float
    capped_w: float  # the lowest that caps could reach now
    expected_s: float | None  # when the budget is met, by predicted ends
    latest_s: float | None  # and by time limits
    jobs: tuple[Consumer, ...]  # most watts first


def _consumer(tracked: Tracked, now_s: float) -> Consumer:
    job, runtime_s = tracked.job, tracked.prediction.runtime_s
    start_s = now_s if job.start_s is None else job.start_s
    latest_s = None if job.request.time_limit_s is None else max(start_s + job.request.time_limit_s, now_s)
    expected_s = latest_s
    # A job that has outlived its prediction leaves only its limit to go by.
    if runtime_s is not None and start_s + runtime_s > now_s:
        expected_s = min(start_s + runtime_s, math.inf if latest_s is None else latest_s)
    if tracked.measured_w is None or tracked.throttled:
        return Consumer(job.key, tracked.reserve_w, tracked.measured_w is not None, expected_s, latest_s)
    return Consumer(job.key, tracked.measured_w, True, expected_s, latest_s)


def _met_s(ends: Iterable[tuple[float | None, float]], shortfall_w: float, now_s: float) -> float | None:
    if shortfall_w <= 0:
        return now_s
    for end_s, power_w in sorted((end_s, power_w) for end_s, power_w in ends if end_s is not None):
        shortfall_w -= power_w
        if shortfall_w < 1e-3:
            return end_s
    return None


def look_ahead(running: Iterable[Tracked], now_s: float, budget_w: float, control: ControlSettings) -> Outlook:
    jobs = sorted((_consumer(tracked, now_s) for tracked in running), key=lambda job: -job.power_w)
    power_w = math.fsum(job.power_w for job in jobs)
    shortfall_w = max(power_w - budget_w, 0.0)
    return Outlook(
        power_w,
        shortfall_w,
        power_w - control.deepest_cap * math.fsum(job.power_w for job in jobs if job.measured),
        _met_s(((job.expected_end_s, job.power_w) for job in jobs), shortfall_w, now_s),
        _met_s(((job.latest_end_s, job.power_w) for job in jobs), shortfall_w, now_s),
        tuple(jobs),
    )
