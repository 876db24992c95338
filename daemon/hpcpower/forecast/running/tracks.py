"""A job's watts per node, one value for each step of its run."""

import math
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from hpcpower.domain.job import Job
from hpcpower.learning.forest import Array

# A reading this share of a step early still closes it, since samplers jitter.
EARLY = 0.25
NOISE = 0.004  # of a reading, as a share of its watts
MAX_STEPS_KEPT = 1_000_000
_GAP = array("f", [math.nan])


class Track:
    """Steps count from the first reading, which is a step of its own. A step that was not heard is NaN."""

    __slots__ = ("_count", "_sum_w", "anchor_s", "job", "kin", "serial", "slot", "step_s", "twin", "values")

    def __init__(self, job: Job, first_s: float, step_s: int) -> None:
        self.job, self.step_s = job, step_s
        age_s = 0 if job.start_s is None else first_s - job.start_s
        self.anchor_s = first_s - step_s * min(max(math.ceil(age_s / step_s) - 1, 0), MAX_STEPS_KEPT // 2)
        self.values = array("f")
        self.kin: Sequence[Track] = ()  # past jobs that this one is compared with
        self.twin = False  # the first of them made the same request
        self.slot = self.serial = 0  # its row while it runs, and a number that no other track has
        self._sum_w, self._count = 0.0, 0

    @classmethod
    def of(cls, job: Job, times_s: Sequence[float], node_w: Iterable[float], step_s: int) -> "Track":
        track = cls(job, times_s[0], step_s)
        for time_s, power_w in zip(times_s, node_w, strict=True):
            if not math.isnan(power_w):
                track.hear(time_s, power_w)
        return track

    @property
    def origin_s(self) -> float:
        """When the newest step closed."""
        return self.anchor_s + (len(self.values) - 1) * self.step_s

    def hear(self, time_s: float, node_w: float) -> bool:
        """Says whether the reading closed a step."""
        self._sum_w += node_w
        self._count += 1
        step = math.floor((time_s - self.anchor_s) / self.step_s + EARLY)
        if not len(self.values) <= step < MAX_STEPS_KEPT:
            return False
        if step > len(self.values):
            self.values.extend(_GAP * (step - len(self.values)))
        self.values.append(self._sum_w / self._count)
        self._sum_w, self._count = 0.0, 0
        return True


def windows(tracks: Sequence[Track | None], firsts: Iterable[int], steps: int) -> Array:
    """A row for each track: its values from step `first` on, NaN where it has none."""
    rows = _GAP * (len(tracks) * steps)
    for at, track, first in zip(range(0, len(rows), steps), tracks, firsts, strict=True):
        if track is not None and first > -steps:
            if first < 0:
                part, at = track.values[: first + steps], at - first
            else:
                part = track.values[first : first + steps]
            rows[at : at + len(part)] = part
    return np.frombuffer(rows, np.float32).reshape(len(tracks), steps)


def recent(tracks: Sequence[Track], steps: int) -> Array:
    return windows(tracks, [len(track.values) - steps for track in tracks], steps)


def kin_windows(tracks: Sequence[Track], kin: int, before: int, after: int) -> Array:
    """(tracks, kin, before + after): what each track's kin drew around the age that it has now."""
    others = [other for track in tracks for other in (*track.kin[:kin], *[None] * (kin - len(track.kin)))]
    firsts = np.repeat([len(track.values) - before for track in tracks], kin).tolist()
    return windows(others, firsts, before + after).reshape(len(tracks), kin, before + after)
