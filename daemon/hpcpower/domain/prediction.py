"""What hpcpower expects of a job."""

from enum import StrEnum
from typing import NamedTuple


class Basis(StrEnum):
    GUESS = "guess"  # no history: the partition's hardware
    HISTORY = "history"  # recent similar jobs, before the first fit
    MODEL = "model"


class Prediction(NamedTuple):
    """Watts per node, with min <= avg <= max and avg <= upper <= upper_max."""

    min_node_w: float
    avg_node_w: float
    max_node_w: float
    upper_node_w: float  # 95% bound on the average
    upper_max_node_w: float  # 95% bound on the maximum
    runtime_s: float | None
    basis: Basis

    def energy_j(self, nodes: int) -> float | None:
        return None if self.runtime_s is None else self.avg_node_w * nodes * self.runtime_s
