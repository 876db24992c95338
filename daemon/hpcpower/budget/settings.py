"""The [control] section of the configuration."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ControlSettings:
    risk: float = 0.001  # the share of the time that power may be over budget
    settle_s: float = 120.0  # how long a job is measured before its reservation may fall
    fall_half_life_s: float = 30.0  # the gap between a reservation and a lower reading halves in this time
    stale_s: float = 180.0  # an older reading is history, and a job without a newer one is silent
    surprise: float = 2.0  # until its first reading, the guard band allows for a job this many times its bound
    swing_cover: float = 0.8  # a new guard band covers this share of jobs' drop from their highest readings
    guard_half_life_s: float = 3 * 86400.0  # how slowly the guard band forgets an error
    large_job_wait_s: float = 3600.0  # the guard band then gives way to a job that fits only without it
    cap_hold_s: float = 60.0  # the shortest life of a cap
    deepest_cap: float = 0.5  # the largest share of a job's watts above idle that a cap takes

    def __post_init__(self) -> None:
        if not 0 < self.risk <= 0.5:
            raise ValueError(f"risk is a share of the time, above 0 and at most 0.5, not {self.risk}")
        if not 0 < self.deepest_cap < 1:
            raise ValueError(f"deepest_cap is a share of a job's watts, between 0 and 1, not {self.deepest_cap}")
        if not 0 <= self.swing_cover <= 1:
            raise ValueError(f"swing_cover is a share, from 0 to 1, not {self.swing_cover}")
        if not 1 <= self.surprise < math.inf:
            raise ValueError(f"surprise is a multiple of a job's bound, 1 or more, not {self.surprise}")
        for name in ("fall_half_life_s", "stale_s", "guard_half_life_s"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a number of seconds above 0, not {getattr(self, name)}")
        for name in ("settle_s", "large_job_wait_s", "cap_hold_s"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a number of seconds, 0 or more, not {getattr(self, name)}")
