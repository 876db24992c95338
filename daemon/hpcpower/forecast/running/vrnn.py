"""The paper's variable-size recurrent network: a sub-model for each length of history."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from hpcpower.forecast.running.ledger import Batch
from hpcpower.forecast.running.tracks import Track, recent
from hpcpower.learning import neural
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import Series, filled, thinned

if TYPE_CHECKING:
    from torch import Tensor, nn

# The paper found no gain beyond 36 steps, so the longest sub-model also serves all older jobs.
LENGTHS = (1, 2, 4, 6, 12, 18, 24, 30, 36)
KEPT_CURVES, FITTED_ROWS, FEWEST_ROWS = 20_000, 8000, 20
UPDATES, BATCH = 600, 64


class Vrnn:
    def __init__(self, leads: int) -> None:
        self._leads = leads
        self._finished: deque[Track] = deque(maxlen=KEPT_CURVES)
        self._fitted: tuple[Array, dict[int, nn.Module]] | None = None

    @property
    def ready(self) -> bool:
        return self._fitted is not None

    def remember(self, track: Track) -> None:
        self._finished.append(track)

    def forecast(self, batch: Batch) -> Array:
        """By the longest sub-model that a job's history fills; persistence where there is none."""
        node_w = np.repeat(batch.last_w[:, None], self._leads, axis=1)
        if self._fitted is not None:
            (mean_w, scale_w), networks = self._fitted
            past = (filled(recent(batch.tracks, LENGTHS[-1])) - mean_w) / scale_w
            lengths = np.array([0, *networks])[np.searchsorted(list(networks), batch.steps, side="right")]
            for length in networks.keys() & set(lengths.tolist()):
                jobs = lengths == length
                node_w[jobs] = mean_w + scale_w * neural.infer(networks[length], [past[jobs, -length:]])
        return np.asarray(np.maximum(node_w, 0))

    def fit(self) -> dict[str, Array]:
        if not self._finished:
            return {}
        series = Series([np.array(track.values) for track in self._finished])
        mean_w, scale_w = np.nanmean(series.values), np.nanstd(series.values) + 1
        series.values = (series.values - mean_w) / scale_w
        rows = np.flatnonzero(~np.isnan(series.values))
        rows = rows[series.remaining(rows) > 0]
        arrays: dict[str, Array] = {}
        seen = series.position[rows] + 1
        for length in LENGTHS:
            fits = (seen >= length) & (seen % 6 == 0) if length == LENGTHS[-1] else seen == length
            if len(origins := thinned(rows[fits], FITTED_ROWS)) >= FEWEST_ROWS:
                network = self._train(filled(series.past(origins, length)), series.future(origins, self._leads))
                arrays |= neural.weights_of(network, f"vrnn{length}.")
        return arrays and arrays | {"vrnn_scale": np.array([mean_w, scale_w])}

    def _train(self, past: Array, future: Array) -> "nn.Module":
        from hpcpower.forecast.running.networks import Recurrent

        network = neural.build(lambda: Recurrent(self._leads))

        def loss(history: "Tensor", truth: "Tensor") -> "Tensor":
            return neural.masked_mean(lambda known: (network(history) - known).abs(), truth)

        held = np.arange(len(past)) % 10 == 4
        epochs = min(max(UPDATES * BATCH // len(past), 1), 100)
        budget = neural.Budget(epochs=epochs, seconds=60, patience=max(epochs // 3, 4), batch=BATCH, learning_rate=0.02)
        neural.train(network, loss, (past[~held], future[~held]), (past[held], future[held]), budget)
        return network

    def install(self, arrays: Mapping[str, Array]) -> None:
        from hpcpower.forecast.running.networks import Recurrent

        lengths = [length for length in LENGTHS if f"vrnn{length}.head.bias" in arrays]
        if lengths:
            networks = {n: neural.build(lambda: Recurrent(self._leads), arrays, f"vrnn{n}.") for n in lengths}
            self._fitted = arrays["vrnn_scale"], dict(networks)
