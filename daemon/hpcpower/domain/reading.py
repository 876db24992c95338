"""A running job's measured power, as the engine hears of it."""

from typing import NamedTuple


class Reading(NamedTuple):
    """The mean over the job's nodes, for the interval that ends at `time_s`."""

    time_s: float
    node_w: float
    # Capped, throttled or heard from only some nodes: the job may want more than this.
    lower_bound: bool = False
