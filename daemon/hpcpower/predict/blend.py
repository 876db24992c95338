"""Weighs the sources of an estimate by their recent error on jobs that they had not seen."""

from collections.abc import Sequence
from math import expm1

from hpcpower.predict.recent import ABSENT

SOURCES = (
    "model",
    "model of long jobs",
    "name and request tokens",
    "latest similar jobs",
    "all similar jobs",
    "running siblings",
)
MODEL, SUSTAINED, BY_TOKENS, LATEST, LASTING, RUNNING = range(len(SOURCES))
# Each setting learns its own weights, from these. A job on several nodes is likely to be a long one.
ALONE, WITH_SIBLINGS, SEVERAL_NODES, SEVERAL_WITH_SIBLINGS, NEWCOMER = range(5)
FIRST_WEIGHTS = {
    ALONE: (1.0, 0.1, 0.02, 0.02, 0.6, 3.0),
    WITH_SIBLINGS: (1.0, 0.5, 0.1, 0.2, 0.05, 3.0),
    SEVERAL_NODES: (1.0, 2.5, 0.3, 0.1, 0.05, 3.0),
    SEVERAL_WITH_SIBLINGS: (1.0, 2.5, 0.3, 0.1, 0.05, 3.0),
    NEWCOMER: (0.05, 0.01, 0.01, 1.0, 0.01, 3.0),
}
SHARPNESS = 7  # a source with a tenth more error gets half the weight
MEMORY = 0.0001
PRIOR_ERROR = 2.0


def shares(sources: Sequence[float], weights: Sequence[float]) -> list[float]:
    given = [0.0 if source == ABSENT else weight for source, weight in zip(sources, weights, strict=True)]
    total = sum(given)
    return [weight / total for weight in given]


class SourceErrors:
    """Sources speak for different jobs, so each is measured against the blend on those that it spoke for."""

    def __init__(self) -> None:
        self._own = [0.0] * len(SOURCES)
        self._blended = [0.0] * len(SOURCES)

    def add(self, sources: Sequence[float], blended: float, truth: float, weight: float) -> None:
        own, others, error = self._own, self._blended, weight * abs(expm1(blended - truth))
        for index, source in enumerate(sources):
            if source != ABSENT:
                own[index] += weight * abs(expm1(source - truth)) - MEMORY * own[index]
                others[index] += error - MEMORY * others[index]

    def weights(self, setting: int) -> tuple[float, ...]:
        return tuple(
            first * ((blended + PRIOR_ERROR) / (own + PRIOR_ERROR)) ** SHARPNESS
            for first, own, blended in zip(FIRST_WEIGHTS[setting], self._own, self._blended, strict=True)
        )
