"""What the live forecasts share: their files, and when to refit."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import structlog

from hpcpower.domain.errors import HpcpowerError

Saved = TypeVar("Saved")
# While history is short, a refit also follows each time that it has grown this many times.
GROWTH = 4

log = structlog.get_logger()


def restored(path: Path, from_bytes: Callable[[bytes], Saved]) -> Saved | None:
    """None for a file that is absent or unusable, since all of it can be learnt again."""
    try:
        return from_bytes(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, HpcpowerError) as error:
        log.warning("ignoring a forecast's file", path=str(path), detail=str(error))
        return None


class Refits:
    def __init__(self, period_s: float, fewest_steps: int) -> None:
        self._period_s, self._fewest_steps = period_s, fewest_steps
        self._last_s, self._steps = -math.inf, 0

    @property
    def begun(self) -> bool:
        return math.isfinite(self._last_s)

    def due(self, now_s: float, steps: int) -> bool:
        grown = steps >= GROWTH * self._steps
        return steps >= self._fewest_steps and (grown or abs(now_s - self._last_s) >= self._period_s)

    def started(self, now_s: float, steps: int) -> None:
        self._last_s, self._steps = now_s, steps
