"""Groups of similar jobs: their finished curves, and what their running jobs are doing now."""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Sequence

import numpy as np

from hpcpower.domain.job import Request
from hpcpower.forecast.running.tracks import Track
from hpcpower.learning.forest import Array
from hpcpower.predict.traits import GroupKey, traits

KIN = 8
MAX_GROUPS = 20_000


class _Group:
    """Its sums fade by 1/e in a step."""

    __slots__ = ("change", "finished", "heard", "level", "rough", "serial", "time_s")

    def __init__(self, serial: int) -> None:
        self.serial = serial
        self.finished: deque[Track] = deque(maxlen=KIN)
        self.time_s = -math.inf
        self.heard = self.level = self.change = self.rough = 0.0


class Peers:
    def __init__(self, step_s: int) -> None:
        self._step_s = step_s
        self._groups: OrderedDict[GroupKey, _Group] = OrderedDict()
        self._running: dict[Track, _Group] = {}
        self._serials = itertools.count()

    def _of(self, request: Request) -> list[_Group]:
        """Same request, similar name, same user and size, same user."""
        found = []
        for key in traits(request).groups[:4]:
            if key not in self._groups:
                self._groups[key] = _Group(next(self._serials))
            self._groups.move_to_end(key)
            found.append(self._groups[key])
        while len(self._groups) > MAX_GROUPS:
            self._groups.popitem(last=False)
        return found

    def started(self, track: Track) -> None:
        groups = self._of(track.job.request)
        track.kin = list(dict.fromkeys(each for group in groups for each in reversed(group.finished)))[:KIN]
        track.twin = bool(groups[0].finished)
        self._running[track] = groups[2]

    def groups(self, tracks: Sequence[Track]) -> Array:
        """A number for the user and size of each."""
        return np.array([self._running[track].serial for track in tracks])

    def left(self, track: Track) -> None:
        del self._running[track]

    def remember(self, track: Track) -> None:
        for group in self._of(track.job.request):
            group.finished.append(track)

    def now_w(self, tracks: Sequence[Track], last_w: Array, change_w: Array, now_s: float) -> Array:
        """Takes in the tracks' new step. Of the user's jobs of each one's size: level above it, change, its size."""
        groups = [self._running[track] for track in tracks]
        for group, level, change in zip(groups, last_w.tolist(), change_w.tolist(), strict=True):
            kept, group.time_s = math.exp(min(group.time_s - now_s, 0) / self._step_s), now_s
            group.heard = kept * group.heard + 1
            group.level = kept * group.level + level
            group.change = kept * group.change + change
            group.rough = kept * group.rough + abs(change)
        sums = np.array([(group.level, group.change, group.rough, group.heard) for group in groups])
        means: Array = sums[:, :3] / sums[:, 3:]
        means[:, 0] -= last_w
        return means
