"""The default: persistence, matching, trees and one shared network, weighed by their recent errors."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpcpower.forecast.running.features import HISTORY, Features, features, returns, states
from hpcpower.forecast.running.ledger import Batch
from hpcpower.forecast.running.matching import match
from hpcpower.forecast.running.method import Method
from hpcpower.forecast.running.peers import Peers
from hpcpower.forecast.running.tracks import Track, recent, windows
from hpcpower.forecast.running.weights import Weights
from hpcpower.learning import neural
from hpcpower.learning.forest import Array
from hpcpower.learning.lead_trees import LeadTrees
from hpcpower.learning.windows import thinned

if TYPE_CHECKING:
    from torch import Tensor

    from hpcpower.forecast.running.networks import Shared

KEPT_ROWS, FITTED_ROWS, FEWEST_ROWS = 200_000, 50_000, 500
ROWS_SHOWN = 400_000  # to the network, over all its epochs
# An earlier run of the same request is heeded while it is this close to the job, as a share of its watts.
TWIN_DISTANCE = 0.1


class _Seen(NamedTuple):
    features: Features
    tracks: Sequence[Track]
    steps: Array


def _agreed(first_w: Array, second_w: Array) -> Array:
    """The median of the two and persistence: a change is forecast only as far as both agree on it."""
    return np.asarray(np.clip(0, np.minimum(first_w, second_w), np.maximum(first_w, second_w)))


class Ensemble(Method):
    learns = True

    def __init__(self, leads: int, step_s: int, *, network: bool, keep_examples: bool) -> None:
        super().__init__(leads)
        self._use_network, self._keep_examples = network and neural.torch_installed(), keep_examples
        self._peers, self._weights = Peers(step_s), Weights(leads, step_s)
        self._trees: LeadTrees | None = None
        self._network: Shared | None = None
        self._seen: deque[_Seen] = deque()
        self._seen_rows = 0

    def members(self) -> list[str]:
        return ["persistence", "matching"] + ["trees"] * bool(self._trees) + ["network"] * bool(self._network)

    def started(self, track: Track) -> None:
        self._peers.started(track)

    def left(self, track: Track) -> None:
        self._peers.left(track)

    def remember(self, track: Track) -> None:
        self._peers.remember(track)

    def forecast(self, batch: Batch) -> tuple[Array, Array]:
        last_w, past = batch.last_w[:, None], recent(batch.tracks, HISTORY)
        matches = match(batch.tracks, past, self.leads)
        change_w = np.where(np.isnan(past[:, -2]), 0, batch.last_w - past[:, -2])
        shown = features(batch, past, matches, self._peers.now_w(batch.tracks, batch.last_w, change_w, batch.now_s))
        if self._keep_examples:
            self._keep(_Seen(shown, batch.tracks, batch.steps))

        # Where a learnt member is absent, a form of matching takes its seat.
        trees, network, matched_w = self._trees, self._network, matches.kin.change_w
        first_w = trees.predict(shown.rows) * last_w if trees else matches.usual_w
        second_w = neural.infer(network, shown[:3]) * last_w if network else matched_w
        agreed_w = _agreed(first_w, second_w)
        proposed_w = np.stack([agreed_w, first_w - agreed_w, second_w - agreed_w, matched_w - agreed_w], axis=2)
        returns_w = np.repeat((returns(shown) * last_w)[:, None], self.leads, axis=1)
        columns = np.dstack([proposed_w, returns_w])
        weighed_w = self._weights.weigh(batch, columns, self._peers.groups(batch.tracks), states(shown))
        node_w = np.maximum(last_w + _agreed(*weighed_w), 0)

        heeded = np.array([track.twin for track in batch.tracks]) & (matches.latest.distance < TWIN_DISTANCE)
        return node_w, np.maximum(node_w, heeded[:, None] * (last_w + matches.latest.change_w))

    def _keep(self, seen: _Seen) -> None:
        self._seen.append(seen)
        self._seen_rows += len(seen.steps)
        while self._seen_rows - len(self._seen[0].steps) >= KEPT_ROWS:
            self._seen_rows -= len(self._seen.popleft().steps)

    def fit(self) -> dict[str, Array]:
        if not self._seen:
            return {}
        tracks = [track for seen in self._seen for track in seen.tracks]
        future_w = windows(tracks, np.concatenate([seen.steps for seen in self._seen]).tolist(), self.leads)
        chosen = thinned(np.flatnonzero(~np.isnan(future_w).all(axis=1)), FITTED_ROWS)
        if len(chosen) < FEWEST_ROWS:
            return {}
        shown = Features(
            *(np.concatenate(part)[chosen] for part in zip(*(s.features for s in self._seen), strict=True))
        )
        changes = future_w[chosen] / shown.last_w[:, None] - 1
        knots = np.unique(np.geomspace(1, self.leads, 9).round().astype(int) - 1).tolist()
        trees = LeadTrees.fit(shown.rows, changes, knots=knots, rounds=50, options={"colsample_bynode": 0.5})
        return trees.arrays("trees.") | (self._fit_network(shown, changes) if self._use_network else {})

    def _fit_network(self, shown: Features, changes: Array) -> dict[str, Array]:
        import torch

        from hpcpower.forecast.running.networks import Shared

        sizes = (shown.rows.shape[1], shown.levels.shape[1] + shown.paths.shape[2], self.leads)
        network = neural.build(lambda: Shared(*sizes))
        network.centre[-1] = float(shown.rows[:, -1].mean())

        def loss(rows: "Tensor", levels: "Tensor", paths: "Tensor", weights: "Tensor", truth: "Tensor") -> "Tensor":
            return neural.masked_mean(lambda known: torch.abs(network(rows, levels, paths) - known) * weights, truth)

        arrays = [*shown[:3], shown.last_w[:, None] / shown.last_w.mean(), changes]
        # Whole stretches of time are held out, since neighbouring rows share their outcomes.
        held = np.arange(len(changes)) * 100 // len(changes) % 10 == 4
        epochs = min(ROWS_SHOWN // len(changes), 40)
        budget = neural.Budget(epochs=epochs, seconds=120, patience=10, learning_rate=5e-3)
        neural.train(network, loss, [each[~held] for each in arrays], [each[held] for each in arrays], budget)
        return neural.weights_of(network, "network.") | {"network_sizes": np.array(sizes)}

    def install(self, arrays: Mapping[str, Array]) -> None:
        if self._use_network and "network_sizes" in arrays:
            from hpcpower.forecast.running.networks import Shared

            self._network = neural.build(lambda: Shared(*arrays["network_sizes"].tolist()), arrays, "network.")
        self._trees = LeadTrees.from_arrays(arrays, "trees.")
