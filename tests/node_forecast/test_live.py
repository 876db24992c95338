"""The two live forecasters on a real core and a virtual clock, with synthetic samples."""

import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from hpcpower.app.caller import Caller
from hpcpower.app.config import Config
from hpcpower.app.core import Core, Watched
from hpcpower.app.gpu_forecasting import GpuForecasting
from hpcpower.app.ingest import NodeReport
from hpcpower.app.load_forecasting import LoadForecasting, forecast_load
from hpcpower.domain.budget import Budget, Mode
from hpcpower.domain.errors import DeniedError, NotFoundError, UnavailableError
from hpcpower.domain.job import Job, JobState, Request, RunKey
from hpcpower.domain.queue import QueuedJob
from hpcpower.domain.site import Partition, Site
from hpcpower.forecast.gpu.history import GpuHistory, as_floats
from hpcpower.forecast.load.history import LoadHistory
from hpcpower_proto.v1 import telemetry_pb2 as pb
from hpcpower_proto.v1.node_forecast_pb2 import LoadForecastRequest
from support.node_traces import SMALL_GPU, START_S, epochs, gpu_settings, load_settings, waves

ADMIN, USER = Caller("root", True), Caller("someone", False)


class Daemon:
    def __init__(self, folder):
        self.now_s = float(START_S)
        settings = {
            "gpu_forecast": gpu_settings(model="analogue", context=150),
            "load_forecast": load_settings(model="trees"),
        }
        self.core = Core(Config(state_dir=folder, **settings), lambda: self.now_s)
        self.core.budget = Budget({"": 1000}, Mode.ENFORCE)
        self.core.site = Site(partitions={"p": Partition(frozenset({"n0", "n1", "n9"}))})
        self.core.live, self.ingest, self.fits = self, SimpleNamespace(nodes={}), 0
        self.restart()

    def restart(self):
        self.gpu, self.load = GpuForecasting(self.core, self), LoadForecasting(self.core, self)

    def apart(self, work):
        self.fits += 1
        return pickle.loads(pickle.dumps(work))(self.core)  # as it travels to the trainer

    def queue(self, job_id, node, after=()):
        key = RunKey("", job_id, START_S)
        job = Job(key, Request(), JobState.RUNNING, int(self.now_s)) if node else Job(key, Request())
        self.core.watched[key] = Watched(QueuedJob(job, job_id, ("p",), nodes=(node,) if node else (), after=after))

    def hear_gpus(self, traces, throttled=False):
        """By node, which is also its job's id: each GPU's (steps, 2), sent a step at a time."""
        for step in range(len(next(iter(traces.values()))[0])):
            self.now_s += 1
            for node, own in traces.items():
                sample = pb.NodeSample(interval_s=1)
                for number, values in enumerate(own):
                    power_w, util_pct = values[step].tolist()
                    sample.gpus.add(uuid=f"GPU-{number}", power_w=power_w, util_pct=util_pct, job_id=node)
                    sample.gpus[-1].MergeFrom(pb.GpuSample(min_limit_w=100, max_limit_w=400, throttled=throttled))
                sample.jobs.add(job_id=node, power_w=100 + sum(gpu.power_w for gpu in sample.gpus))
                self.ingest.nodes[node] = NodeReport(self.now_s, 0, sample, self.now_s, caps_allowed=True)
                self.gpu.on_sample(node, sample, self.now_s)

    def hear_load(self, cpu):
        for column in cpu.T:
            self.now_s += 300
            for number, cpu_pct in enumerate(column):
                scope = pb.POWER_SCOPE_COMPONENTS if number == 1 else pb.POWER_SCOPE_NODE
                sample = pb.NodeSample(interval_s=300, scope=scope, node_w=200, use={"cpu_pct": cpu_pct})
                self.load.on_sample(f"n{number}", sample, self.now_s)
            self.load.follow(self.now_s)


@pytest.fixture
def daemon(tmp_path):
    daemon = Daemon(tmp_path)
    yield daemon
    daemon.core.store.database.close()
    assert not daemon.core.problems


def steady(steps, power_w):
    return np.tile([power_w, 80], (steps, 1)) + np.random.default_rng(0).normal(0, 1, (steps, 2))


def test_caps_are_untouched_until_a_model_is_calibrated_which_outlives_a_restart(daemon):
    daemon.queue("n1", "n1")
    traces = {"n1": [epochs(300, high_w=180), epochs(300, high_w=340)]}
    daemon.hear_gpus(traces)
    caps = {"n1": {"n1": (500, math.inf)}}
    assert (daemon.gpu.refine(caps, daemon.now_s), daemon.gpu.needs_w("n1", "n1")) == (caps, {})
    daemon.gpu.train_if_due()
    daemon.gpu.train_if_due()
    daemon.restart()
    daemon.hear_gpus(traces)
    daemon.gpu.refine(caps, daemon.now_s)
    needs_w = daemon.gpu.needs_w("n1", "n1")
    assert needs_w == pytest.approx({"GPU-0": 195, "GPU-1": 355}, abs=15)
    assert daemon.fits == 1

    daemon.hear_gpus({"n1": [steady(40, 150)] * 2}, throttled=True)
    daemon.gpu.refine(caps, daemon.now_s)
    assert all(daemon.gpu.needs_w("n1", "n1")[gpu] >= need_w for gpu, need_w in needs_w.items())
    daemon.gpu.refine(caps, daemon.now_s + 60)
    assert daemon.gpu.needs_w("n1", "n1") == {}


def test_a_cut_moves_only_to_a_job_on_which_a_cap_would_hold(daemon):
    daemon.queue("n1", "n1")
    daemon.queue("n2", "n2")
    bursts = steady(400, 150)
    bursts[15::16] = 350, 100
    daemon.hear_gpus({"n1": [steady(400, 380)], "n2": [bursts]})
    daemon.gpu.train_if_due()
    caps = {"n1": {"n1": (400, math.inf)}}
    refined = daemon.gpu.refine(caps, daemon.now_s)
    assert refined["n1"]["n1"] == (pytest.approx(480, abs=5), math.inf)
    assert refined["n2"]["n2"] == pytest.approx((370, daemon.now_s + SMALL_GPU.horizon), abs=5, rel=0)
    daemon.ingest.nodes["n2"] = daemon.ingest.nodes["n2"]._replace(caps_allowed=False)
    assert daemon.gpu.refine(caps, daemon.now_s) == caps


def test_a_damaged_file_is_ignored(daemon):
    for name in ("gpu.model", "gpu.traces", "load.model", "load.series"):
        (daemon.core.folder.path / name).write_bytes(b"PK\x03\x04 cut")
    daemon.restart()
    assert "no bounds" in daemon.gpu.describe()
    assert "persistence until" in daemon.load.describe()


def test_gpu_readings_land_on_the_step_with_gaps_missing():
    history = GpuHistory(SMALL_GPU)
    history.add("n", "g", "1", 102, 2, ([100, 110], [5, 6]))
    history.add("n", "g", "1", 104.1, 2, ([10, 20, -1, 40], [7]))
    trace = history.add("n", "g", "1", 107, 1, ([10**6], []))
    values = as_floats(np.column_stack(trace.channels))
    np.testing.assert_array_equal(values, [[100, 5], [110, 6], [15, 7], [40, 7], *[[np.nan] * 2] * 3])
    assert len(history.add("n", "g", "2", 108, 1, ([1], [1])).channels[0]) == 1


def test_gpu_history_is_bounded_and_teaches_nothing_throttled():
    history = GpuHistory(SMALL_GPU)
    for end_s in range(10, 70_000, 10):
        history.add("n", "free", "1", end_s, 10, ([300] * 10, [90] * 10))
        history.add("n", "held", "1", end_s, 10, ([150] * 10, [90] * 10)).throttled_s = end_s
    assert len(history.pool) == history.pool.maxlen
    assert {piece[0, 0] for piece in history.pieces()} == {300}
    assert len(history.nodes["n"]["held"].channels[0]) <= 4 * SMALL_GPU.context


def test_load_is_forecast_for_partitions_and_nodes_also_after_a_restart(daemon):
    with pytest.raises(UnavailableError):
        forecast_load(daemon.core, LoadForecastRequest(), USER)
    cpu = waves(steps=204)
    daemon.queue("7", "n0")
    daemon.hear_load(cpu[:, :200])
    daemon.now_s += 61
    request = LoadForecastRequest(partition="p", nodes=["n[2-3]"])
    assert forecast_load(daemon.core, request, ADMIN).nodes[0].cpu == pytest.approx([cpu[0, 199]] * 5)
    daemon.load.train_if_due()
    daemon.restart()
    reply = forecast_load(daemon.core, request, ADMIN)
    assert [node.name for node in reply.nodes] == ["n0", "n1", "n2", "n3", "n9"]
    assert reply.nodes[0].cpu == pytest.approx(cpu[0, 199:].tolist(), abs=6)
    assert reply.nodes[0].runtime_s[0] == 200 * 300
    partition = reply.partitions[0]
    assert partition.cpu == pytest.approx(cpu[:2, 199:].mean(axis=0).tolist(), abs=6)
    assert (partition.nodes, partition.reporting, partition.metered, partition.power_w[-1]) == (3, 2, 1, 200)

    assert forecast_load(daemon.core, LoadForecastRequest(), USER).partitions[-1].reporting == 8
    with pytest.raises(DeniedError):
        forecast_load(daemon.core, request, USER)
    with pytest.raises(NotFoundError, match="no node 'x'"):
        forecast_load(daemon.core, LoadForecastRequest(nodes=["x"]), ADMIN)


def test_a_dependency_is_remembered_after_the_scheduler_drops_it(daemon):
    daemon.queue("8", None, after=("7",))
    daemon.hear_load(waves(steps=1))
    daemon.queue("8", "n0")
    daemon.hear_load(waves(steps=2))
    daemon.core.watched.clear()
    daemon.hear_load(waves(steps=1))
    assert daemon.load._record().stints == [("8", ("n0",), START_S + 300, START_S + 1200, ("7",))]


def test_load_history_weighs_by_time_and_keeps_within_its_memory():
    history = LoadHistory(load_settings(memory_mb=1))
    for step in range(1, 80):
        for node in range(1000):
            history.add(str(node), step * 300 - 100, 200, (10, None, math.nan, None))
            history.add(str(node), step * 300, 100, (40, 5, None, None))
    frames = history.record().frames
    assert 0.95 * 2**20 < sum(frame.nbytes for _, frame in frames) < 1.02 * 2**20
    np.testing.assert_array_equal(frames[-1][1][0], [20, 5, np.nan, np.nan])
