"""The GPU models that need no torch."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from hpcpower.forecast.gpu.settings import NETWORKS, GpuSettings
from hpcpower.forecast.gpu.windows import Examples, Guess, Past
from hpcpower.learning.analogues import lead_rows, middle, sequels
from hpcpower.learning.forest import Array
from hpcpower.learning.lead_trees import LeadTrees
from hpcpower.learning.neural import require_torch
from hpcpower.learning.windows import thinned

RIDGE_ALPHA = (3.0, 1.0)  # the paper's, for power and utilisation
TREE_ROWS = 250_000
TREE_ROUNDS = 40
TREE_OPTIONS = {"max_depth": 7, "eta": 0.25}


class Member(Protocol):
    def fit(self, training: Examples, validation: Examples) -> None: ...

    def predict(self, past: Past) -> Guess: ...

    def arrays(self, prefix: str) -> dict[str, Array]: ...

    def load(self, arrays: Mapping[str, Array], prefix: str) -> None: ...


def new_member(name: str, settings: GpuSettings, channels: tuple[int, ...]) -> Member:
    if name in NETWORKS:
        require_torch(name)
        from hpcpower.forecast.gpu.networks import NetworkMember

        return NetworkMember(name, settings, channels)
    if name == "ridge":
        return Ridge(channels)
    return Trees(len(channels)) if name == "trees" else Untrained(name)


class Untrained:
    def __init__(self, name: str) -> None:
        self._name = name

    def fit(self, training: Examples, validation: Examples) -> None:
        pass

    def predict(self, past: Past) -> Guess:
        return Guess(past.analogue if self._name == "analogue" else past.values[:, -1:].repeat(past.horizon, axis=1))

    def arrays(self, prefix: str) -> dict[str, Array]:
        return {}

    def load(self, arrays: Mapping[str, Array], prefix: str) -> None:
        pass


class Ridge:
    """On the flattened window."""

    def __init__(self, channels: tuple[int, ...]) -> None:
        self._alphas = [RIDGE_ALPHA[channel] for channel in channels]
        self._weights = np.empty(0, np.float32)

    def fit(self, training: Examples, validation: Examples) -> None:
        rows, weights = self._rows(training.past).astype(np.float64), []
        for channel, alpha in enumerate(self._alphas):
            change = training.future[:, :, channel] - training.past.values[:, -1:, channel]
            whole = ~np.isnan(change).any(axis=1)
            known = rows[whole]
            weights.append(np.linalg.solve(known.T @ known + alpha * np.eye(rows.shape[1]), known.T @ change[whole]))
        self._weights = np.stack(weights, axis=-1).astype(np.float32)

    def predict(self, past: Past) -> Guess:
        return Guess(past.values[:, -1:] + np.tensordot(self._rows(past), self._weights, 1))

    def arrays(self, prefix: str) -> dict[str, Array]:
        return {prefix + "weights": self._weights}

    def load(self, arrays: Mapping[str, Array], prefix: str) -> None:
        self._weights = arrays[prefix + "weights"]

    @staticmethod
    def _rows(past: Past) -> Array:
        return np.column_stack([past.values.reshape(len(past), -1), np.ones(len(past), np.float32)])


class Trees:
    """They correct the analogue forecast, which carries the rhythm that trees on plain lags learn poorly."""

    def __init__(self, channels: int) -> None:
        self._channels = range(channels)
        self._trees: list[LeadTrees] = []

    def fit(self, training: Examples, validation: Examples) -> None:
        def table(examples: Examples, channel: int, most: int) -> tuple[Array, Array]:
            error = (examples.future - examples.past.analogue)[:, :, channel].reshape(-1, 1)
            kept = thinned(np.arange(len(error)), most)
            return _features(examples.past, channel)[kept], error[kept]

        self._trees = [
            LeadTrees.fit(
                *table(training, channel, TREE_ROWS),
                table(validation, channel, TREE_ROWS // 4),
                rounds=TREE_ROUNDS,
                options=TREE_OPTIONS,
            )
            for channel in self._channels
        ]

    def predict(self, past: Past) -> Guess:
        errors = [trees.predict(_features(past, channel)) for channel, trees in enumerate(self._trees)]
        return Guess(past.analogue + np.hstack(errors).reshape(past.analogue.shape))

    def arrays(self, prefix: str) -> dict[str, Array]:
        return {k: v for n, trees in enumerate(self._trees) for k, v in trees.arrays(f"{prefix}{n}.").items()}

    def load(self, arrays: Mapping[str, Array], prefix: str) -> None:
        self._trees = [LeadTrees.from_arrays(arrays, f"{prefix}{channel}.") for channel in self._channels]


def _features(past: Past, channel: int) -> Array:
    values, base, followed = past.values[:, :, channel], past.analogue[:, :, channel], past.sequels[..., channel]
    rows, leads = np.arange(len(past))[:, None], np.arange(past.horizon)
    recent = np.sort(values[:, -max(past.horizon, 8) :], axis=1)
    levels = [values[:, -1], middle(values[:, -5:], 1), recent[:, 0], recent[:, recent.shape[1] // 2], recent[:, -1]]
    others = [followed[0], followed[1], followed.max(axis=0), followed.min(axis=0)]
    others += [middle(sequels(values, past.short.lags, past.horizon))]
    others += [base[:, np.clip(leads + shift, 0, leads[-1])] for shift in (-2, 2)]
    # How far the level has moved since the matches: at this step, and over the last few.
    drifts = [values[:, -1 - back] - middle(values[rows, -1 - back - past.long.lags], 1) for back in (0, 1)]
    return lead_rows(
        [base, *(other - base for other in others), *(level[:, None] - base for level in levels)],
        [
            *(past.long.distances[:, 0], past.long.distances[:, -1], past.short.distances[:, 0], past.long.lags[:, 0]),
            *(*drifts, values[:, -1] - values[:, -2], *past.values[:, -1].T),
        ],
    )
