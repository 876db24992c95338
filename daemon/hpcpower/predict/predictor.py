"""Answers a request from the model, recent similar jobs and the calibration."""

from math import exp, log
from typing import NamedTuple

import numpy as np

from hpcpower.domain.hardware import Hardware
from hpcpower.domain.job import Request
from hpcpower.domain.prediction import Basis, Prediction
from hpcpower.learning.forest import Array
from hpcpower.predict.blend import FIRST_WEIGHTS, MODEL, RUNNING, SOURCES, blend, shares
from hpcpower.predict.boosted import BoostedModel
from hpcpower.predict.examples import Estimate
from hpcpower.predict.explanation import Explanation, ranked, similar_jobs
from hpcpower.predict.model import Model
from hpcpower.predict.recent import ABSENT, FIRST_GROUP, GROUP_COLUMNS, TOKENS, Power, Recent
from hpcpower.predict.traits import BATCH, SAME_NAME, SIBLINGS, USER, group_keys
from hpcpower.predict.updates import Answered, Calibration, Finished, Forgot, Installed, Measured, Moved, Update

MAX_ANSWERS = 50_000
# With nothing measured, as shares of the peak.
GUESSED_MIN, GUESSED_AVG = 0.3, 0.75
# For labels that have no extremes, as logarithms: a fifth above the average, and a third below.
ASSUMED_ABOVE, ASSUMED_BELOW = 0.18, 0.4
# Kinds of job, whose bounds are calibrated apart.
STRANGER, FAMILIAR, SIBLING_ENDED, SIBLING_RUNNING = range(4)
WAITED = 4

_STRIDE = len(GROUP_COLUMNS)
_RECENT, _LAST_S, _RECENT_S = (FIRST_GROUP + GROUP_COLUMNS.index(name) for name in ("recent", "last_s", "recent_s"))
_NOTHING = Estimate()


class Trace(NamedTuple):
    """A prediction with what it was made from, to be scored when the job ends. Watts are logarithms."""

    prediction: Prediction
    row: Array
    sources: tuple[float, ...] = ()  # as SOURCES; empty for a guess
    kind: int = STRANGER
    raw_upper: float = 0.0
    above: float = 0.0


class Predictor:
    def __init__(self, model: Model | None = None) -> None:
        self.model = model
        self.recent = Recent()
        self.calibration = Calibration(FIRST_WEIGHTS, {})
        self.answers: dict[Request, Estimate] = {}

    def apply(self, update: Update) -> None:
        match update:
            case Moved():
                self.recent.move(*update)
            case Finished():
                self.recent.finish(update.job)
            case Measured():
                self.recent.measure(*update)
            case Calibration():
                self.calibration = update
            case Installed():
                self.model, self.answers = update.model, {}
            case Answered():
                if len(self.answers) >= MAX_ANSWERS:
                    self.answers = {}
                self.answers[update.request] = update.estimate
            case Forgot():
                self.recent.forget_power()
                self.model, self.answers, self.calibration = None, {}, Calibration(FIRST_WEIGHTS, {})

    def predict(self, request: Request, now_s: float, hardware: Hardware, submit_s: float | None = None) -> Prediction:
        """`submit_s` is for a job already in the queue: it tells which jobs are its siblings."""
        return self.trace(request, now_s, hardware, submit_s).prediction

    def explain(self, request: Request, now_s: float, hardware: Hardware, submit_s: float | None = None) -> Explanation:
        trace = self.trace(request, now_s, hardware, submit_s)
        if not trace.sources:
            return Explanation(trace.prediction, (), (("partition's hardware", 1.0),), ())
        model, used = self.model, trace.sources[MODEL] != ABSENT
        weights = dict(zip(SOURCES, shares(trace.sources, self.calibration.weights), strict=True))
        if isinstance(model, BoostedModel):
            fields = model.fields(request, trace.row)
        elif model is not None and used:
            weights, fields = {SOURCES[MODEL]: 1.0}, model.fields(request)
        else:
            fields = {}
        return Explanation(trace.prediction, similar_jobs(request, self.recent.jobs), ranked(weights), ranked(fields))

    def trace(self, request: Request, now_s: float, hardware: Hardware, submit_s: float | None = None) -> Trace:
        recent = self.recent
        submit_s = now_s if submit_s is None else submit_s
        keys = group_keys(request, submit_s)
        values = recent.row(request, keys, submit_s, now_s)
        row = np.array(values, np.float32)
        estimate = self._estimate(request, row)
        runtime_s = _runtime_s(request, estimate, values)
        if not recent.knows_hardware(request):
            return Trace(_guess(request, hardware, runtime_s), row)

        draw = recent.draw
        running = draw.get(keys[SIBLINGS]) or draw.get(keys[BATCH]) or draw.get(keys[SAME_NAME], ABSENT)
        sources = (estimate.avg or ABSENT, running, values[TOKENS], *values[_RECENT::_STRIDE])
        avg = blend(sources, self.calibration.weights)
        if estimate.avg is not None and not isinstance(self.model, BoostedModel):
            avg = estimate.avg
        nearest = next(filter(None, map(recent.power.get, keys[1:])), Power(spread=0, above=0, below=0))
        above = max(nearest.above if estimate.above is None else estimate.above, 0) if recent.has_max else ASSUMED_ABOVE
        below = max(nearest.below if estimate.below is None else estimate.below, 0) if recent.has_min else ASSUMED_BELOW
        kind = _kind(sources) + WAITED * (now_s > submit_s)
        raw_upper = avg + 0.2 if estimate.upper is None or running != ABSENT else estimate.upper

        if (margins := self.calibration.margins.get(kind)) and recent.knows_partition(request):
            upper = max(raw_upper + margins[0], avg)
            upper_max = upper + above if margins[1] is None else raw_upper + above + margins[1]
        else:
            upper = upper_max = max(log(max(_peak_w(request, hardware), recent.highest_node_w)), avg)
        basis = Basis.HISTORY if estimate.avg is None else Basis.MODEL
        high = avg + above
        watts = (exp(avg - below), exp(avg), exp(high), exp(upper), exp(max(upper_max, upper, high)))
        return Trace(Prediction(*watts, runtime_s, basis), row, sources, kind, raw_upper, above)

    def _estimate(self, request: Request, row: Array) -> Estimate:
        model = self.model
        if model is None:
            return _NOTHING
        if isinstance(model, BoostedModel):
            return model.estimate(request, row)
        if (answer := self.answers.get(request)) is not None:
            return answer
        return _NOTHING if model.name.startswith("sb+") else model.estimate(request, None)


def _kind(sources: tuple[float, ...]) -> int:
    groups = sources[3:]
    if sources[RUNNING] != ABSENT:
        return SIBLING_RUNNING
    if groups[BATCH] != ABSENT:
        return SIBLING_ENDED
    return STRANGER if groups[USER] == ABSENT else FAMILIAR


def _runtime_s(request: Request, estimate: Estimate, values: list[float]) -> float | None:
    runtime_s = estimate.runtime_s
    if runtime_s is None:
        runtime_s = next((each for each in values[_RECENT_S::_STRIDE] if each != ABSENT), request.time_limit_s)
    return None if runtime_s is None else float(min(max(runtime_s, 1), request.time_limit_s or runtime_s + 1e9))


def _peak_w(request: Request, hardware: Hardware) -> float:
    return hardware.peak_node_w(request) * hardware.share(request)


def _guess(request: Request, hardware: Hardware, runtime_s: float | None) -> Prediction:
    peak_w = _peak_w(request, hardware)
    idle_w = min(hardware.idle_node_w * hardware.share(request), peak_w)
    low_w, avg_w = (idle_w + share * (peak_w - idle_w) for share in (GUESSED_MIN, GUESSED_AVG))
    return Prediction(low_w, avg_w, peak_w, peak_w, peak_w, runtime_s, Basis.GUESS)
