"""What every GPU model is given. Channels are power and utilisation, in that order."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcpower.learning.analogues import Matches, closest, middle, sequels
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import filled

LONG_MATCHES, SHORT_MATCHES = 7, 3


class Past:
    """Windows in units of their channel's usual size, without gaps. Members share the search for analogues."""

    def __init__(self, values: Array, horizon: int) -> None:
        self.values = values  # (rows, context, channels)
        self.horizon = horizon
        self._channels: dict[int, Past] = {}

    @classmethod
    def of(cls, windows: Array, scale: Array, horizon: int) -> "Past":
        return cls(np.nan_to_num(filled(windows) / scale).astype(np.float32), horizon)

    def __len__(self) -> int:
        return len(self.values)

    def alone(self, channel: int) -> "Past":
        if channel not in self._channels:
            self._channels[channel] = Past(self.values[:, :, channel : channel + 1], self.horizon)
        return self._channels[channel]

    @cached_property
    def long(self) -> Matches:
        return self._matches(self.values.shape[1] // 6, LONG_MATCHES)

    @cached_property
    def short(self) -> Matches:
        """These find the new rhythm sooner after a change of phase."""
        return self._matches(max(self.values.shape[1] // 22, 2), SHORT_MATCHES)

    @cached_property
    def sequels(self) -> Array:
        """(matches, rows, leads, channels)"""
        return sequels(self.values, self.long.lags, self.horizon)

    @cached_property
    def analogue(self) -> Array:
        return middle(self.sequels)

    def _matches(self, length: int, count: int) -> Matches:
        return closest(self.values.sum(axis=2), length, count, max(self.horizon // 2, 1))


class Examples(NamedTuple):
    past: Past
    future: Array  # (rows, leads, channels), NaN where unknown

    def alone(self, channel: int) -> "Examples":
        return Examples(self.past.alone(channel), self.future[:, :, channel : channel + 1])


class Guess(NamedTuple):
    """(rows, leads, channels)"""

    point: Array
    spread: Array | None = None  # from a member that models its own uncertainty
