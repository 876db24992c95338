"""The guard band: how far power has run past reservations, and for what share of the time."""

import math
from collections.abc import Mapping
from typing import Any

from hpcpower.budget.settings import ControlSettings

BIN_RATIO = 1.05
# A record is broken sooner or later, and the quantile of a short history is its record.
MARGIN = 1.1
YOUTH_S = 86400.0


class Guard:
    """Learns the overshoot that a full queue would have caused with no guard band.

    A scheduler refills freed watts at once, but cannot take back those that running jobs then claim: that debt
    stays until jobs end or cool. Debt, less the reserved watts that go unused, is what a full machine would be over
    its budget. It hardly depends on the guard band or the load, so it is learnt in every mode, and without going over.
    """

    def __init__(self, control: ControlSettings) -> None:
        self._control = control
        self._debt_w = self._overshoot_w = self.swing_cover_w = 0.0
        self._seconds: dict[int, float] = {}  # time spent at each size of overshoot, in bins of equal ratio
        self._total_s = 0.0
        self._unforgotten_s = 0.0
        self.band_w = 0.0

    def record(self, raised_w: float, swing_w: float, unused_w: float, elapsed_s: float) -> None:
        """`raised_w` is the net change of reservations from readings and ends since the last call.

        `swing_w` is how far jobs are below their own highest readings, and `unused_w` below their reservations.
        """
        # Until errors have been observed for a while, much of what jobs drew before is expected to come back.
        share = self._control.swing_cover * YOUTH_S / (YOUTH_S + self._total_s)
        cover_w = max(share * swing_w - unused_w, 0.0)
        self._debt_w = max(self._debt_w + raised_w + cover_w - self.swing_cover_w, 0.0)
        self.swing_cover_w = cover_w
        lasted_w, self._overshoot_w = self._overshoot_w, self._debt_w - unused_w - cover_w
        self._total_s += elapsed_s
        self._unforgotten_s += elapsed_s
        if lasted_w >= 1:
            size = math.ceil(math.log(lasted_w, BIN_RATIO))
            self._seconds[size] = self._seconds.get(size, 0.0) + elapsed_s
        if self._unforgotten_s > self._control.guard_half_life_s / 100:
            self._forget()
        elif lasted_w * MARGIN > self.band_w:
            self._resize()

    def clear_debt(self) -> None:
        self._debt_w = self._overshoot_w = self.swing_cover_w = 0.0

    def _forget(self) -> None:
        kept = math.exp2(-self._unforgotten_s / self._control.guard_half_life_s)
        self._unforgotten_s = 0.0
        self._total_s *= kept
        least_s = self._total_s * self._control.risk / 1000
        self._seconds = {size: spent_s * kept for size, spent_s in self._seconds.items() if spent_s > least_s}
        self._resize()

    def _resize(self) -> None:
        allowed_s = self._control.risk * self._total_s
        self.band_w = 0.0
        for size in sorted(self._seconds, reverse=True):
            allowed_s -= self._seconds[size]
            if allowed_s < 0:
                self.band_w = MARGIN * BIN_RATIO**size
                return

    def state(self) -> dict[str, Any]:
        return {"total_s": self._total_s, "overshoots": sorted(map(list, self._seconds.items()))}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._total_s = float(state["total_s"])
        self._seconds = {int(size): float(spent_s) for size, spent_s in state["overshoots"]}
        self._resize()
