"""What the members learn: each metric's change from the last reading, in units of its recent movement."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from hpcpower.forecast.load.cluster import Cluster
from hpcpower.forecast.load.settings import METRICS
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import filled

SCALE_STEPS = 48
# As a share of a channel's spread: the least that counts as movement.
SCALE_FLOOR = 1e-3


class Moments(NamedTuple):
    """Nodes at origins."""

    cluster: Cluster
    origins: Array
    last: Array  # (rows, channels); NaN where there was never a reading
    scale: Array  # (rows, channels)
    spread: Array  # (channels,): over all the training data

    @classmethod
    def of(cls, cluster: Cluster, origins: Array, spread: Array) -> "Moments":
        recent = filled(cluster.carried.past(origins, SCALE_STEPS))
        scale = np.nan_to_num(np.abs(recent - recent[:, -1:]).mean(axis=1)) + SCALE_FLOOR * spread
        return cls(cluster, origins, recent[:, -1], scale.astype(np.float32), spread)

    def take(self, rows: Array | slice) -> "Moments":
        return self._replace(origins=self.origins[rows], last=self.last[rows], scale=self.scale[rows])

    def relative(self, values: Array, metric: int) -> Array:
        """`values` is (rows, anything)."""
        return np.asarray((values - self.last[:, metric, None]) / self.scale[:, metric, None])


class Examples(NamedTuple):
    moments: Moments
    change: Array  # (rows, leads, metrics), NaN where it or the reading at the origin is unknown

    @classmethod
    def of(cls, moments: Moments, future: Array) -> "Examples":
        count = len(METRICS)
        now = moments.cluster.recorded(moments.origins)[:, None, :count]
        return cls(moments, (future[:, :, :count] - now) / moments.scale[:, None, :count])

    def take(self, rows: Array) -> "Examples":
        return Examples(self.moments.take(rows), self.change[rows])


class Member(Protocol):
    def fit(self, training: Examples, validation: Examples) -> None: ...

    def catch_up(self, everything: Examples) -> None:
        """After validation, learns from the newest data too, if that is cheap."""

    def predict(self, moments: Moments) -> Array:
        """(rows, leads, metrics), as `Examples.change`."""

    def arrays(self, prefix: str) -> dict[str, Array]: ...

    def load(self, arrays: Mapping[str, Array], prefix: str) -> None: ...
