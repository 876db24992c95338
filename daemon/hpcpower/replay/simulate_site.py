"""What a simulation is asked for: the machine, its budget and a policy."""

import math
from dataclasses import dataclass

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Request

POLICIES = ("none", "nameplate", "percentile", "peak", "hpcpower", "perfect")


@dataclass(frozen=True)
class Site:
    nodes: int
    budget_w: float
    idle_node_w: float = 0.0
    rated_node_w: float | None = None
    cycle_s: int = 10  # how often the scheduler and the controller act
    sample_s: float = 30.0  # how often a job without a curve is read
    delay_s: float = 30.0  # from a reading to the controller

    def __post_init__(self) -> None:
        for name in ("nodes", "budget_w", "rated_node_w", "cycle_s", "sample_s"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a number above 0, not {value}")
        for name in ("idle_node_w", "delay_s"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise InputError(f"{name} must be a number, 0 or more, not {value}")
        if self.rated_node_w is not None and self.rated_node_w <= self.idle_node_w:
            raise InputError(f"a node's rating of {self.rated_node_w:g} W is not above its idle {self.idle_node_w:g} W")
        if self.jobs_budget_w <= 0:
            raise InputError(
                f"{self.nodes:,} idle nodes draw {self.nodes * self.idle_node_w:,.0f} W, "
                f"which leaves nothing of a budget of {self.budget_w:,.0f} W"
            )

    @property
    def jobs_budget_w(self) -> float:
        return self.budget_w - self.nodes * self.idle_node_w

    def above_idle_w(self, request: Request, node_w: float) -> float:
        return request.nodes * max(node_w - self.idle_node_w, 0.0)
