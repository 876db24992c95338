"""The three branches of the hybrid. docs/load-forecasts.md gives their formulas. Importing this loads torch."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpcpower.forecast.load.graph import KINDS

SAMPLING_FACTOR = 3


def probsparse_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """(rows, heads, steps, size). Only the c ln L most selective queries attend; the rest get the values' mean.

    Selectivity is judged on evenly spaced keys, not random ones, so that a forecast can be repeated.
    """
    steps, size = queries.shape[2:]
    count = min(steps, max(1, math.ceil(SAMPLING_FACTOR * math.log(steps))))
    with torch.no_grad():
        sampled = queries @ keys[:, :, torch.linspace(0, steps - 1, count).long()].mT
        active = (sampled.amax(dim=3) - sampled.mean(dim=3)).topk(count).indices[..., None].expand(-1, -1, -1, size)
    attended = (queries.gather(2, active) @ keys.mT / math.sqrt(size)).softmax(dim=3) @ values
    return values.mean(dim=2, keepdim=True).expand_as(values).scatter(2, active, attended)


class _InformerLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.norm, self.project, self.merge = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.project(self.norm(tokens)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + self.merge(probsparse_attention(*parts).transpose(1, 2).flatten(2))
        return torch.add(tokens, self.feed(tokens))


class Informer(nn.Module):
    """Distilling halves the sequence between layers."""

    def __init__(self, inputs: int, tokens: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(inputs, width)
        self.position = nn.Parameter(0.1 * torch.randn(tokens, width))
        self.layers = nn.ModuleList(_InformerLayer(width, heads) for _ in range(layers))
        self.distilling = nn.ModuleList(
            nn.Sequential(nn.Conv1d(width, width, 3, padding=1), nn.ELU(), nn.MaxPool1d(3, stride=2, padding=1))
            for _ in range(layers - 1)
        )

    def forward(self, steps: Tensor) -> Tensor:
        tokens: Tensor = self.embedding(steps.reshape(len(steps), len(self.position), -1)) + self.position
        for number, layer in enumerate(self.layers):
            tokens = layer(self.distilling[number - 1](tokens.mT).mT if number else tokens)
        return tokens


class RecentLstm(nn.Module):
    """Bidirectional, over the recent steps and their first differences."""

    def __init__(self, inputs: int, steps: int, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(2 * inputs, width // 2, batch_first=True, bidirectional=True)
        self.position = nn.Parameter(0.1 * torch.randn(steps, width))

    def forward(self, steps: Tensor) -> Tensor:
        both = torch.cat([steps, steps.diff(dim=1, prepend=steps[:, :1])], dim=2)
        return torch.add(self.lstm(both)[0], self.position)


class GraphAttention(nn.Module):
    """Over a node, which comes first, and its neighbours. The kind of an edge adds to its score and its message."""

    def __init__(self, inputs: int, width: int, heads: int) -> None:
        super().__init__()
        self.project, self.kind = nn.Linear(inputs, width), nn.Embedding(KINDS, width)
        self.score = nn.Parameter(0.1 * torch.randn(2, heads, width // heads))

    def forward(self, states: Tensor, kinds: Tensor) -> tuple[Tensor, Tensor]:
        """One token, and the attention over the neighbours."""
        messages = (self.project(states) + self.kind(kinds.clamp(min=0))).unflatten(2, self.score.shape[1:])
        scores = (messages[:, :1] * self.score[0]).sum(dim=3) + (messages * self.score[1]).sum(dim=3)
        attention = functional.leaky_relu(scores, 0.2).masked_fill(kinds[..., None] < 0, -math.inf).softmax(dim=1)
        return functional.elu((attention[..., None] * messages).sum(dim=1)).flatten(1)[:, None], attention.mean(dim=2)
