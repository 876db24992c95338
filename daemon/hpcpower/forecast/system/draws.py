"""The mean watts of a job that has not been read yet, from the first readings of jobs like it.

A sum needs means. The submit-time model aims at the median, and learns only of jobs that end with a label.
"""

import math
from collections import OrderedDict

from hpcpower.domain.job import Job
from hpcpower.predict.traits import BATCH, NODE_KIND, SAME_NAME, SIZE, USER_AND_SIZE, GroupKey, group_keys

HALF_LIFE_S = 86_400
MAX_GROUPS = 100_000
PREDICTION_BAND = 0.15


def _keys(job: Job, predicted_w: float, runtime_s: float | None) -> list[GroupKey]:
    """From the widest group to the narrowest."""
    keys = group_keys(job.request, job.key.submit_s)
    length = None if runtime_s is None else int(max(runtime_s, 30)).bit_length()
    predicted = (keys[NODE_KIND], round(math.log(max(predicted_w, 1)) / PREDICTION_BAND))
    hour = (keys[USER_AND_SIZE], job.key.submit_s // 3600)
    groups = (keys[NODE_KIND], predicted, keys[SIZE], keys[SAME_NAME], hour, keys[BATCH])
    return [(group, length) for group in groups]


class Draws:
    """`runtime_s` is for a schedule that is known: short jobs draw less."""

    def __init__(self) -> None:
        self._sums: OrderedDict[GroupKey, tuple[float, float, float]] = OrderedDict()  # time, weight, watts

    def _faded(self, key: GroupKey, now_s: float) -> tuple[float, float]:
        time_s, weight, sum_w = self._sums.get(key, (now_s, 0.0, 0.0))
        kept = 0.5 ** (max(now_s - time_s, 0) / HALF_LIFE_S)
        return kept * weight, kept * sum_w

    def measured(self, job: Job, predicted_w: float, runtime_s: float | None, node_w: float, now_s: float) -> None:
        for key in _keys(job, predicted_w, runtime_s):
            weight, sum_w = self._faded(key, now_s)
            self._sums[key] = (now_s, weight + 1, sum_w + node_w)
            self._sums.move_to_end(key)
        while len(self._sums) > MAX_GROUPS:
            self._sums.popitem(last=False)

    def node_w(self, job: Job, predicted_w: float, runtime_s: float | None, now_s: float) -> float:
        """Each group's mean is drawn towards the wider group's, which counts as one job."""
        node_w = predicted_w
        for key in _keys(job, predicted_w, runtime_s):
            weight, sum_w = self._faded(key, now_s)
            node_w = (sum_w + node_w) / (weight + 1)
        return node_w
