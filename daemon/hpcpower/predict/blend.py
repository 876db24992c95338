"""Weighs the sources of an estimate by their recent error on jobs that they had not seen."""

from collections.abc import Sequence

from hpcpower.predict.recent import ABSENT
from hpcpower.predict.traits import GROUPS

SOURCES = ("model", "running siblings", "name and request tokens", *GROUPS)
MODEL, RUNNING = 0, 1
FIRST_WEIGHTS = (30.0, 30.0, 1.0, 30.0, 10.0, 10.0, 1.0, 1.0, 0.3, 0.1, 0.03)
SHARPNESS = 4
MEMORY = 0.002
PRIOR_ERROR = 0.5


def blend(sources: Sequence[float], weights: Sequence[float]) -> float:
    total = weight_sum = 0.0
    for source, weight in zip(sources, weights, strict=True):
        if source != ABSENT:
            total += source * weight
            weight_sum += weight
    return total / weight_sum


def shares(sources: Sequence[float], weights: Sequence[float]) -> list[float]:
    return [weight * (source != ABSENT) for source, weight in zip(sources, weights, strict=True)]


class SourceErrors:
    """Sources speak for different jobs, so each is measured against the blend on those that it spoke for."""

    def __init__(self) -> None:
        self._own = [0.0] * len(SOURCES)
        self._blended = [0.0] * len(SOURCES)

    def add(self, sources: Sequence[float], blended: float, truth: float) -> None:
        own, others, error = self._own, self._blended, abs(blended - truth)
        for index, source in enumerate(sources):
            if source != ABSENT:
                own[index] += abs(source - truth) - MEMORY * own[index]
                others[index] += error - MEMORY * others[index]

    def weights(self) -> tuple[float, ...]:
        return tuple(
            first * ((blended + PRIOR_ERROR) / (own + PRIOR_ERROR)) ** SHARPNESS
            for first, own, blended in zip(FIRST_WEIGHTS, self._own, self._blended, strict=True)
        )
