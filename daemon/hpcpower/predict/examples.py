"""What models learn from and answer with."""

from typing import NamedTuple

from hpcpower.domain.job import Job
from hpcpower.learning.forest import Array


class Example(NamedTuple):
    """A finished job, with what was known of similar jobs when it was submitted and, if it waited, when it started."""

    job: Job
    rows: tuple[Array, ...]


class Estimate(NamedTuple):
    """A model's answer, before blending and calibration. Watts are logarithms; None is what it has not learnt."""

    avg: float | None = None
    sustained: float | None = None  # the average, if the job runs for long
    upper: float | None = None
    above: float | None = None  # from the average to the maximum
    below: float | None = None  # from the minimum to the average
    runtime: float | None = None  # log(1 + seconds)
