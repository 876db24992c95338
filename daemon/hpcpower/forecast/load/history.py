"""The nodes' means over each step, for as many days as fit in memory, and the jobs that ran on them."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.forecast.load.cluster import CHANNELS, Cluster, with_jobs
from hpcpower.forecast.load.graph import Stint
from hpcpower.forecast.load.settings import LoadSettings
from hpcpower.learning.archive import pack, unpack
from hpcpower.learning.forest import Array

MEASURED = 4  # the first channels; the others come from the jobs
# A step stays open this long for reports that are on their way.
GRACE_S = 60.0
MAX_STINTS = 100_000


class Record(NamedTuple):
    """A view that later samples leave as it is."""

    step_s: int
    nodes: list[str]
    frames: list[tuple[int, Array]]  # a step's number, and (the nodes known by then, MEASURED)
    stints: list[Stint]

    @property
    def end_s(self) -> int:
        return self.frames[-1][0] * self.step_s

    def cluster(self, nodes: Sequence[str], switches: Mapping[str, str]) -> Cluster:
        number = {node: n for n, node in enumerate(self.nodes)}
        rows, first = np.array([number[node] for node in nodes]), self.frames[0][0]
        values = np.full((len(nodes), self.frames[-1][0] - first + 1, len(CHANNELS)), np.nan, np.float32)
        for step, frame in self.frames:
            known = rows < len(frame)
            values[known, step - first, :MEASURED] = frame[rows[known]]
        wanted = set(nodes)
        stints = [stint for stint in self.stints if not wanted.isdisjoint(stint.nodes)]
        return with_jobs(Cluster(nodes, first * self.step_s, self.step_s, values, switches, stints))

    def to_bytes(self) -> bytes:
        # A job that is still running is found again after a restart.
        stints = [stint._replace(end_s=min(stint.end_s, self.end_s + 1)) for stint in self.stints]
        header = {"step_s": self.step_s, "nodes": self.nodes, "stints": stints}
        return pack(header, {str(step): frame for step, frame in self.frames})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Record":
        header, arrays = unpack(data)
        stints = [
            Stint(job, tuple(nodes), start, end, tuple(after)) for job, nodes, start, end, after in header["stints"]
        ]
        frames = [(int(step), arrays[step]) for step in sorted(arrays, key=int)]
        return cls(header["step_s"], header["nodes"], frames, stints)


class LoadHistory:
    def __init__(self, settings: LoadSettings, saved: Record | None = None) -> None:
        self._settings = settings
        if saved is None or saved.step_s != settings.step_s:
            saved = Record(settings.step_s, [], [], [])
        self._rows = {node: n for n, node in enumerate(saved.nodes)}
        self._frames = deque(saved.frames)
        self._open: dict[int, dict[str, list[float]]] = {}  # by step and node: sums, then the seconds behind each
        self._stints = {(stint.job_id, stint.start_s): stint for stint in saved.stints}

    @property
    def steps(self) -> int:
        return len(self._frames)

    def add(self, node: str, end_s: float, interval_s: float, readings: Iterable[float | None]) -> None:
        step = math.ceil(end_s / self._settings.step_s)
        if step not in self._open:
            self.close(end_s)
            if self._frames and step <= self._frames[-1][0]:
                return
            self._open[step] = {}
        sums = self._open[step].get(node) or self._open[step].setdefault(node, [0.0] * 2 * MEASURED)
        for channel, value in enumerate(readings):
            if value is not None and 0 <= value < math.inf:
                sums[channel] += value * interval_s
                sums[MEASURED + channel] += interval_s

    def close(self, now_s: float) -> None:
        settings, frames = self._settings, self._frames
        for step in sorted(self._open):
            if step * settings.step_s + min(GRACE_S, settings.step_s) > now_s:
                return
            sums = self._open.pop(step)
            rows = [self._rows.setdefault(node, len(self._rows)) for node in sums]
            totals, seconds = np.hsplit(np.array(list(sums.values())), 2)
            frame = np.full((len(self._rows), MEASURED), np.nan, np.float32)
            frame[rows] = totals / np.where(seconds > 0, seconds, np.nan)
            frames.append((step, frame))
            kept = min(settings.keep_days * 86400 / settings.step_s, settings.memory_mb * 2**20 / frame.nbytes)
            while frames[0][0] <= step - max(kept, 1):
                frames.popleft()

    def follow(self, running: Iterable[Stint], now_s: float) -> None:
        """A job that is no longer among them has ended."""
        current = {(stint.job_id, stint.start_s): stint for stint in running}
        since_s = self._frames[0][0] * self._settings.step_s if self._frames else now_s
        ended = [
            (key, stint._replace(end_s=now_s) if stint.end_s > now_s else stint)
            for key, stint in self._stints.items()
            if key not in current and stint.end_s >= since_s
        ]
        self._stints = dict(ended[-MAX_STINTS:]) | current

    def record(self) -> Record:
        return Record(self._settings.step_s, list(self._rows), list(self._frames), list(self._stints.values()))
