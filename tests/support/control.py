"""An engine whose predictions are set by the test, to try the controller apart from the models."""

from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.hardware import Hardware, Machine
from hpcpower.domain.job import Job, JobState, Request, RunKey
from hpcpower.domain.prediction import Basis, Prediction
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine


class StatedLearner:
    """A job's name is its predicted watts per node."""

    def __init__(self):
        self.runtime_s = None

    def predict(self, request, now_s, hardware, submit_s=None):
        return Prediction(*[float(request.name)] * 5, self.runtime_s, Basis.MODEL)

    def submitted(self, job, now_s, hardware):
        return self.predict(job.request, now_s, hardware)

    started = submitted

    def reconsidered(self, job, prediction, now_s, hardware):
        return None

    def measured(self, job, reading):
        pass

    def ended(self, job, now_s):
        pass


def key(number):
    return RunKey("", str(number), 0)


class Rig:
    def __init__(self, idle_node_w=0.0, rated_node_w=5000.0, **control):
        machine = Machine(other=Hardware(idle_node_w=idle_node_w, rated_node_w=rated_node_w))
        self.engine = Engine(StatedLearner(), machine, ControlSettings(**control))
        self.now_s = 0

    def __getitem__(self, number):
        return self.engine.active[key(number)]

    def submit(self, number, node_w, nodes=1, time_limit_s=None):
        request = Request(name=str(node_w), nodes=nodes, time_limit_s=time_limit_s)
        return self.engine.observe(Job(key(number), request), self.now_s)

    def start(self, number, node_w, **request):
        self.submit(number, node_w, **request)
        return self.move(number, JobState.RUNNING)

    def move(self, number, state):
        job = self[number].job
        start_s = None if state is JobState.PENDING else self.now_s if job.start_s is None else job.start_s
        return self.engine.observe(job._replace(state=state, start_s=start_s), self.now_s)

    def run(self, duration_s, node_w, budget_w=None, lower_bound=()):
        """Reads each job of `node_w` and ticks, every ten seconds; returns the last decision."""
        for _ in range(duration_s // 10):
            self.now_s += 10
            for number, reading_w in node_w.items():
                self.engine.measure(key(number), Reading(self.now_s, reading_w, number in lower_bound))
            decision = self.engine.tick(self.now_s, budget_w)
        return decision
