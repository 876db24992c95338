"""The daemon's round: look at the scheduler, learn, decide, act."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import structlog

from hpcpower.app import housekeeping, models
from hpcpower.app.allowance import measured_idle_w
from hpcpower.app.annotate import Surroundings
from hpcpower.app.claims import head_of, in_order
from hpcpower.app.core import Core, MeasuredIdle
from hpcpower.app.election import Election
from hpcpower.app.enforcement import Enforcer
from hpcpower.app.flags import flag_jobs
from hpcpower.app.forecasting import Forecasting
from hpcpower.app.gpu_forecasting import GpuForecasting
from hpcpower.app.ingest import Ingest
from hpcpower.app.load_forecasting import LoadForecasting
from hpcpower.app.notes import stale_notes
from hpcpower.app.outcomes import Outcomes
from hpcpower.app.standby import Standby, publish_files
from hpcpower.app.tracking import Tracker
from hpcpower.budget.preemption import may_preempt
from hpcpower.domain.job import JobState, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.domain.submission import Submitted
from hpcpower.predict.predictor import Predictor
from hpcpower.predict.updates import Update
from hpcpower.schedulers.base import Scheduler

POLLS_PER_SURVEY = 6
HOUSEKEEPING_S = 600
IDLE_CHANGE = 0.05
MAX_UNSTORED = 100_000  # submissions kept while the store is down

Result = TypeVar("Result")

log = structlog.get_logger()


class Replica(Protocol):
    """The process that answers submissions, from its own copy of the predictor."""

    def replace(self, predictor: Predictor, around: Surroundings) -> None: ...

    def send(self, update: Update | Surroundings) -> None: ...

    def submissions(self) -> Sequence[Submitted]: ...


class Apart(Protocol):
    """Runs work in the trainer's process, where the store can be read but not written."""

    def __call__(self, work: Callable[[Core], Result], /) -> Result: ...


class Forecaster(Protocol):
    def train_if_due(self) -> None: ...

    def describe(self) -> str: ...

    def save(self) -> None: ...


class Live:
    def __init__(self, core: Core, scheduler: Scheduler | None, replica: Replica, apart: Apart) -> None:
        self._core = core
        self._scheduler = scheduler
        self._replica = replica
        self._apart = apart
        self._training = threading.RLock()
        self._rounds = 0
        self._tidied_s = -math.inf
        self._around: Surroundings | None = None
        self._submitted: deque[Submitted] = deque(maxlen=MAX_UNSTORED)
        # One round at a time. Take it before `core.lock`, never after.
        self.turn = threading.RLock()
        self.started_s = core.clock()
        self.ingest = Ingest(core)
        self.election = Election(core)
        self.round_s = 0.0  # how long the last one took
        self._standby: Standby | None = None
        self._tenure = 0
        self._begin()
        self.gpu = GpuForecasting(core, self)
        self.load = LoadForecasting(core, self)
        self.forecasting = Forecasting(core, self)
        self.accuracy = core.engine.learner.accuracy()
        self.forecasters: dict[str, Forecaster] = {"power": self.forecasting, "GPU": self.gpu, "load": self.load}
        self.ingest.listeners += [self.gpu.on_sample, self.load.on_sample]
        self.ingest.gpu_needs_w = self.gpu.needs_w
        core.live = self

    def _begin(self) -> None:
        """From what the store holds, as after a restart."""
        core = self._core
        self.outcomes = Outcomes(core, self.ingest, lambda job, curve: self.forecasting.on_finished(job, curve))
        self.tracker = Tracker(core, self.outcomes)
        self.enforcer = Enforcer(core, self.election)
        self.readings: dict[RunKey, Reading] = {}

    @property
    def acting(self) -> bool:
        return self.election.won and self._standby is None

    @property
    def role_is_due_to_change(self) -> bool:
        return self.election.won and self.election.tenure != self._tenure

    def _take_role(self) -> None:
        core, tenure = self._core, self.election.tenure
        if self._standby is None and (not self.election.won or (tenure != self._tenure and core.watched)):
            log.warning("standing by")
            with core.lock:
                # What we knew of the queue is void, since another daemon may change it from now on.
                for tracked in list(core.engine.active.values()):
                    core.engine.observe(tracked.job._replace(state=JobState.ENDED, start_s=None), core.clock())
                core.watched.clear()
                self.ingest.caps, self.enforcer.plan, self.readings = {}, None, {}
            self._standby = Standby(core)
        if self._standby:
            self._standby.follow()
        if self.election.won and tenure != self._tenure:
            log.info("acting")
            core.read_documents()
            models.restore_guard(core, core.engine)
            self.ingest.recall_nodes()
            self._begin()
            self._standby, self._tenure, self._rounds = None, tenure, 0

    def start(self) -> None:
        with self._core.lock:
            self._core.engine.learner.on_update = self._replica.send
            self.publish()

    def publish(self) -> None:
        """Gives the replica the whole predictor."""
        with self._core.lock:
            self._around = models.surroundings(self._core)
            self._replica.replace(self._core.engine.learner.predictor, self._around)

    def reload(self) -> None:
        """Takes the stored history and model into use. Reservations and the guard band carry on."""
        core = self._core
        with self.turn:
            learner = models.restore_learner(core)
            with core.lock:
                for tracked in core.engine.active.values():
                    learner.follow(tracked.job, start_s=tracked.job.start_s)
                core.engine.learner = learner
                self.start()

    def round(self, *, survey: bool = False) -> None:
        core = self._core
        with self.turn:
            if core.store.database.shared:
                with core.attempt("submissions"):
                    self.keep_submissions()
                with core.attempt("shared store"):
                    self._take_role()
                    core.read_documents()
                self._send_surroundings()
                if not self.acting or self.role_is_due_to_change:
                    return
            seen = False
            with core.attempt("scheduler"):
                self._look(survey)
                seen = True
            with core.attempt("labels"):
                self._learn()
            with core.attempt("budget"):
                self._control(act=seen)
            with core.attempt("store"):
                self.keep_submissions()
                self.tracker.flush()
                if core.store.database.shared:
                    publish_files(core)
                if abs(core.clock() - self._tidied_s) > HOUSEKEEPING_S:
                    housekeeping.tidy(core)
                    self._tidied_s = core.clock()
            self._rounds += 1

    def keep_submissions(self) -> None:
        taken = self._replica.submissions()
        self._core.counts["submissions"] += len(taken)
        self._submitted.extend(taken)
        self._core.store.submissions.add(self._submitted)
        self._submitted.clear()

    def _send_surroundings(self) -> None:
        with self._core.lock:
            if (around := models.surroundings(self._core)) != self._around:
                self._around = around
                self._replica.send(around)

    def _look(self, survey: bool) -> None:
        core, scheduler = self._core, self._scheduler
        if scheduler is None:
            return
        # Preemption is decided by which CPUs are free now.
        waiting = (each.queued for each in core.watched.values() if each.queued.job.start_s is None)
        urgent = core.site.preempts and any(may_preempt(queued, core.site) for queued in waiting)
        if survey or urgent or not core.node_states or self._rounds % POLLS_PER_SURVEY == 0:
            self._survey(scheduler)
        core.totals = scheduler.totals()
        queue = scheduler.queue(core.site)
        # After the queue, so that every job in it has its submission here.
        with core.attempt("submissions"):
            self.keep_submissions()
        self.tracker.update(queue, core.clock())

    def _survey(self, scheduler: Scheduler) -> None:
        core = self._core
        site, states = scheduler.survey()
        idle_w = dict(core.measured_idle.node_w)
        for name, partition in site.partitions.items():
            found_w = measured_idle_w(partition.nodes, self.ingest.nodes)
            if found_w is not None and abs(found_w - idle_w.get(name, 0.0)) > IDLE_CHANGE * found_w:
                idle_w[name] = found_w
        with core.lock:
            core.node_states = states
            if (site, idle_w) == (core.site, core.measured_idle.node_w):
                return
            core.site, core.measured_idle = site, MeasuredIdle(idle_w)
            core.machine = core.engine.machine = core.describe_machine()
            for key in core.watched:
                core.engine.observe(core.engine.active[key].job, core.clock())
        with core.attempt("store"):
            core.store.documents.put("site", site)
            core.store.documents.put("idle", core.measured_idle)

    def _learn(self) -> None:
        core = self._core
        if self._scheduler:
            with core.attempt("accounting"):
                self.outcomes.read_accounting(self._scheduler, core.clock())
        self.outcomes.settle(core.clock())

    def _control(self, *, act: bool) -> None:
        core, now_s = self._core, self._core.clock()
        self._send_surroundings()
        with core.lock:
            self._measure(now_s)
            started, waiting = in_order(core)
            for queued in head_of(core, waiting):
                if core.engine.reconsider(queued.job.key, now_s):
                    self.tracker.changed(queued.job.key)
            plan = self.enforcer.decide(started, waiting, now_s)
            self.ingest.caps = self.gpu.refine(self.enforcer.caps(plan, now_s), now_s)
            with core.attempt("load forecast"):
                self.load.follow(now_s)
            self.accuracy = core.engine.learner.accuracy()
            for key in flag_jobs(core, plan, self.readings, self.ingest):
                self.tracker.changed(key)
            notes = stale_notes(core, plan.claims)
        if act and self._scheduler:
            self.enforcer.apply(self._scheduler, plan, now_s)
            self.enforcer.change(self._scheduler, notes)

    def _measure(self, now_s: float) -> None:
        core = self._core
        running = {
            w.queued.node_job_id: w.queued.job for w in core.watched.values() if w.queued.job.state is JobState.RUNNING
        }
        self.readings = {job.key: self.readings[job.key] for job in running.values() if job.key in self.readings}
        nodes_of = {node_job_id: job.request.nodes for node_job_id, job in running.items()}
        fresh = {running[each].key: reading for each, reading in self.ingest.readings(nodes_of, now_s).items()}
        self.readings |= fresh
        # A forecaster's failure must not stop reservations from following measurements.
        with core.attempt("forecast"):
            self.forecasting.on_readings(fresh, now_s)
        for key, reading in fresh.items():
            core.engine.measure(key, reading)

    def apart(self, work: Callable[[Core], Result]) -> Result:
        """One piece of work at a time, so that training never takes more than one core."""
        with self._training:
            return self._apart(work)

    def train_if_due(self) -> None:
        core = self._core
        with self._training:
            with core.lock:
                due = core.engine.learner.refit_due(core.clock())
            if due:
                with core.attempt("refit"):
                    self.refit()
            for name, forecaster in self.forecasters.items():
                with core.attempt(f"training the {name} forecast"):
                    forecaster.train_if_due()

    def refit(self) -> models.Trained:
        """Returns when the trainer's process has finished."""
        core = self._core
        with self._training:
            with core.lock:
                core.engine.learner.refit_started(began_s := core.clock())
            trained = self.apart(models.fit)
            models.install(core, trained)
            core.engine.learner.refit_s = began_s  # installing makes a new learner
            log.info("refit", installed=trained.model is not None, jobs=trained.jobs, reason=trained.reason)
            return trained

    def stop(self) -> None:
        core = self._core
        with self.turn, core.attempt("store"):
            self.keep_submissions()
            if not self.acting:
                return
            self.tracker.flush()
            self.outcomes.settle(core.clock())
            core.store.documents.put("guard", core.engine.guard_state())
            for forecaster in self.forecasters.values():
                forecaster.save()
