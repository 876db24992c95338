"""Moves a cut from jobs that would feel it to GPUs whose forecast bound lies below what they draw now."""

from collections.abc import Mapping
from typing import NamedTuple

Place = tuple[str, str]  # a node and a job on it
# Less than this is within the error of a GPU's own meter.
LEAST_SPARE_W = 10.0


class GpuJob(NamedTuple):
    """A job on one node, all of whose GPUs there have a calibrated forecast."""

    drawn_w: float  # the whole job
    gpus_w: float
    gpus_need_w: float  # their bounds, each within the limits that its GPU accepts

    @property
    def spare_w(self) -> float:
        return self.gpus_w - self.gpus_need_w


def spare_first(
    targets_w: Mapping[Place, float], drawn_w: Mapping[Place, float], gpu_jobs: Mapping[Place, GpuJob]
) -> dict[Place, float]:
    """New targets that shed as much in all. `gpu_jobs` holds only those on which a cap would take effect.

    A wide band raises a GPU's bound, so an uncertain forecast gives up less, or nothing.
    """
    cuts_w = {place: max(drawn_w.get(place, 0.0) - target_w, 0.0) for place, target_w in targets_w.items()}
    free_w = {place: job.spare_w for place, job in gpu_jobs.items() if job.spare_w >= LEAST_SPARE_W}
    felt_w = {place: max(cut_w - free_w.get(place, 0.0), 0.0) for place, cut_w in cuts_w.items()}
    wanted_w = left_w = sum(felt_w.values())
    targets = dict(targets_w)
    for place in sorted(free_w, key=free_w.__getitem__, reverse=True):
        if (taken_w := min(free_w[place] - cuts_w.get(place, 0.0), left_w)) > 0:
            targets[place] = gpu_jobs[place].drawn_w - cuts_w.get(place, 0.0) - taken_w
            left_w -= taken_w
    for place, watts in felt_w.items():
        if watts:
            targets[place] += watts * (1 - left_w / wanted_w)
    return targets
