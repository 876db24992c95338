"""The part of the guard band that depends on the queue: room for jobs to prove their bounds wrong."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice

from hpcpower.budget.reservation import Tracked
from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.hardware import Hardware
from hpcpower.domain.job import RunKey

HEAD_JOBS = 500  # as deep as Slurm's backfill looks by default


def _rated(hardware: Hardware) -> bool:
    return hardware.rated_node_w is not None or hardware.cpus is not None


class Admission:
    """Predictions err together: an array that is hotter than its bound would fill every free watt with the error.

    So until its first reading a job counts as `surprise` times its bound, and a large gap fills in a few steps.
    """

    def __init__(self, control: ControlSettings) -> None:
        self._control = control
        self._waiting: OrderedDict[RunKey, Tracked] = OrderedDict()
        self._unproven: OrderedDict[RunKey, tuple[float, float]] = OrderedDict()  # until when, and the watts at stake
        self._unproven_w = 0.0
        self.measuring = False

    def _stake_w(self, tracked: Tracked) -> float:
        request, hardware = tracked.job.request, tracked.hardware
        if _rated(hardware) and not self.measuring:
            return 0.0  # without sensors, waiting would prove nothing
        node_w = tracked.node_w(tracked.bound_w) * self._control.surprise
        if _rated(hardware):
            node_w = min(node_w, hardware.peak_node_w(request))
        return max(hardware.above_idle_w(request, node_w) - tracked.bound_w, 0.0)

    def queued(self, tracked: Tracked) -> None:
        self._waiting[tracked.job.key] = tracked

    def started(self, tracked: Tracked, since_s: float) -> None:
        stake_w = self._stake_w(tracked)
        self._unproven[tracked.job.key] = (since_s + self._control.stale_s, stake_w)
        self._unproven_w += stake_w

    def proven(self, key: RunKey) -> None:
        if entry := self._unproven.pop(key, None):
            self._unproven_w = self._unproven_w - entry[1] if self._unproven else 0.0

    def left(self, key: RunKey) -> None:
        self._waiting.pop(key, None)
        self.proven(key)

    def head(self, keys: Sequence[RunKey] | None) -> Iterable[Tracked]:
        if keys is None:
            return islice(self._waiting.values(), HEAD_JOBS)
        return (self._waiting[key] for key in islice(keys, HEAD_JOBS) if key in self._waiting)

    def unproven_w(self, now_s: float) -> float:
        """The stake of the jobs that have started. One that stays silent is taken at its bound."""
        while self._unproven:
            key, (until_s, _) = next(iter(self._unproven.items()))
            if until_s >= now_s:
                break
            self.proven(key)
        return max(self._unproven_w, 0.0)

    def next_stake_w(self, head: Iterable[Tracked], free_w: float, usable_w: float) -> float:
        """The stake of the jobs that would start next. It never keeps the first of them waiting."""
        stake_w = bounds_w = 0.0
        seen = 0
        for tracked in head:
            seen += 1
            if tracked.bound_w > usable_w:
                continue
            left_w = free_w - bounds_w - stake_w
            if tracked.bound_w > left_w:
                return stake_w
            bounds_w += tracked.bound_w
            stake_w += min(self._stake_w(tracked), max(left_w - math.ceil(tracked.bound_w) - 1, 0.0))
        if seen < len(self._waiting) and bounds_w:  # take the rest of the queue to be like its head
            return free_w * stake_w / (bounds_w + stake_w)
        return stake_w
