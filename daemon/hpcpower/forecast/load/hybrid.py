"""The Informer-LSTM-GNN hybrid and its losses. Importing this loads torch."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hpcpower.forecast.load.cluster import CHANNELS
from hpcpower.forecast.load.examples import Examples, Moments
from hpcpower.forecast.load.layers import GraphAttention, Informer, RecentLstm
from hpcpower.forecast.load.settings import METRICS, LoadSettings
from hpcpower.learning import neural
from hpcpower.learning.forest import Array
from hpcpower.learning.windows import filled, thinned

NEIGHBOURS = 8
NEIGHBOUR_OFFSETS = np.array([-12, -3, -1, 0])
BINS = 6  # on which attention over sequences of different lengths is compared
TERM_WEIGHTS = {"temporal": 0.1, "cross-modal": 0.1, "entropy": 0.01}
BATCH = 128
# A long context leaves room for fewer windows.
MAX_INPUT_VALUES = 60_000_000


class Hybrid(nn.Module):
    def __init__(self, settings: LoadSettings) -> None:
        super().__init__()
        width, heads, count, without = settings.width, settings.heads, len(CHANNELS), settings.without
        self._recent, self._without = settings.recent, without
        tokens = settings.context // settings.patch
        self._long = tokens * settings.patch
        if "informer" not in without:
            self.informer = Informer(settings.patch * count, tokens, width, settings.layers, heads)
        if "lstm" not in without:
            self.lstm = RecentLstm(count, settings.recent, width)
        if "gnn" not in without:
            self.gnn = GraphAttention(len(NEIGHBOUR_OFFSETS) * count, width, heads)
        self.state = nn.Linear(3 * count, width)
        self.norm, self.fusion = nn.LayerNorm(width), nn.MultiheadAttention(width, heads, batch_first=True)
        self.queries, self.keys = nn.Parameter(torch.randn(len(METRICS), width)), nn.Linear(width, width)
        self.sharpness = nn.Parameter(torch.tensor(5.0))
        self.mix = nn.Sequential(nn.Linear((len(METRICS) + 1) * width, 4 * width), nn.GELU())
        self.head = nn.Linear(4 * width, settings.horizon * len(METRICS))
        # Training starts from persistence.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.log_noise = nn.Parameter(torch.zeros(len(METRICS)))
        self.to_time = nn.Linear(NEIGHBOURS, BINS)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.attend(*inputs)[0]

    def attend(self, past: Tensor, state: Tensor, near: Tensor, kinds: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The changes, and each branch's distribution of attention."""
        branches, attention = {}, {}
        if "informer" not in self._without:
            branches["informer"] = self.informer(past[:, -self._long :])
        if "lstm" not in self._without:
            branches["lstm"] = self.lstm(past[:, -self._recent :])
        if "gnn" not in self._without:
            branches["gnn"], attention["gnn"] = self.gnn(near, kinds)
        own = self.state(state)[:, None]
        tokens = torch.cat(list(branches.values()), dim=1) + own
        if "self-attention" not in self._without:
            normed = self.norm(tokens)
            tokens = tokens + self.fusion(normed, normed, normed, need_weights=False)[0]
        scores = functional.normalize(self.queries, dim=1) @ functional.normalize(self.keys(tokens), dim=2).mT
        scores = scores * (0 if "cross-attention" in self._without else self.sharpness)
        for name, end in zip(branches, accumulate(each.shape[1] for each in branches.values()), strict=True):
            if name != "gnn":
                attention[name] = scores[:, :, end - branches[name].shape[1] : end].softmax(dim=2).mean(dim=1)
        # Attention is slow to find the newest step, so each branch's last token also goes straight to the head.
        newest = sum((each[:, -1:] for each in branches.values()), own)
        contexts = torch.cat([scores.softmax(dim=2) @ tokens, newest], dim=1)
        return self.head(self.mix(contexts.flatten(1))).unflatten(1, (-1, len(METRICS))), attention

    def loss(self, truth: Tensor, weights: Tensor, *inputs: Tensor) -> Tensor:
        """Validation is on the errors alone, which is what the model is for."""
        change, attention = self.attend(*inputs)
        known = ~truth.isnan()
        counts = known.sum(dim=(0, 1))
        errors = ((truth.nan_to_num() - change).abs() * weights[:, None] * known).sum(dim=(0, 1)) / counts.clamp(min=1)
        if not self.training:
            return errors.sum()
        if "uncertainty" not in self._without:
            errors = (errors * torch.exp(-self.log_noise) + self.log_noise) * (counts > 0)
        terms = self.consistency(attention)
        return errors.sum() + sum(TERM_WEIGHTS[name] * terms[name] for name in terms if name not in self._without)

    def consistency(self, attention: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The terms of the attention-consistency loss that the branches present allow."""
        timed = [functional.adaptive_avg_pool1d(each, BINS) for name, each in attention.items() if name != "gnn"]
        timed = [each / each.sum(dim=1, keepdim=True) for each in timed]
        negentropy = [(each * (each + 1e-9).log()).sum(dim=1).mean() for each in attention.values()]
        terms = {"entropy": torch.stack(negentropy).mean()}
        if len(timed) == 2:
            terms["temporal"] = (timed[0] - timed[1]).square().sum(dim=1).mean()
        if timed and "gnn" in attention:
            projected = self.to_time(attention["gnn"]).softmax(dim=1)
            terms["cross-modal"] = (projected - torch.stack(timed).mean(dim=0)).square().sum(dim=1).mean()
        return terms


class HybridMember:
    def __init__(self, settings: LoadSettings) -> None:
        self._settings = settings
        self._network = neural.build(lambda: Hybrid(settings))

    def fit(self, training: Examples, validation: Examples) -> None:
        settings = self._settings
        most = min(settings.max_windows, MAX_INPUT_VALUES // (settings.context * len(CHANNELS)))
        # Each metric's errors count as in its own units, as a share of what persistence makes.
        made = np.abs(training.change) * training.moments.scale[:, None, : len(METRICS)]
        usual = np.nansum(made, axis=(0, 1)) / np.maximum((made == made).sum(axis=(0, 1)), 1)
        arrays = []
        for examples, count in ((training, most), (validation, most // 4 + 1)):
            moments, change = examples.take(thinned(np.arange(len(examples.change)), count))
            weights = moments.scale[:, : len(METRICS)] / np.where(usual > 0, usual, np.inf)
            arrays.append([change, weights, *self._inputs(moments)])
        budget = neural.Budget(settings.epochs, settings.train_s, patience=3, batch=BATCH)
        neural.train(self._network, self._network.loss, arrays[0], arrays[1], budget)

    def catch_up(self, everything: Examples) -> None:
        pass

    def predict(self, moments: Moments) -> Array:
        return neural.infer(self._network, self._inputs(moments), batch=256)

    def arrays(self, prefix: str) -> dict[str, Array]:
        return neural.weights_of(self._network, prefix)

    def load(self, arrays: Mapping[str, Array], prefix: str) -> None:
        self._network = neural.build(lambda: Hybrid(self._settings), arrays, prefix)

    def _inputs(self, moments: Moments) -> list[Array]:
        count = len(moments.origins)
        parts = [self._part(moments.take(slice(at, at + 2000))) for at in range(0, count, 2000)]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _part(self, moments: Moments) -> list[Array]:
        cluster, origins, last, scale, spread = moments

        def squashed(values: Array) -> Array:
            return np.asarray(np.nan_to_num(np.arcsinh(values)), np.float32)

        past = (filled(cluster.carried.past(origins, self._settings.context)) - last[:, None]) / scale[:, None]
        missing = np.isnan(cluster.recorded(origins))
        state = np.hstack([squashed(last / spread), squashed(10 * scale / spread), missing])
        node, step = np.divmod(origins, cluster.steps)
        others, kinds = cluster.graph.neighbours(node, cluster.time_s(origins), NEIGHBOURS)
        near = cluster.carried.at((others * cluster.steps + step[:, None]).ravel(), NEIGHBOUR_OFFSETS)
        near = (near.reshape(len(origins), -1, len(CHANNELS)) - last[:, None]) / spread
        return [squashed(past), state, squashed(3 * near).reshape(len(origins), NEIGHBOURS, -1), kinds]
