"""Turns the errors of past predictions into weights, bounds, a measure of accuracy and a sign of drift."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

from hpcpower.domain.job import Label
from hpcpower.learning.conformal import RollingBound
from hpcpower.predict.blend import SourceErrors
from hpcpower.predict.predictor import Trace
from hpcpower.predict.updates import Calibration

RECENT_JOBS = 1000
DRIFT_JOBS = 50
DRIFT_RATIO = 1.5


class Accuracy(NamedTuple):
    """Of the latest predictions made at submission; None before any."""

    jobs: int
    mape: float | None  # percent
    upper_coverage: float | None  # share of 1


class Scorer:
    def __init__(self) -> None:
        self._sources: defaultdict[int, SourceErrors] = defaultdict(SourceErrors)
        self._mean_node_s = 0.0
        self._bounds: defaultdict[int, RollingBound] = defaultdict(RollingBound)
        self._max_bounds: defaultdict[int, RollingBound] = defaultdict(RollingBound)
        self._outcomes: deque[tuple[float, bool]] = deque(maxlen=RECENT_JOBS)
        self._lately = self._usually = 0.0
        self.count = 0

    def add(self, trace: Trace, label: Label, node_s: float, *, at_submit: bool) -> None:
        prediction = trace.prediction
        covered = label.avg_node_w <= prediction.upper_node_w
        if at_submit:
            error = abs(prediction.avg_node_w / label.avg_node_w - 1)
            self._outcomes.append((error, covered))
            self.count += 1
            self._mean_node_s += (node_s - self._mean_node_s) / min(self.count, 10 * RECENT_JOBS)
            self._lately += (error - self._lately) / min(self.count, DRIFT_JOBS)
            self._usually += (error - self._usually) / min(self.count, RECENT_JOBS)
        if trace.sources:
            truth = math.log(label.avg_node_w)
            weight = 1 + node_s / self._mean_node_s
            self._sources[trace.setting].add(trace.sources, math.log(prediction.avg_node_w), truth, weight)
            self._bounds[trace.kind].add(truth - trace.raw_upper, covered)
            if label.max_node_w:
                excess = math.log(label.max_node_w) - trace.raw_upper - trace.above
                self._max_bounds[trace.kind].add(excess, label.max_node_w <= prediction.upper_max_node_w)

    def calibration(self) -> Calibration:
        margins = {
            # The model's own bound is never lowered: one large, even batch can fill the whole window.
            kind: (max(margin, 0), self._max_bounds[kind].margin())
            for kind, bound in self._bounds.items()
            if (margin := bound.margin()) is not None
        }
        return Calibration({setting: errors.weights(setting) for setting, errors in self._sources.items()}, margins)

    def drifting(self) -> bool:
        return self._lately > DRIFT_RATIO * self._usually

    def accuracy(self) -> Accuracy:
        if not self._outcomes:
            return Accuracy(0, None, None)
        errors, covered = zip(*self._outcomes, strict=True)
        return Accuracy(len(errors), 100 * sum(errors) / len(errors), sum(covered) / len(covered))
