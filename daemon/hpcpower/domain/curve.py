"""A job's power over time."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcpower.domain.job import Scope


class WindowSum(NamedTuple):
    """What a job's nodes reported for one window. "Held" is time spent capped, throttled or suspended."""

    node_job_id: str
    start_s: int
    scope: str  # a Scope; empty where no power was measured
    free_j: float = 0.0
    free_node_s: float = 0.0
    held_j: float = 0.0
    held_node_s: float = 0.0
    nodes_done: int = 0  # those that the job left in this window


class SampleBatch(NamedTuple):
    node: str
    stream: str
    heard_s: float
    samples: Sequence[tuple[int, Sequence[WindowSum]]]  # by sequence number, rising


class Curve(NamedTuple):
    """The mean over the job's nodes in each step; NaN where nothing was heard."""

    start_s: int
    step_s: int
    scope: Scope
    node_w: Sequence[float]
