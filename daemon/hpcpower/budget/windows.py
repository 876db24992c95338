"""Budgets that vary with time: windows of lower power, and the way back up from one."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from hpcpower.domain.budget import Drain, Window

DAY_S = 86400
# A daily window's later days cut no deeper than its next one, so a few are enough.
DAILY_REPEATS = 3


class Stretch(NamedTuple):
    start_s: float
    end_s: float
    watts: float


def _occurrences(window: Window, now_s: float) -> Iterator[Stretch]:
    passed = max(int((now_s - window.end_s) // DAY_S), 0) if window.daily else 0
    for day in range(passed, passed + (DAILY_REPEATS + 1 if window.daily else 1)):
        start_s, end_s = (_days_later(time_s, day) for time_s in (window.start_s, window.end_s))
        if end_s > max(now_s, start_s):
            yield Stretch(start_s, end_s, window.watts)


def _days_later(time_s: float, days: int) -> float:
    # Naive local time on purpose: 18:00 stays 18:00 when the clocks change.
    return (datetime.fromtimestamp(time_s) + timedelta(days)).timestamp() if days else time_s  # noqa: DTZ006


def timeline(windows: Iterable[Window], now_s: float) -> list[Stretch]:
    """The stretches that have not ended, in order and apart. Where windows overlap, the lowest holds."""
    waiting = sorted((each for window in windows for each in _occurrences(window, now_s)), reverse=True)
    edges = sorted({edge for each in waiting for edge in (each.start_s, each.end_s)})
    lowest: list[tuple[float, float]] = []
    stretches: list[Stretch] = []
    for start_s, end_s in pairwise(edges):
        while waiting and waiting[-1].start_s <= start_s:
            opened = waiting.pop()
            heapq.heappush(lowest, (opened.watts, opened.end_s))
        while lowest and lowest[0][1] <= start_s:
            heapq.heappop(lowest)
        if lowest and end_s > now_s:
            stretches.append(Stretch(start_s, end_s, lowest[0][0]))
    return stretches


def in_force(stretches: Sequence[Stretch], now_s: float) -> Stretch | None:
    return next((each for each in stretches if each.start_s <= now_s < each.end_s), None)


def drains(stretches: Sequence[Stretch], now_s: float, allowed_w: float, floor_w: float) -> list[Drain]:
    """What keeps a job that starts now out of the coming cuts below `allowed_w`.

    Slurm charges a job every reservation that its time limit touches, whether or not they coincide. So each drain
    holds only what its cut adds to the deepest before it, and lasts for as long as the budget stays that low.
    """
    found = []
    level_w = int(allowed_w)
    for at, stretch in enumerate(stretches):
        watts = int(max(stretch.watts, floor_w))
        if stretch.start_s <= now_s or watts >= level_w:
            continue
        end_s = stretch.end_s
        for later in stretches[at + 1 :]:
            if later.start_s > end_s or later.watts >= level_w:
                break
            end_s = later.end_s
        found.append(Drain(int(stretch.start_s), int(end_s), level_w - watts))
        level_w = watts
    return found


def ramped_w(target_w: float, last_w: float | None, elapsed_s: float, w_per_s: float) -> float:
    """Down at once, and up at the given rate."""
    return target_w if last_w is None else min(target_w, last_w + w_per_s * max(elapsed_s, 0.0))
