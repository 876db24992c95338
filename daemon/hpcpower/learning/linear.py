"""A linear model over hashed tokens that learns one example at a time."""

import zlib
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from hpcpower.learning.forest import Array

SLOTS = 1 << 17
STEP = 0.6
LARGEST_ERROR = 0.1  # an outlier teaches no more than this


def slots(tokens: Sequence[str], context: str) -> Array:
    """Each token counts alone and together with the context. The hash is the same in every process."""
    seed = zlib.crc32(context.encode())
    encoded = list(map(str.encode, tokens))
    return np.asarray(np.array([*map(zlib.crc32, encoded), *map(zlib.crc32, encoded, repeat(seed))]) % SLOTS)


class OnlineLinear:
    def __init__(self) -> None:
        self._weights = np.zeros(SLOTS, np.float32)
        self._level: float | None = None

    def predict(self, slots: Array) -> float | None:
        return None if self._level is None else self._level + sum(self._weights[slots].tolist())

    def learn(self, slots: Array, truth: float) -> None:
        if (guess := self.predict(slots)) is None:
            self._level = truth
        else:
            self._weights[slots] += STEP * min(max(truth - guess, -LARGEST_ERROR), LARGEST_ERROR) / len(slots)
