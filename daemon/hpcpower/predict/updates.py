"""Changes to a predictor. A replica that applies the same ones in the same order gives the same answers."""

from collections.abc import Mapping
from typing import NamedTuple

from hpcpower.domain.job import Job, Request
from hpcpower.predict.examples import Estimate
from hpcpower.predict.model import Model


class Moved(NamedTuple):
    """A job joined (+1) or left (-1) the waiting or the running ones."""

    request: Request
    submit_s: int
    waiting: int
    running: int
    start_s: int


class Measured(NamedTuple):
    request: Request
    submit_s: int
    node_w: float


class Finished(NamedTuple):
    job: Job


class Calibration(NamedTuple):
    """What recent errors have taught, by kind of job: each source's weight, and the margins of the two bounds."""

    weights: Mapping[int, tuple[float, ...]]
    margins: Mapping[int, tuple[float, float | None]]


class Installed(NamedTuple):
    model: Model | None


class Answered(NamedTuple):
    """A published model's answer, kept because it may be too slow to work out while a submission waits."""

    request: Request
    estimate: Estimate


class Forgot(NamedTuple):
    """The labels changed scope, so all that was learnt of power is void."""


Update = Moved | Measured | Finished | Calibration | Installed | Answered | Forgot
