"""The models of Suzuki et al. (2021) for running jobs: TPC, PROB, CTPC, VRNN and INTEG."""

from collections.abc import Mapping, Sequence

import numpy as np

from hpcpower.forecast.running.ledger import Batch, Ledger
from hpcpower.forecast.running.method import Method
from hpcpower.forecast.running.topics import CANDIDATES, Topics
from hpcpower.forecast.running.tracks import Track, kin_windows, recent, windows
from hpcpower.forecast.running.vrnn import Vrnn
from hpcpower.forecast.settings import NEED_TORCH
from hpcpower.learning import neural
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import filled

COMPARED = 6


def continued(tracks: Sequence[Track], firsts: Sequence[int], steps: int) -> Array:
    """Past jobs' curves from step `first` on. One that has ended by then goes on at its last value."""
    rows = filled(windows(tracks, firsts, steps))
    return np.where(np.isnan(rows), np.array([track.values[-1] for track in tracks])[:, None], rows)


def _mean_gap(gaps: Array) -> Array:
    """Over the last axis; infinite where nothing could be compared."""
    counts = np.count_nonzero(~np.isnan(gaps), axis=-1)
    return np.where(counts > 0, np.nansum(np.abs(gaps), axis=-1) / np.maximum(counts, 1), np.inf)


class PaperModel(Method):
    learns = True

    def __init__(self, name: str, leads: int) -> None:
        super().__init__(leads)
        if name in NEED_TORCH:
            neural.require_torch(name)
        self._name = name
        self.topics = Topics()
        self._vrnn = Vrnn(leads) if name in NEED_TORCH else None
        self._vrnn_said = Ledger(COMPARED, COMPARED)

    def members(self) -> list[str]:
        if self._vrnn and not self._vrnn.ready:
            return ["ctpc" if self._name == "integ" else "persistence"]
        return ["ctpc", "vrnn"] if self._name == "integ" else [self._name]

    def started(self, track: Track) -> None:
        if self._name != "vrnn":
            track.kin = self.topics.similar(track.job.request, ranked=self._name == "prob")

    def remember(self, track: Track) -> None:
        self.topics.remember(track)
        if self._vrnn:
            self._vrnn.remember(track)

    def forecast(self, batch: Batch) -> tuple[Array, Array]:
        if self._vrnn and self._name == "vrnn":
            node_w = self._vrnn.forecast(batch)
            return node_w, node_w
        chosen, gap_w = np.zeros(len(batch.tracks), int), np.zeros(len(batch.tracks))
        if self._name in ("ctpc", "integ"):
            gaps = _mean_gap(
                kin_windows(batch.tracks, CANDIDATES, COMPARED, 0) - recent(batch.tracks, COMPARED)[:, None]
            )
            chosen, gap_w = gaps.argmin(axis=1), gaps.min(axis=1)
        # A job with no candidate stands in for one, which makes it persistence.
        followed = [track.kin[n] if track.kin else track for track, n in zip(batch.tracks, chosen, strict=True)]
        node_w = continued(followed, batch.steps.tolist(), self.leads)
        if self._vrnn and self._vrnn.ready:
            learnt_w = self._vrnn.forecast(batch)
            better = (self._vrnn_gap_w(batch, learnt_w) < gap_w) | np.isinf(gap_w)
            node_w = np.where(better[:, None], learnt_w, node_w)
        return node_w, node_w

    def _vrnn_gap_w(self, batch: Batch, learnt_w: Array) -> Array:
        """The network's mean error one step ahead, over the last six steps."""
        # Each entry is the forecast of the next step, and then the errors of those before it.
        said = self._vrnn_said.due(batch)[:, 0]
        errors = np.column_stack([batch.last_w - said[:, 0], said[:, 1:]])
        self._vrnn_said.record(batch, np.column_stack([learnt_w[:, 0], errors[:, :-1]])[:, None])
        return _mean_gap(errors)

    def fit(self) -> dict[str, Array]:
        arrays = self.topics.fit(fields=self._name != "tpc")
        return arrays and arrays | (self._vrnn.fit() if self._vrnn else {})

    def install(self, arrays: Mapping[str, Array]) -> None:
        self.topics.install(arrays)
        if self._vrnn:
            self._vrnn.install(arrays)
