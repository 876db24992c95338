"""The jobs that are queued or running, and what is expected of each."""

from dataclasses import dataclass

from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Job, JobState, RunKey
from hpcpower.domain.prediction import Prediction
from hpcpower.domain.reading import Reading
from hpcpower.engine.learner import Learner


@dataclass(slots=True)
class Tracked:
    job: Job
    prediction: Prediction


class Engine:
    """Every method takes the time from its caller, so a replay and the daemon run the same code."""

    def __init__(self, learner: Learner, machine: Machine) -> None:
        self.learner = learner
        self.machine = machine
        self.active: dict[RunKey, Tracked] = {}

    def observe(self, job: Job, now_s: float) -> Tracked | None:
        """Takes a job's latest state; returns its entry unless it has ended. Report an end only once."""
        tracked = self.active.get(job.key)
        if job.state is JobState.ENDED:
            self.active.pop(job.key, None)
            self.learner.ended(job, now_s)
            return None
        hardware = self.machine.hardware(job.request.partition)
        if tracked is None:
            waiting = job._replace(state=JobState.PENDING)
            tracked = self.active[job.key] = Tracked(waiting, self.learner.submitted(waiting, now_s, hardware))
        before, tracked.job = tracked.job, job
        if before.state is JobState.PENDING and job.state is not JobState.PENDING:
            tracked.prediction = self.learner.started(job, now_s, hardware)
        elif before.request != job.request:
            tracked.prediction = self.learner.predictor.predict(job.request, now_s, hardware)
        return tracked

    def measure(self, key: RunKey, reading: Reading) -> None:
        if tracked := self.active.get(key):
            self.learner.measured(tracked.job, reading)

    def reconsider(self, key: RunKey, now_s: float) -> bool:
        """Predicts a waiting job again; says whether the answer changed enough to replace the old one."""
        tracked = self.active[key]
        hardware = self.machine.hardware(tracked.job.request.partition)
        fresh = self.learner.reconsidered(tracked.job, tracked.prediction, now_s, hardware)
        if fresh is not None:
            tracked.prediction = fresh
        return fresh is not None
