"""What every running-job model offers, and the simplest of them."""

from collections.abc import Mapping

import numpy as np

from hpcpower.forecast.running.ledger import Batch
from hpcpower.forecast.running.tracks import Track
from hpcpower.learning.forest import Array


class Method:
    """As it stands, persistence: every job goes on as it is now."""

    learns = False

    def __init__(self, leads: int) -> None:
        self.leads = leads

    def members(self) -> list[str]:
        return ["persistence"]

    def started(self, track: Track) -> None:
        pass

    def left(self, track: Track) -> None:
        pass

    def remember(self, track: Track) -> None:
        """Takes a finished job's curve."""

    def forecast(self, batch: Batch) -> tuple[Array, Array]:
        """Watts per node, (jobs, leads): the likeliest, and the highest that there is good reason to expect."""
        node_w = np.repeat(batch.last_w[:, None], self.leads, axis=1)
        return node_w, node_w

    def fit(self) -> dict[str, Array]:
        """Empty if there is too little to learn from."""
        return {}

    def install(self, arrays: Mapping[str, Array]) -> None:
        """Takes what `fit` gave into use. It may run beside `forecast`, so it changes each part in one assignment."""
