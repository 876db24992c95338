"""Answers a request from the model, recent similar jobs and the calibration."""

from collections.abc import Sequence
from math import exp, expm1, inf, log, log1p
from operator import mul
from typing import NamedTuple

import numpy as np

from hpcpower.domain.hardware import Hardware
from hpcpower.domain.job import Request
from hpcpower.domain.prediction import Basis, Prediction
from hpcpower.learning.forest import Array
from hpcpower.predict.blend import (
    ALONE,
    BY_TOKENS,
    FIRST_WEIGHTS,
    MODEL,
    NEWCOMER,
    SEVERAL_NODES,
    SOURCES,
    WITH_SIBLINGS,
    shares,
)
from hpcpower.predict.boosted import BoostedModel
from hpcpower.predict.examples import Estimate
from hpcpower.predict.explanation import Explanation, ranked, similar_jobs
from hpcpower.predict.model import Model
from hpcpower.predict.recent import (
    ABSENT,
    COLUMNS,
    FIRST_GROUP,
    GROUP_COLUMNS,
    TOKENS,
    TOKENS_ABOVE,
    TOKENS_BELOW,
    Recent,
)
from hpcpower.predict.traits import (
    BATCH,
    GROUPS,
    SAME_NAME,
    SIBLINGS,
    SIMILAR_NAME,
    GroupKey,
    group_keys,
)
from hpcpower.predict.updates import Answered, Calibration, Finished, Forgot, Installed, Measured, Moved, Update

MAX_ANSWERS = 50_000
# With nothing measured, as shares of the peak.
GUESSED_MIN, GUESSED_AVG = 0.3, 0.75
# For labels that have no extremes, as logarithms: a fifth above the average, and a third below.
ASSUMED_ABOVE, ASSUMED_BELOW = 0.18, 0.4
ENOUGH_JOBS = 200  # a job is unlikely to draw more than the highest of this many
TOKENS_IN_GAP = 0.3  # the token model's part in the trees' answer for an extreme
LASTING_IN_RUNTIME = 0.3  # the part of the long-run median, since trees follow the last few jobs too eagerly
SPREAD_LEFT_BY_SIBLINGS = 0.5
# Kinds of job, whose bounds are calibrated apart.
STRANGER, FAMILIAR, SIBLING_ENDED, SIBLING_RUNNING = range(4)
WAITED = 4

_USUAL_S = FIRST_GROUP + GROUP_COLUMNS.index("usual_s")
_LASTING_S = COLUMNS.index((GROUPS[SAME_NAME], "lasting_s"))
_MODEL_ALONE = [float(source == MODEL) for source in range(len(SOURCES))]
_NOTHING = Estimate()


class Trace(NamedTuple):
    """A prediction with what it was made from, to be scored when the job ends. Watts are logarithms."""

    prediction: Prediction
    row: Array
    sources: tuple[float, ...] = ()  # as SOURCES; empty for a guess
    shares: Sequence[float] = ()
    setting: int = ALONE
    kind: int = STRANGER
    raw_upper: float = 0.0
    above: float = 0.0


class Predictor:
    def __init__(self, model: Model | None = None) -> None:
        self.model = model
        self.recent = Recent()
        self.calibration = Calibration({}, {})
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
                self.model, self.answers, self.calibration = None, {}, Calibration({}, {})

    def predict(self, request: Request, now_s: float, hardware: Hardware, submit_s: float | None = None) -> Prediction:
        """`submit_s` is for a job already in the queue: it tells which jobs are its siblings."""
        return self.trace(request, now_s, hardware, submit_s).prediction

    def explain(self, request: Request, now_s: float, hardware: Hardware, submit_s: float | None = None) -> Explanation:
        trace = self.trace(request, now_s, hardware, submit_s)
        if not trace.sources:
            return Explanation(trace.prediction, (), (("partition's hardware", 1.0),), ())
        model, weights = self.model, dict(zip(SOURCES, trace.shares, strict=True))
        if isinstance(model, BoostedModel):
            fields = model.fields(request, trace.row)
        else:
            fields = model.fields(request) if model is not None else {}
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
        latest, lasting, above, below = recent.pooled(keys)
        by_model = estimate.avg or ABSENT
        sources = (by_model, estimate.sustained or ABSENT, values[TOKENS], latest, lasting, running)
        kind = _kind(recent, keys, running != ABSENT)
        setting = WITH_SIBLINGS * (kind >= SIBLING_ENDED) + SEVERAL_NODES * (request.nodes > 1)
        if recent.is_newcomer(keys):
            setting = NEWCOMER
        weights = self.calibration.weights.get(setting) or FIRST_WEIGHTS[setting]
        published = by_model != ABSENT and not isinstance(self.model, BoostedModel)
        parts = _MODEL_ALONE if published else shares(sources, weights)
        avg = sum(map(mul, sources, parts))
        above = _gap(parts, above, estimate.above, values[TOKENS_ABOVE]) if recent.has_max else ASSUMED_ABOVE
        below = _gap(parts, below, estimate.below, values[TOKENS_BELOW]) if recent.has_min else ASSUMED_BELOW

        raw_upper = avg
        if estimate.upper is not None and running == ABSENT:
            raw_upper += max(estimate.upper - avg, 0) * (SPREAD_LEFT_BY_SIBLINGS if kind == SIBLING_ENDED else 1)
        # A field that is new for this job can mislead the trees, but not below what its like have always drawn.
        raw_upper = max(raw_upper, latest if setting == NEWCOMER else min(latest, lasting))
        kind += WAITED * (now_s > submit_s)
        high = avg + above
        upper, upper_max = self._bounds(request, hardware, kind, raw_upper, above)
        upper = max(upper, avg, running)
        basis = Basis.HISTORY if estimate.avg is None else Basis.MODEL
        watts = (exp(avg - below), exp(avg), exp(high), exp(upper), exp(max(upper_max, upper, high)))
        return Trace(Prediction(*watts, runtime_s, basis), row, sources, parts, setting, kind, raw_upper, above)

    def _bounds(self, request: Request, hardware: Hardware, kind: int, raw: float, above: float) -> tuple[float, float]:
        recent = self.recent
        # The hottest job had more of its node than this one may have.
        hottest_w = recent.highest_node_w * (hardware.share(request) if recent.labels_are_shares else 1)
        peak = log(max(_peak_w(request, hardware), hottest_w))
        if recent.knows_partition(request) and recent.knows_share(request):
            highest = log(recent.highest_node_w) if len(recent.jobs) >= ENOUGH_JOBS else inf
            if margins := self.calibration.margins.get(kind):
                upper = raw + margins[0] if kind % WAITED == SIBLING_RUNNING else min(raw + margins[0], highest)
                return upper, raw + above + (margins[0] if margins[1] is None else margins[1])
            if highest < inf:
                return min(highest, peak), min(highest, peak) + above
        return peak, peak

    def _estimate(self, request: Request, row: Array) -> Estimate:
        model = self.model
        if model is None:
            return _NOTHING
        if isinstance(model, BoostedModel):
            return model.estimate(request, row)
        if (answer := self.answers.get(request)) is not None:
            return answer
        return _NOTHING if model.name.startswith("sb+") else model.estimate(request, None)


def _kind(recent: Recent, keys: tuple[GroupKey, ...], running: bool) -> int:
    if running:
        return SIBLING_RUNNING
    if keys[BATCH] in recent.power:
        return SIBLING_ENDED
    return FAMILIAR if keys[SIMILAR_NAME] in recent.power else STRANGER


def _gap(parts: Sequence[float], pooled: float, by_model: float | None, by_tokens: float) -> float:
    """From the average to an extreme, with the weights that the sources have for the average."""
    if parts is _MODEL_ALONE and by_model is not None:
        return max(by_model, 0)
    if by_model is not None:
        by_model += TOKENS_IN_GAP * (by_tokens - by_model)
    gap = pooled + parts[BY_TOKENS] * (by_tokens - pooled)
    return max(gap if by_model is None else gap + parts[MODEL] * (by_model - pooled), 0)


def _runtime_s(request: Request, estimate: Estimate, values: list[float]) -> float | None:
    limit_s = request.time_limit_s
    if estimate.runtime is not None:
        lasting_s = values[_LASTING_S]
        pull = 0 if lasting_s == ABSENT else LASTING_IN_RUNTIME * (log1p(lasting_s) - estimate.runtime)
        runtime_s: float | None = expm1(estimate.runtime + pull)
    else:
        runtime_s = next((each for each in values[_USUAL_S :: len(GROUP_COLUMNS)] if each != ABSENT), limit_s)
    return None if runtime_s is None else float(min(max(runtime_s, 1), limit_s or inf))


def _peak_w(request: Request, hardware: Hardware) -> float:
    return hardware.peak_node_w(request) * hardware.share(request)


def _guess(request: Request, hardware: Hardware, runtime_s: float | None) -> Prediction:
    peak_w = _peak_w(request, hardware)
    idle_w = min(hardware.idle_node_w * hardware.share(request), peak_w)
    low_w, avg_w = (idle_w + share * (peak_w - idle_w) for share in (GUESSED_MIN, GUESSED_AVG))
    return Prediction(low_w, avg_w, peak_w, peak_w, peak_w, runtime_s, Basis.GUESS)
