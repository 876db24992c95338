"""Which jobs to cap when measured power passes the budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from hpcpower.budget.reservation import Tracked
from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.job import RunKey

# Caps aim this share below the budget, and are lifted only with twice that to spare.
HYSTERESIS = 0.005
# A reading this close to a cap is the cap's doing, whether or not the collector says so.
AT_CAP = 0.1


class TimeLimitRisk(StrEnum):
    NONE = "none"  # no limit, or the slowed job should still end in time
    POSSIBLE = "possible"  # no usable prediction of its run time
    LIKELY = "likely"


class Shed(NamedTuple):
    key: RunKey
    target_node_w: float  # in the terms of the job's readings, idle included
    shed_w: float
    slowdown: float  # at worst: speed in proportion to watts above idle
    time_limit_risk: TimeLimitRisk


@dataclass(slots=True)
class _Cap:
    wanted_w: float
    target_w: float
    since_s: float


def _time_limit_risk(tracked: Tracked, slowdown: float, now_s: float) -> TimeLimitRisk:
    limit_s, runtime_s, start_s = tracked.job.request.time_limit_s, tracked.prediction.runtime_s, tracked.job.start_s
    if limit_s is None:
        return TimeLimitRisk.NONE
    if start_s is None or runtime_s is None or start_s + runtime_s <= now_s:
        return TimeLimitRisk.POSSIBLE
    end_s = now_s + (start_s + runtime_s - now_s) * slowdown
    return TimeLimitRisk.LIKELY if end_s > start_s + limit_s else TimeLimitRisk.NONE


class Shedder:
    """Judges by what capped jobs drew before their caps, so that a cap's success does not lift it."""

    def __init__(self, control: ControlSettings) -> None:
        self._control = control
        self._caps: dict[RunKey, _Cap] = {}

    def holds_down(self, key: RunKey, power_w: float) -> bool:
        cap = self._caps.get(key) if self._caps else None
        return cap is not None and abs(power_w - cap.target_w) <= AT_CAP * cap.target_w

    def decide(
        self, running: Mapping[RunKey, Tracked], measured_w: float, budget_w: float | None, now_s: float
    ) -> tuple[Shed, ...]:
        if budget_w is None:
            self._caps.clear()
        if budget_w is None or (measured_w <= budget_w and not self._caps):
            return ()
        self._caps = {key: cap for key, cap in self._caps.items() if key in running}
        capped_w = measured_w  # the total with every cap met
        for key, cap in self._caps.items():
            tracked = running[key]
            if tracked.measured_w is None:
                capped_w += cap.target_w
                continue
            cap.wanted_w = max(cap.wanted_w, tracked.measured_w) if tracked.throttled else tracked.measured_w
            capped_w += min(cap.wanted_w, cap.target_w) - tracked.measured_w
        if capped_w > budget_w:
            self._tighten(running, capped_w - budget_w * (1 - HYSTERESIS), now_s)
        else:
            # Silence is no ground for a cap, but neither is it room to lift one.
            unheard = (each for key, each in running.items() if each.measured_w is None and key not in self._caps)
            unheard_w = sum(each.reserve_w for each in unheard)
            self._release(budget_w * (1 - 2 * HYSTERESIS) - capped_w - unheard_w, now_s)
        return tuple(self._describe(running[key], cap, now_s) for key, cap in self._caps.items())

    def _tighten(self, running: Mapping[RunKey, Tracked], excess_w: float, now_s: float) -> None:
        """First takes what jobs draw beyond their bounds; only then goes deeper, in the same order."""
        wanted = {
            key: self._caps[key].wanted_w if key in self._caps else tracked.measured_w
            for key, tracked in running.items()
            if tracked.measured_w
        }
        order = sorted(wanted, key=lambda key: running[key].bound_w - wanted[key])
        for down_to_bound in (True, False):
            for key in order:
                # After a restart, a throttled job may still be under a cap that we no longer know of.
                uncapped_w = max(wanted[key], running[key].bound_w * running[key].throttled)
                cap = self._caps.get(key) or _Cap(uncapped_w, wanted[key], now_s)
                floor_w = cap.wanted_w * (1 - self._control.deepest_cap)
                if down_to_bound:
                    floor_w = max(floor_w, running[key].bound_w)
                drawn_w = min(cap.target_w, cap.wanted_w)
                cut_w = min(drawn_w - floor_w, excess_w)
                if cut_w >= 1:
                    self._caps[key] = _Cap(cap.wanted_w, drawn_w - cut_w, now_s)
                    excess_w -= cut_w
                elif cap.target_w < cap.wanted_w and not down_to_bound:
                    self._caps[key] = cap
                if excess_w < 1:
                    return

    def _release(self, room_w: float, now_s: float) -> None:
        for key, cap in reversed(list(self._caps.items())):
            back_w = max(cap.wanted_w - cap.target_w, 0.0)
            if back_w <= room_w and abs(now_s - cap.since_s) >= self._control.cap_hold_s:
                del self._caps[key]
                room_w -= back_w

    @staticmethod
    def _describe(tracked: Tracked, cap: _Cap, now_s: float) -> Shed:
        shed_w = max(cap.wanted_w - cap.target_w, 0.0)
        slowdown = 1 + shed_w / cap.target_w
        risk = _time_limit_risk(tracked, slowdown, now_s)
        return Shed(tracked.job.key, tracked.node_w(cap.target_w), shed_w, slowdown, risk)
