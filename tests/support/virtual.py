"""The daemon's use cases in this process, on a virtual clock, with a queue that the test writes."""

import pickle

from hpcpower.app.caller import Caller
from hpcpower.app.config import Config
from hpcpower.app.core import Core
from hpcpower.app.live import Live
from hpcpower.app.messages import as_dict
from hpcpower.app.use_cases import perform
from hpcpower.domain.job import Job, JobState, RunKey, normalise_request
from hpcpower.domain.queue import Holder, Queue, QueuedJob
from hpcpower.domain.site import NodeState, Partition, Site, Survey
from hpcpower.service.submit import Submit
from hpcpower_proto.v1 import admin_pb2, telemetry_pb2

START_S = 1_800_000_000
NODES = tuple(f"n{number}" for number in range(1, 9))
ROOT = Caller("root", admin=True)


class Scheduler:
    def __init__(self):
        self.site = Site("test", "1", {"main": Partition(frozenset(NODES), 8, 8)}, "main")
        self.nodes = dict.fromkeys(NODES, NodeState(True, 8, 0))
        self.jobs, self.holders, self.accounted, self.drains, self.changes = {}, [], [], [], []
        self.licences = {"watts": 100_000}

    def survey(self):
        return Survey(self.site, self.nodes)

    def totals(self):
        return self.licences

    def queue(self, site):
        return Queue(list(self.jobs.values()), self.holders)

    def finished(self, since_s, until_s):
        return [each for each in self.accounted if since_s <= each.job.end_s <= until_s]

    def change(self, changes):
        self.changes += changes
        for change in changes:
            fields = {name: new for name in ("licences", "comment") if (new := getattr(change, name)) is not None}
            job_id = change.queued.job.key.job_id
            self.jobs[job_id] = self.jobs[job_id]._replace(**fields)
        return []

    def withhold(self, site, holders, licences):
        self.holders = [Holder("0", True, licences)] if licences else []
        return self.holders

    def drain(self, licence, drains):
        self.drains = drains


class Replica:
    """The submit process's servicer, fed through pickles as the real one is."""

    def replace(self, predictor, around):
        self.servicer = Submit(*pickle.loads(pickle.dumps((predictor, around))))

    def send(self, update):
        self.servicer.take(pickle.loads(pickle.dumps(update)))

    def submissions(self):
        return [self.servicer.submitted.popleft() for _ in list(self.servicer.submitted)]


class Virtual:
    def __init__(self, folder, replica=None, **settings):
        self.now_s = START_S
        self.scheduler, self.replica = Scheduler(), replica or Replica()
        self.config = Config.model_validate({"state_dir": folder, **settings})
        self.sequences = {}
        self.start()

    def start(self):
        """Also after a crash: nothing is carried over but the store."""
        self.core = Core(self.config, lambda: self.now_s)
        self.live = Live(self.core, self.scheduler, self.replica, lambda work: work(Core(self.config)))
        self.live.start()
        self.round(0)

    def round(self, seconds=10):
        self.now_s += seconds
        self.live.round(survey=True)
        assert not [text for text in self.core.problems.values() if "a bug in" in text]

    def call(self, method, request, caller=ROOT):
        return as_dict(perform(self.core, method, request, caller))

    def job(self, job_id, caller=ROOT):
        return self.call("GetJob", admin_pb2.JobQuery(job_id=job_id), caller)["jobs"][0]

    def submit(self, job_id, shown=None, **asked):
        request = normalise_request(**{"user": "ada", "partition": "main", "name": "run", "exclusive": True} | asked)
        job = Job(RunKey("test", job_id, int(self.now_s)), request)
        self.scheduler.jobs[job_id] = QueuedJob(job, job_id, ("main",), job_id, **(shown or {}))

    def run(self, job_id, nodes=("n1",), shown=None, **asked):
        if job_id not in self.scheduler.jobs:
            self.submit(job_id, shown, nodes=len(nodes), **asked)
        self._move(job_id, state=JobState.RUNNING, start_s=int(self.now_s), node_list=",".join(nodes))
        self.scheduler.jobs[job_id] = self.scheduler.jobs[job_id]._replace(nodes=nodes)

    def end(self, job_id):
        self._move(job_id, state=JobState.ENDED, end_s=int(self.now_s))

    def _move(self, job_id, **fields):
        queued = self.scheduler.jobs[job_id]
        self.scheduler.jobs[job_id] = queued._replace(job=queued.job._replace(**fields))

    def sample(self, node, job_id, power_w, seconds=10, scope=telemetry_pb2.POWER_SCOPE_NODE, **fields):
        """Of the `seconds` up to now, in which the job had the whole node."""
        self.sequences[node] = self.sequences.get(node, 0) + 1
        job = telemetry_pb2.JobSample(job_id=job_id, present_s=seconds, power_w=power_w, share=1, **fields)
        return telemetry_pb2.NodeSample(
            sequence=self.sequences[node],
            end_time=self.now_s,
            interval_s=seconds,
            scope=scope,
            node_w=power_w,
            jobs=[job],
        )

    def report(self, node, *samples, clock_offset_s=0, **fields):
        request = telemetry_pb2.ReportRequest(
            node=node, stream_id="s", sent_at=self.now_s + clock_offset_s, samples=samples, **fields
        )
        for sample in request.samples:
            sample.end_time += clock_offset_s
        return self.live.ingest.report(request)

    def draw(self, job_id, watts_by_node, seconds, **fields):
        """Runs on for `seconds`, with a report from each node and a round every ten."""
        for _ in range(seconds // 10):
            self.now_s += 10
            for node, power_w in watts_by_node.items():
                self.report(node, self.sample(node, job_id, power_w, **fields))
            self.round(0)

    def finish(self, job_id, watts_by_node, **fields):
        self.draw(job_id, watts_by_node, 10, last=True, **fields)
        self.end(job_id)
        self.round(0)
