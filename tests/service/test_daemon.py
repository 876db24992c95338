"""The real daemon's processes and sockets, with no scheduler."""

import contextlib
import os
import queue
import signal
import stat
import threading
import time

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hpcpower.domain.errors import UnavailableError
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.history import synthetic_history, write_table
from hpcpower.store.folder import StateFolder
from hpcpower.store.store import Store
from hpcpower_proto.v1 import telemetry_pb2, telemetry_pb2_grpc
from hpcpower_proto.v1.submit_pb2 import Submission
from hpcpower_proto.v1.submit_pb2_grpc import SubmitStub
from support.collector import eventually, running_collector, scratch_settings, write_config
from support.services import open_folder
from support.sysfs import FakeJob, acpi_meter

LATTICE = Submission(user=b"physics", name=b"lattice_qcd_1", partition=b"main", tasks=8, time_limit_s=14400)


@pytest.fixture
def folder():
    with open_folder() as path:
        yield path


@pytest.fixture
def daemon(folder):
    with PrivateDaemon(folder) as running:
        yield running


def ask(daemon, submission=LATTICE):
    with grpc.insecure_channel(f"unix:{daemon.submit_socket}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
        return SubmitStub(channel).Annotate(submission, timeout=30)


@contextlib.contextmanager
def open_stream(daemon):
    outbox = queue.SimpleQueue()
    with grpc.insecure_channel(f"unix:{daemon.submit_socket}") as channel:
        answers = SubmitStub(channel).AnnotateEach(iter(outbox.get, None))
        try:
            yield lambda submission: outbox.put(submission) or next(answers)
        finally:
            outbox.put(None)


def test_it_is_healthy_keeps_its_files_private_and_leaves_nothing_behind(daemon):
    for name in ("submit.sock", "admin.sock"):
        with grpc.insecure_channel(f"unix:{daemon.state_dir / name}") as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert health.status == health_pb2.HealthCheckResponse.SERVING
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in daemon.state_dir.iterdir()}
    assert (modes["admin.sock"], modes["hpcpower.db"], modes["submit.sock"] & 0o007) == (0o600, 0o600, 0)
    children = psutil.Process(daemon.pid).children()
    with pytest.raises(UnavailableError, match="another hpcpowerd"), PrivateDaemon(daemon.state_dir.parent):
        pass
    assert "guess" in ask(daemon).note
    assert daemon.stop() == 0
    assert not list(daemon.state_dir.glob("*.sock"))
    assert children and not any(child.is_running() for child in children)


def test_an_import_is_trained_on_and_swapped_in_while_submissions_are_answered(daemon, folder):
    write_table(synthetic_history(600, int(time.time())), folder / "jobs.csv")
    notes, done = [], threading.Event()

    def submit():
        while not done.wait(0.05):
            with contextlib.suppress(grpc.RpcError):  # the plugin's one retry
                notes.append(ask(daemon).note)
                continue
            notes.append(None)
            notes[-1] = ask(daemon).note

    thread = threading.Thread(target=submit)
    thread.start()
    try:
        assert daemon.ctl("import", folder / "jobs.csv")["imported"] == 600
        assert ask(daemon).avg_node_w == pytest.approx(470, rel=0.1)
        eventually(lambda: '"event": "refit"' in daemon.log_path.read_text(), 200)
    finally:
        done.set()
        thread.join()
    assert all(notes) and "guess" in notes[0] and "guess" not in notes[-1]
    assert daemon.ctl("predict", "--user=physics", "--name=lattice_qcd_1", "--partition=main")["basis"] == "model"

    daemon.stop(number=signal.SIGKILL)
    model = daemon.state_dir / "submit.model"
    model.write_bytes(model.read_bytes()[:1000])
    daemon.start()
    assert ask(daemon).avg_node_w == pytest.approx(470, rel=0.1)
    assert "damaged" in daemon.log_path.read_text()


def test_the_submit_process_does_not_outlive_core(daemon):
    [child] = psutil.Process(daemon.pid).children()
    with open_stream(daemon) as exchange:
        assert exchange(LATTICE).note
        os.kill(daemon.pid, signal.SIGKILL)
        eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_open_streams_answer_in_order_and_keep_no_other_caller_waiting(daemon):
    with open_stream(daemon) as first, open_stream(daemon) as second:
        for nodes in (1, 3, 2):
            job = Submission(min_nodes=nodes, exclusive=True)
            assert first(job).reserve_w == second(job).reserve_w == ask(daemon, job).reserve_w > nodes
        assert daemon.stop() == 0


def test_a_request_past_the_limit_is_refused(daemon):
    with pytest.raises(grpc.RpcError) as refusal:
        ask(daemon, Submission(script=b"x" * 2**21))
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert ask(daemon, Submission(min_nodes=2**32 - 1, tasks=2**32 - 1, name=b"\xff" * 10_000)).reserve_w >= 1


def stored_node_s(daemon, job_id):
    store = Store(StateFolder(daemon.state_dir))
    with contextlib.closing(store.database):
        return sum(each.free_node_s for each in store.curves.windows(job_id, 0, 2**40))


def test_sigkill_in_mid_stream_loses_no_acknowledged_sample_and_counts_none_twice(daemon):
    acked, done = [0], threading.Event()

    def stream():
        while not done.is_set():
            job = telemetry_pb2.JobSample(job_id="1", present_s=1, power_w=300)
            samples = [
                telemetry_pb2.NodeSample(sequence=each, end_time=time.time(), interval_s=1, scope=1, jobs=[job])
                for each in range(acked[0] + 1, acked[0] + 4)
            ]
            request = telemetry_pb2.ReportRequest(node="n1", stream_id="s", sent_at=time.time(), samples=samples)
            with grpc.insecure_channel(
                f"unix:{daemon.state_dir}/admin.sock", [("grpc.use_local_subchannel_pool", 1)]
            ) as channel:
                try:
                    acked[0] = telemetry_pb2_grpc.TelemetryStub(channel).Report(request, timeout=30).acked_sequence
                except grpc.RpcError:
                    time.sleep(0.05)

    thread = threading.Thread(target=stream)
    thread.start()
    try:
        for kills in range(1, 4):
            eventually(lambda kills=kills: acked[0] > 0 and acked[0] >= 60 * kills)
            daemon.stop(number=signal.SIGKILL)
            before = acked[0]
            assert before - 0.01 <= stored_node_s(daemon, "1") <= before + 6.01
            daemon.start()
            eventually(lambda before=before: acked[0] > before)
    finally:
        done.set()
        thread.join()
    assert stored_node_s(daemon, "1") == pytest.approx(acked[0], abs=0.01)


def test_a_real_collector_that_is_killed_goes_on_without_doubling(daemon, folder):
    quick = {"sample_s": 0.1, "interval_s": 0.2, "report_s": 0.2, "sensors": ["acpi"], "cpus": 8}
    settings = scratch_settings(folder / "node", daemons=[f"unix:{daemon.state_dir}/admin.sock"], **quick)
    acpi_meter(settings["sysfs_root"], 300)
    FakeJob(settings["cgroup_root"], "job_5", "0-7")
    path, lived_s = write_config(folder / "collector.toml", settings), 0
    for _ in range(3):
        before_s, began_s = stored_node_s(daemon, "5"), time.monotonic()
        with running_collector(path):
            eventually(lambda before_s=before_s: stored_node_s(daemon, "5") > before_s + 1)
        lived_s += time.monotonic() - began_s
    assert 3 < stored_node_s(daemon, "5") <= lived_s
    assert daemon.ctl("nodes")["nodes"][0]["power_w"] == 300


def test_core_gives_way_to_the_submit_process(daemon):
    own, core = psutil.Process(), psutil.Process(daemon.pid)
    submit = daemon.submit_process()
    assert (submit.nice(), submit.cpu_affinity()) == (own.nice(), own.cpu_affinity())
    assert core.nice() > own.nice()
    assert len(core.cpu_affinity()) == max(len(own.cpu_affinity()) - 1, 1)
