"""What one job reserves. Watts are the whole job's, above idle, unless their name says `node`."""

import math
from dataclasses import dataclass

from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.hardware import Hardware
from hpcpower.domain.job import Job, Request
from hpcpower.domain.prediction import Prediction

# A falling reservation this close to its level has arrived, so that a steady job needs no further updates.
ARRIVED = 0.02


def bound_w(request: Request, prediction: Prediction, hardware: Hardware) -> float:
    """What a job reserves until it is measured: the bound on its average, or its likely peak if that is higher."""
    node_w = max(prediction.upper_node_w, prediction.max_node_w)
    if hardware.rated_node_w is not None:
        node_w = min(node_w, hardware.rated_node_w)
    return hardware.above_idle_w(request, node_w)


@dataclass(slots=True, eq=False)
class Tracked:
    """A queued or running job. Only the engine writes to it."""

    job: Job
    prediction: Prediction
    hardware: Hardware
    bound_w: float = 0.0
    reserve_w: float = 0.0
    licence_w: float = 0.0  # what the scheduler shows it to hold, if it is at the head of the queue
    measured_w: float | None = None  # None while unmeasured or silent
    peak_w: float = 0.0  # the highest reading
    ceiling_w: float = 0.0  # the most that a measured job can be expected to rise to
    throttled: bool = False  # `measured_w` is a lower bound
    heard_s: float = -math.inf  # the latest reading, start or resumption; nothing older counts
    falls_from_s: float = math.inf  # when the reservation may begin to fall

    @property
    def needed_w(self) -> float:
        """What must be free before the scheduler starts it."""
        return max(self.bound_w, self.licence_w)

    def node_w(self, job_w: float) -> float:
        """Watts above idle as a sensor on one of the job's nodes would show them."""
        request = self.job.request
        return job_w / request.nodes + self.hardware.idle_node_w * self.hardware.share(request)


def followed_w(tracked: Tracked, level_w: float, time_s: float, control: ControlSettings) -> float:
    """The reservation after a sound reading at `time_s`: up at once, down slowly."""
    if level_w >= tracked.reserve_w:
        return level_w
    falling_s = time_s - max(tracked.heard_s, tracked.falls_from_s)
    if falling_s <= 0:
        return tracked.reserve_w
    gap_w = (tracked.reserve_w - level_w) * math.exp2(-falling_s / control.fall_half_life_s)
    return level_w if gap_w <= ARRIVED * level_w else level_w + gap_w
