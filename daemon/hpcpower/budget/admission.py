"""The part of the guard band that depends on the queue: room for jobs to prove their bounds wrong."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, islice
from operator import itemgetter
from typing import Any, NamedTuple

from hpcpower.budget.reservation import Tracked
from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.hardware import Hardware
from hpcpower.domain.job import RunKey

HEAD_JOBS = 500  # as deep as Slurm's backfill looks by default
# After this many jobs, half the doubt remains that a node can draw more than any has so far.
CONVINCING_JOBS = 50
HOT_NODES = 10
WIDE_NODES = 8


def spare_w(bounds_w: Iterable[float], room_w: float) -> float:
    """What can be withheld while each job that fits the room still does, in the scheduler's whole watts."""
    largest_w = max([each_w for each_w in bounds_w if each_w <= room_w], default=0.0)
    return max(math.floor(room_w) - math.ceil(largest_w), 0.0)


class _Unproven(NamedTuple):
    until_s: float
    stake_w: float
    withheld_w: float  # the part of the stake that there was room for


class _Seen:
    """How hot one kind of node gets: the level that a few nodes have reached, so that one odd one does not count."""

    def __init__(self, jobs: int = 0, hottest: Iterable[Sequence[float]] = ()) -> None:
        self.jobs = jobs
        self.hot_node_w = 0.0
        self.hottest: dict[Hashable, tuple[float, float]] = {}  # watts per node and nodes, by job
        self._enough = False
        for number, (node_w, nodes) in enumerate(hottest):
            self.add(number, node_w, nodes)

    def likely_most_w(self, surprise: float) -> float:
        doubt = CONVINCING_JOBS / (CONVINCING_JOBS + self.jobs)
        return self.hot_node_w * (1 + (surprise - 1) * doubt)

    def add(self, key: Hashable, node_w: float, nodes: float) -> None:
        if (self._enough and node_w <= self.hot_node_w) or node_w <= self.hottest.get(key, (-1,))[0]:
            return
        ranked = sorted({**self.hottest, key: (node_w, nodes)}.items(), key=itemgetter(1), reverse=True)
        last = bisect_left(list(accumulate(count for _, (_, count) in ranked)), HOT_NODES)
        self.hottest, self._enough = dict(ranked[: last + 1]), last < len(ranked)
        _, (self.hot_node_w, _) = ranked[last if self._enough else 0]


class Admission:
    """Predictions err together: an array that is hotter than its bound would fill every free watt with the error.

    So until its first reading a job counts as up to `surprise` times its bound, and a large gap fills in a few steps.
    """

    def __init__(self, control: ControlSettings) -> None:
        self._control = control
        self._waiting: OrderedDict[RunKey, Tracked] = OrderedDict()
        self._unproven: OrderedDict[RunKey, _Unproven] = OrderedDict()
        self._unproven_w = 0.0
        self._seen: dict[Hardware, _Seen] = {}
        self.room_w = math.inf  # for the bounds and stakes of jobs that start before the next tick
        self.wary = False  # jobs have been seen to rise so far that any may reach the hottest level

    def _stake_w(self, tracked: Tracked) -> float:
        request, hardware, surprise = tracked.job.request, tracked.hardware, self._control.surprise
        seen = self._seen.get(hardware)
        node_w = math.inf if self.wary and seen else tracked.node_w(tracked.bound_w) * surprise
        if hardware.rated_node_w is not None or hardware.cpus is not None:
            if seen is None:
                return 0.0  # without sensors, waiting would prove nothing
            node_w = min(node_w, hardware.peak_node_w(request))
        if seen is not None:
            node_w = min(node_w, seen.likely_most_w(surprise))
        return max(hardware.above_idle_w(request, node_w) - tracked.bound_w, 0.0)

    @property
    def measuring(self) -> bool:
        return bool(self._seen)

    def ceiling_w(self, tracked: Tracked) -> float:
        hot_w = tracked.hardware.above_idle_w(tracked.job.request, self._seen[tracked.hardware].hot_node_w)
        return max(hot_w, tracked.bound_w, tracked.peak_w, tracked.reserve_w)

    def informed_w(self, tracked: Tracked, bound_w: float, budget_w: float) -> float:
        """A predicted bound, held against how hot such nodes have been seen to get."""
        request, prediction, hardware = tracked.job.request, tracked.prediction, tracked.hardware
        if (seen := self._seen.get(hardware)) is None:
            return bound_w
        if seen.jobs >= 10 * CONVINCING_JOBS:
            # A wide margin of error can put a bound far above what any node draws.
            node_w = max(seen.likely_most_w(self._control.surprise), prediction.max_node_w)
            bound_w = min(bound_w, hardware.above_idle_w(request, node_w))
        if request.nodes >= WIDE_NODES:
            # A wide job starts in one step and its error does not average out, so its bound includes the stake,
            # as long as that does not make it too large to run.
            node_w = min(seen.hot_node_w, tracked.node_w(bound_w) * self._control.surprise)
            bound_w = max(bound_w, min(hardware.above_idle_w(request, node_w), budget_w / 2))
        return bound_w

    def measured(self, tracked: Tracked, node_w: float) -> float:
        """Call before the job's entry takes the reading. Returns the watts that had been withheld for its error."""
        seen = self._seen.get(tracked.hardware) or self._seen.setdefault(tracked.hardware, _Seen())
        seen.add(tracked.job.key, node_w, tracked.job.request.nodes)
        if tracked.measured_w is not None:
            return 0.0
        seen.jobs += 1
        return self._proven(tracked.job.key)

    def queued(self, tracked: Tracked) -> None:
        self._waiting[tracked.job.key] = tracked

    def started(self, tracked: Tracked, since_s: float) -> None:
        stake_w = self._stake_w(tracked)
        withheld_w = min(stake_w, max(self.room_w - tracked.bound_w, 0.0))
        self.room_w -= tracked.bound_w + stake_w
        self._unproven[tracked.job.key] = _Unproven(since_s + self._control.stale_s, stake_w, withheld_w)
        self._unproven_w += stake_w

    def _proven(self, key: RunKey) -> float:
        _, stake_w, withheld_w = self._unproven.pop(key, (0.0, 0.0, 0.0))
        self._unproven_w = self._unproven_w - stake_w if self._unproven else 0.0
        return withheld_w

    def left(self, key: RunKey) -> None:
        self._waiting.pop(key, None)
        self._proven(key)

    def head(self, keys: Sequence[RunKey] | None) -> list[Tracked]:
        if keys is None:
            return list(islice(self._waiting.values(), HEAD_JOBS))
        return list(filter(None, map(self._waiting.get, islice(keys, HEAD_JOBS))))

    def unproven_w(self, now_s: float) -> float:
        """The stake of the jobs that have started. One that stays silent is taken at its bound."""
        while self._unproven:
            key, (until_s, _, _) = next(iter(self._unproven.items()))
            if until_s >= now_s:
                break
            self._proven(key)
        return max(self._unproven_w, 0.0)

    def next_stake_w(self, head: Sequence[Tracked], free_w: float, usable_w: float) -> float:
        """The stake of the jobs that could start next. It leaves room to start, or plan for, any one of them."""
        all_w = [tracked.needed_w for tracked in head]
        stake_w = bounds_w = 0.0
        for tracked in (tracked for tracked in head if tracked.bound_w <= free_w):
            bounds_w += tracked.bound_w
            stake_w += self._stake_w(tracked)
            if bounds_w + stake_w >= free_w:
                break
        if not stake_w:
            return 0.0
        # Jobs behind the head are taken to be like it.
        if bounds_w + stake_w >= free_w or len(head) < len(self._waiting):
            stake_w = free_w * stake_w / (bounds_w + stake_w)
        return min(stake_w, spare_w(all_w, free_w), spare_w(all_w, usable_w))

    def state(self) -> list[Any]:
        return [[list(kind), seen.jobs, list(map(list, seen.hottest.values()))] for kind, seen in self._seen.items()]

    def restore(self, state: Iterable[Any]) -> None:
        self._seen = {Hardware(*kind): _Seen(jobs, hottest) for kind, jobs, hottest in state}
