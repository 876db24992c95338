"""Rolling conformal bounds."""

import math
from bisect import bisect_left, insort
from collections import deque

COVERAGE = 0.95
WINDOW = 10_000
# Errors come in runs, which a plain rolling quantile covers too seldom; so each miss raises the level for a while
# (adaptive conformal inference, Gibbs and Candes, 2021).
LEVEL_STEP = 0.0001
LOWEST_LEVEL, HIGHEST_LEVEL = 0.94, 0.999


class RollingBound:
    """Learns the margin by which an estimate must be raised to cover 95% of outcomes."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []
        self._level = COVERAGE

    def add(self, excess: float, covered: bool) -> None:
        """`excess` is the outcome less the estimate; `covered` says whether the bound given at the time held."""
        if len(self._recent) == WINDOW:
            del self._sorted[bisect_left(self._sorted, self._recent.popleft())]
        self._recent.append(excess)
        insort(self._sorted, excess)
        self._level = min(max(self._level + LEVEL_STEP * (COVERAGE - covered), LOWEST_LEVEL), HIGHEST_LEVEL)

    def margin(self) -> float | None:
        """None until there are enough outcomes to promise the coverage."""
        count = len(self._sorted)
        if count * (1 - COVERAGE) < 1:
            return None
        return self._sorted[min(math.ceil((count + 1) * self._level), count) - 1]
