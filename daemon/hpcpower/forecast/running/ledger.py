"""Keeps what was forecast until its outcome arrives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.forecast.running.tracks import MAX_STEPS_KEPT, Track
from hpcpower.learning.forest import Array


class Batch(NamedTuple):
    """Tracks that have just closed a step."""

    tracks: Sequence[Track]
    now_s: float
    slots: Array
    steps: Array  # how many each has
    stamps: Array  # name the newest step, among those of all tracks
    last_w: Array

    @classmethod
    def of(cls, tracks: Sequence[Track], now_s: float) -> "Batch":
        slots, serials, steps = np.array([(track.slot, track.serial, len(track.values)) for track in tracks]).T
        last_w = np.array([track.values[-1] for track in tracks], np.float32)
        return cls(tracks, now_s, slots, steps, serials * 2 * MAX_STEPS_KEPT + steps, last_w)


def with_room(table: Array, slots: Array) -> Array:
    needed = int(slots.max()) + 1
    if needed <= len(table):
        return table
    return np.concatenate([table, np.zeros((2 * needed - len(table), *table.shape[1:]), table.dtype)])


class Ledger:
    """`width` figures for each lead of each running job's last forecasts."""

    def __init__(self, leads: int, width: int) -> None:
        self._leads = np.arange(leads)
        self._figures: Array = np.zeros((0, leads, leads, width), np.float32)
        self._stamps: Array = np.zeros((0, leads), np.int64)

    def record(self, batch: Batch, figures: Array) -> None:
        self._make_room(batch)
        at = batch.slots, batch.stamps % len(self._leads)
        self._figures[at], self._stamps[at] = figures, batch.stamps

    def due(self, batch: Batch) -> Array:
        """(jobs, leads, width): what was said of the newest step from each lead before it; NaN if nothing was."""
        self._make_room(batch)
        origins = batch.stamps[:, None] - 1 - self._leads
        at = batch.slots[:, None], origins % len(self._leads)
        figures: Array = self._figures[(*at, self._leads)]
        figures[self._stamps[at] != origins] = np.nan
        return figures

    def _make_room(self, batch: Batch) -> None:
        self._figures, self._stamps = with_room(self._figures, batch.slots), with_room(self._stamps, batch.slots)
