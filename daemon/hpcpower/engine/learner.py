"""Follows jobs from submission to end, and keeps the predictor learning from them."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hpcpower.domain.hardware import Hardware
from hpcpower.domain.job import Job, Request, RunKey, Scope
from hpcpower.domain.prediction import Prediction
from hpcpower.domain.reading import Reading
from hpcpower.predict.examples import Example
from hpcpower.predict.model import Model
from hpcpower.predict.predictor import Predictor, Trace
from hpcpower.predict.published import Embedder, PublishedModel
from hpcpower.predict.scoring import Accuracy, Scorer
from hpcpower.predict.settings import DAY_S, DEFAULT_MODEL, ModelSettings
from hpcpower.predict.training import MIN_JOBS
from hpcpower.predict.updates import Answered, Finished, Forgot, Installed, Measured, Moved, Update

MAX_FOLLOWED_JOBS = 200_000
WORTH_REPLACING = 0.05  # the relative change in a waiting job's figure
SETTLED_S = 60  # a job's first readings show its start-up
MIN_REFIT_GAP_S = 3 * 3600
REFIT_GROWTH = 0.25
RECALIBRATE_JOBS = 10
SCOPE_SWITCH_JOBS = 50

_NO_ROW = np.zeros(0, np.float32)


@dataclass(slots=True)
class _Followed:
    request: Request
    traces: tuple[Trace, ...]
    start_s: int | None = None
    readings: int = 0
    reading_sum_w: float = 0.0


class Learner:
    def __init__(self, settings: ModelSettings, model: Model | None = None, embedder: Embedder | None = None) -> None:
        self.settings = settings
        self.embedder = embedder
        self.predictor = Predictor(model if model is not None and model.name == settings.name else None)
        self.on_update: Callable[[Update], None] | None = None
        self.on_example: Callable[[Example], None] | None = None
        self.scope: Scope | None = None
        self._other_scope_jobs = 0
        self._followed: OrderedDict[RunKey, _Followed] = OrderedDict()
        self._scorer = Scorer()
        self.refit_s = model.trained_s if model is not None and self.predictor.model else None
        self._new_jobs = 0
        self._learnt_until_s = self.refit_s or 0  # holds while an older model stands in, to calibrate

    def predict(self, request: Request, now_s: float, hardware: Hardware, submit_s: float | None = None) -> Prediction:
        """As the predictor's, but takes the time to embed a request for an SB model."""
        return self._trace(request, now_s, hardware, submit_s).prediction

    def submitted(self, job: Job, now_s: float, hardware: Hardware) -> Prediction:
        trace = self._trace(job.request, now_s, hardware, job.key.submit_s)
        self.follow(job, (trace,))
        return trace.prediction

    def started(self, job: Job, now_s: float, hardware: Hardware) -> Prediction:
        followed = self._followed.get(job.key)
        traces = followed.traces[:1] if followed else ()
        if not (followed and traces and now_s == job.key.submit_s and followed.request == job.request):
            traces += (self._trace(job.request, now_s, hardware, job.key.submit_s),)
        self.follow(job, traces, int(now_s) if job.start_s is None else job.start_s)
        return traces[-1].prediction

    def follow(self, job: Job, traces: tuple[Trace, ...] = (), start_s: int | None = None) -> None:
        """Counts a job as waiting, or as running since `start_s`, with the predictions to score at its end."""
        if self.on_example is None:  # only a fit needs the rows, which are most of a long queue's memory
            traces = tuple(trace._replace(row=_NO_ROW) for trace in traces)
        old = self._followed.get(job.key)
        if old and old.request == job.request and old.start_s is None and start_s is not None:
            old.traces, old.start_s = traces, start_s
            self._publish(Moved(job.request, job.key.submit_s, -1, 1, start_s))
            return
        self._drop(job.key)
        if len(self._followed) >= MAX_FOLLOWED_JOBS:
            self._drop(next(iter(self._followed)))
        self._followed[job.key] = _Followed(job.request, traces, start_s)
        self._publish(Moved(job.request, job.key.submit_s, start_s is None, start_s is not None, start_s or 0))

    def reconsidered(self, job: Job, old: Prediction, now_s: float, hardware: Hardware) -> Prediction | None:
        new = self.predict(job.request, now_s, hardware, job.key.submit_s)
        pairs = ((new.avg_node_w, old.avg_node_w), (new.upper_node_w, old.upper_node_w))
        return new if any(abs(new_w - old_w) > WORTH_REPLACING * old_w for new_w, old_w in pairs) else None

    def measured(self, job: Job, reading: Reading) -> None:
        followed = self._followed.get(job.key)
        if followed is None or followed.start_s is None or reading.lower_bound or not reading.node_w > 1:
            return
        if reading.time_s - followed.start_s >= SETTLED_S:
            followed.readings += 1
            followed.reading_sum_w += reading.node_w
            # The mean settles, so it is passed on after 1, 2, 4, 8... readings.
            if followed.readings.bit_count() == 1:
                self._publish(Measured(followed.request, job.key.submit_s, followed.reading_sum_w / followed.readings))

    def ended(self, job: Job, now_s: float, *, score_unseen: bool = True) -> None:
        followed = self._drop(job.key)
        if job.runtime_s is None or job.runtime_s < 0:
            return
        if job.label is not None and not (job.label.avg_node_w > 1 and self._in_scope(job.label.scope)):
            job = job._replace(label=None)
        traces = followed.traces if followed else ()
        if job.label is not None:
            if followed is None and score_unseen:
                traces = (self._trace(job.request, now_s, Hardware(), None),)
            for index, trace in enumerate(traces):
                self._scorer.add(trace, job.label, (job.runtime_s or 1) * job.request.nodes, at_submit=index == 0)
            if traces and (self._scorer.count < 100 or self._scorer.count % RECALIBRATE_JOBS == 0):
                self._publish(self._scorer.calibration())
        self._publish(Finished(job))
        model = self.predictor.model
        self._new_jobs += model is None or (job.end_s or 0) > max(model.trained_s, self._learnt_until_s)
        if self.on_example is not None:
            self.on_example(Example(job, tuple(trace.row for trace in traces)))

    def refit_due(self, now_s: float) -> bool:
        model = self.predictor.model
        if self._new_jobs < (1 if model else MIN_JOBS):
            return False
        if self.refit_s is None or now_s - self.refit_s >= self.settings.refit_days * DAY_S:
            return True
        if now_s - self.refit_s < MIN_REFIT_GAP_S or self._new_jobs < MIN_JOBS:
            return False
        if model is None:
            return True
        early = self._new_jobs >= REFIT_GROWTH * model.trained_jobs or self._scorer.drifting()
        return early and self.settings.name == DEFAULT_MODEL

    def refit_started(self, now_s: float) -> None:
        self.refit_s, self._new_jobs = now_s, 0

    def install(self, model: Model | None) -> None:
        self._publish(Installed(model))

    def accuracy(self) -> Accuracy:
        return self._scorer.accuracy()

    def _trace(self, request: Request, now_s: float, hardware: Hardware, submit_s: float | None) -> Trace:
        model = self.predictor.model
        able = self.embedder is not None or not self.settings.needs_embedder
        if isinstance(model, PublishedModel) and able and request not in self.predictor.answers:
            self._publish(Answered(request, model.estimate(request, self.embedder)))
        return self.predictor.trace(request, now_s, hardware, submit_s)

    def _drop(self, key: RunKey) -> _Followed | None:
        followed = self._followed.pop(key, None)
        if followed is not None:
            running = followed.start_s is not None
            self._publish(Moved(followed.request, key.submit_s, running - 1, -running, followed.start_s or 0))
        return followed

    def _in_scope(self, scope: Scope) -> bool:
        """Labels of one scope are learnt. The other takes over, from nothing, after a long run of its own."""
        self._other_scope_jobs = 0 if self.scope in (None, scope) else self._other_scope_jobs + 1
        if self._other_scope_jobs >= SCOPE_SWITCH_JOBS:
            self._publish(Forgot())
            self._scorer, self._other_scope_jobs = Scorer(), 0
        if self._other_scope_jobs == 0:
            self.scope = scope
        return self.scope is scope

    def _publish(self, update: Update) -> None:
        self.predictor.apply(update)
        if self.on_update is not None:
            self.on_update(update)
