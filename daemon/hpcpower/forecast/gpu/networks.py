"""The networks of Coleman, Parry and Sosonkina (2025). Importing this loads torch."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hpcpower.forecast.gpu.settings import GpuSettings
from hpcpower.forecast.gpu.windows import Examples, Guess, Past
from hpcpower.learning import neural
from hpcpower.learning.forest import Array

PINBALL_LEVELS = (0.65, 0.5)  # for power, where too low a forecast costs more, and for utilisation
HORIZON_DECAY = 0.05
SLOPE_WEIGHT = 0.2
SMALLEST_SCALE = 0.003
BATCH = 128
RATES = {"rnn": 3e-3, "lstm": 8e-3, "transformer": 3e-3, "transformer-t": 3e-3}


class _Network(nn.Module):
    """Reads patches of the window about its mean, and gives (rows, leads, channels, parameters) in one pass."""

    def __init__(self, settings: GpuSettings, channels: int, encoded: int, parameters: int = 1) -> None:
        super().__init__()
        self._patches, self._patch = settings.context // settings.patch, settings.patch
        self._shape = (settings.horizon, channels, parameters)
        self.head = nn.Linear(encoded, settings.horizon * channels * parameters)

    def encode(self, patches: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, past: Tensor) -> Tensor:
        level = past[:, -2 * self._shape[0] :].mean(dim=1, keepdim=True)
        patches = (past[:, -self._patches * self._patch :] - level).reshape(len(past), self._patches, -1)
        patches = torch.cat([patches, level.expand(-1, self._patches, -1) / 3], dim=2)
        output: Tensor = self.head(self.encode(patches)).reshape(-1, *self._shape)
        return torch.cat([output[..., :1] + level[..., None], output[..., 1:]], dim=3)


class Recurrent(_Network):
    def __init__(self, settings: GpuSettings, channels: int, layer: type[nn.RNN] | type[nn.LSTM]) -> None:
        super().__init__(settings, channels, settings.units[-1])
        sizes = ((settings.patch + 1) * channels, *settings.units)
        self.layers = nn.ModuleList(layer(inputs, units, batch_first=True) for inputs, units in pairwise(sizes))
        self.dropout = nn.Dropout(settings.dropout)
        # As Keras starts them, which the paper used. With torch's own start a stack takes many epochs to get going.
        for name, weights in self.layers.named_parameters():
            if "weight" in name:
                (nn.init.orthogonal_ if "hh" in name else nn.init.xavier_uniform_)(weights)
            elif layer is nn.LSTM and "ih" in name:
                nn.init.ones_(weights.chunk(4)[1].detach())  # the forget gate

    def encode(self, patches: Tensor) -> Tensor:
        for layer in self.layers:
            patches = self.dropout(layer(patches)[0])
        return patches[:, -1]


class Transformer(_Network):
    """Decoder-only: each patch attends to those before it, and the newest few give the forecast."""

    def __init__(self, settings: GpuSettings, channels: int, parameters: int) -> None:
        width, count = settings.width, settings.context // settings.patch
        self._read = min(4, count)
        super().__init__(settings, channels, self._read * width, parameters)
        self.embedding = nn.Linear((settings.patch + 1) * channels, width)
        self.position = nn.Parameter(0.1 * torch.randn(count, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, settings.heads, 4 * width, settings.dropout, batch_first=True, norm_first=True
            )
            for _ in range(settings.layers)
        )

    def encode(self, patches: Tensor) -> Tensor:
        tokens: Tensor = self.embedding(patches) + self.position
        later = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        for layer in self.layers:
            tokens = layer(tokens, later, is_causal=True)
        return tokens[:, -self._read :].flatten(1)


def pinball_loss(point: Tensor, truth: Tensor, levels: Tensor) -> Tensor:
    return neural.masked_mean(lambda y: torch.maximum(levels * (y - point), (levels - 1) * (y - point)), truth)


def horizon_loss(point: Tensor, truth: Tensor) -> Tensor:
    weights = torch.exp(-HORIZON_DECAY * torch.arange(point.shape[1], device=point.device))[:, None]
    level = neural.masked_mean(lambda y: (y - point).abs() * weights / weights.mean(), truth)
    return level + SLOPE_WEIGHT * neural.masked_mean(lambda y: (y - point.diff(dim=1)).abs(), truth.diff(dim=1))


def student_loss(output: Tensor, truth: Tensor) -> Tensor:
    scale, freedom = functional.softplus(output[..., 1]) + SMALLEST_SCALE, 2 + functional.softplus(output[..., 2])
    student = torch.distributions.StudentT(freedom, output[..., 0], scale, validate_args=False)
    return neural.masked_mean(lambda y: -student.log_prob(y), truth)  # type: ignore[no-untyped-call]


class NetworkMember:
    def __init__(self, name: str, settings: GpuSettings, channels: tuple[int, ...]) -> None:
        self._name, self._settings, self._channels = name, settings, channels
        self._network = neural.build(self._make)

    def _make(self) -> _Network:
        if self._name in ("rnn", "lstm"):
            return Recurrent(self._settings, len(self._channels), nn.RNN if self._name == "rnn" else nn.LSTM)
        return Transformer(self._settings, len(self._channels), 3 if self._name == "transformer-t" else 1)

    def _loss(self, past: Tensor, truth: Tensor) -> Tensor:
        output = self._network(past)
        if self._name == "transformer-t":
            return student_loss(output, truth)
        if self._name == "transformer":
            return horizon_loss(output[..., 0], truth)
        return pinball_loss(output[..., 0], truth, past.new_tensor([PINBALL_LEVELS[n] for n in self._channels]))

    def fit(self, training: Examples, validation: Examples) -> None:
        budget = neural.Budget(
            self._settings.epochs, self._settings.train_s, patience=6, batch=BATCH, learning_rate=RATES[self._name]
        )
        arrays = [[each.past.values, each.future] for each in (training, validation)]
        neural.train(self._network, self._loss, arrays[0], arrays[1], budget)

    def predict(self, past: Past) -> Guess:
        output = neural.infer(self._network, [past.values], batch=256)
        spread = np.logaddexp(0, output[..., 1]) + SMALLEST_SCALE if self._name == "transformer-t" else None
        return Guess(output[..., 0], spread)

    def arrays(self, prefix: str) -> dict[str, Array]:
        return neural.weights_of(self._network, prefix)

    def load(self, arrays: Mapping[str, Array], prefix: str) -> None:
        self._network = neural.build(self._make, arrays, prefix)
