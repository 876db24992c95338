"""Follows the running jobs' curves, and forecasts all that have closed a step in one batch."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W, Job, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.forecast.running.bands import Bands
from hpcpower.forecast.running.ensemble import FEWEST_ROWS, FITTED_ROWS, Ensemble
from hpcpower.forecast.running.ledger import Batch, with_room
from hpcpower.forecast.running.method import Method
from hpcpower.forecast.running.paper import PaperModel
from hpcpower.forecast.running.tracks import Track
from hpcpower.forecast.settings import DEFAULT, PAPER_MODELS, ForecastSettings
from hpcpower.learning import archive
from hpcpower.learning.forest import Array
from hpcpower.predict.settings import DAY_S

FILE_VERSION = 1
# A rise is reserved for from one to two steps before it comes, if it is above this share of the job's watts.
NOTICE_STEPS, RISE = 2, 0.05
REFIT_GAP_STEPS, REFIT_GROWTH = 36, 0.5
LEAST_NODE_W = 1.0  # the models work in shares of a job's watts


class Latest(NamedTuple):
    """Watts per node, (jobs, leads): the mean of each step after `origin_s`, and its 90% band."""

    origin_s: Array
    last_w: Array
    node_w: Array
    lower_w: Array
    upper_w: Array


class RunningForecaster:
    def __init__(self, settings: ForecastSettings, *, keep_examples: bool = False) -> None:
        """`keep_examples` is for one that will be asked to `fit`."""
        self.settings = settings
        self.method = Method(settings.steps)
        if settings.model == DEFAULT:
            self.method = Ensemble(
                settings.steps, settings.step_s, network=settings.network, keep_examples=keep_examples
            )
        elif settings.model in PAPER_MODELS:
            self.method = PaperModel(settings.model, settings.steps)
        self.tracks: dict[RunKey, Track] = {}
        self._bands = Bands(settings.steps)
        self._latest: Array = np.zeros((0, 3, settings.steps), np.float32)
        self._rise_w: Array = np.zeros(0)
        self._free_slots: list[int] = []
        self._serial = 0
        self._fitted_s, self._fitted_steps, self._new_steps = -math.inf, 0, 0

    def hear(self, readings: Iterable[tuple[Job, Reading]], now_s: float) -> None:
        closed = []
        for job, reading in readings:
            if 0 <= reading.node_w <= MAX_PLAUSIBLE_NODE_W:
                track = self.tracks.get(job.key) or self._follow(job, reading.time_s)
                if track.hear(reading.time_s, max(reading.node_w, LEAST_NODE_W)):
                    closed.append(track)
        if not closed:
            return
        batch = Batch.of(closed, now_s)
        node_w, high_w = self.method.forecast(batch)
        self._latest, self._rise_w = with_room(self._latest, batch.slots), with_room(self._rise_w, batch.slots)
        self._latest[batch.slots] = np.stack([node_w, *self._bands.around(batch, node_w)], axis=1)
        peak_w = high_w[:, :NOTICE_STEPS].max(axis=1)
        self._rise_w[batch.slots] = np.where(peak_w > (1 + RISE) * batch.last_w, peak_w, 0)

    def _follow(self, job: Job, first_s: float) -> Track:
        track = Track(job, first_s, self.settings.step_s)
        self._serial += 1
        track.slot, track.serial = self._free_slots.pop() if self._free_slots else len(self.tracks), self._serial
        self.tracks[job.key] = track
        self.method.started(track)
        return track

    def leave(self, key: RunKey) -> Track | None:
        if track := self.tracks.pop(key, None):
            self.method.left(track)
            self._free_slots.append(track.slot)
            track.kin = ()  # or each curve would keep all before it alive
        return track

    def remember(self, track: Track) -> None:
        """Takes a finished job's curve."""
        if track.values:
            self._new_steps += len(track.values) - 1
            self.method.remember(track)

    def latest(self, tracks: Sequence[Track]) -> Latest:
        origin_s, last_w = np.array([(track.origin_s, track.values[-1]) for track in tracks]).reshape(-1, 2).T
        return Latest(origin_s, last_w, *np.moveaxis(self._latest[[track.slot for track in tracks]], 1, 0))

    def rise_node_w(self, key: RunKey) -> float:
        """What the job is about to rise to; 0 if no rise is forecast."""
        track = self.tracks.get(key)
        return float(self._rise_w[track.slot]) if track else 0.0

    def refit_due(self, now_s: float) -> bool:
        waited_s = abs(now_s - self._fitted_s)
        if not self.method.learns or self._new_steps < FEWEST_ROWS or waited_s < REFIT_GAP_STEPS * self.settings.step_s:
            return False
        return waited_s >= DAY_S or self._new_steps >= REFIT_GROWTH * min(self._fitted_steps, 2 * FITTED_ROWS)

    def refit_started(self, now_s: float) -> None:
        self._fitted_s, self._fitted_steps, self._new_steps = now_s, self._fitted_steps + self._new_steps, 0

    def fit(self, now_s: float) -> bytes | None:
        arrays = self.method.fit()
        return archive.pack({"kind": self._kind(), "trained_s": now_s}, arrays) if arrays else None

    def install(self, data: bytes) -> float | None:
        """Returns when the model was trained; None, with nothing changed, if it is for other settings."""
        try:
            header, arrays = archive.unpack(data)
            if header["kind"] != self._kind():
                return None
            self.method.install(arrays)
            return float(header["trained_s"])
        except (KeyError, ValueError, RuntimeError) as error:
            raise InputError(f"the forecast model is damaged ({error}); the next fit will replace it") from error

    def _kind(self) -> list[object]:
        return [FILE_VERSION, self.settings.model, self.settings.step_s, self.settings.steps]
