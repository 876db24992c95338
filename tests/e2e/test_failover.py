"""Two daemons on one real PostgreSQL, each beside its own real slurmctld."""

import contextlib
import signal
import subprocess
import threading
import time

import grpc
import pytest

from hpcpower.sandbox import slurm_files, sources
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.slurm import PROGRAMS, PrivateSlurm
from hpcpower.store.folder import StateFolder
from hpcpower.store.store import Store
from hpcpower_proto.v1 import admin_pb2, telemetry_pb2, telemetry_pb2_grpc
from support.cluster import IDLE_W, QUICK, RATED_W, Cluster
from support.postgres import running_postgres
from support.services import open_folder, require, require_root

pytestmark = pytest.mark.slurm
NODE_W = RATED_W - IDLE_W
TAKEOVER_S = 15


@contextlib.contextmanager
def backup_controller(slurm, daemon):
    """Under its own host name, and with its own job_submit.lua, as on a second machine."""
    hosts, script = slurm.folder / "hosts", slurm.folder / "backup.lua"
    hosts.write_text("127.0.0.1 localhost\n127.0.0.2 backup\n")
    files = {"socket": daemon.submit_socket, "policy": daemon.state_dir / "plugin.policy"}
    settings = {**files, "module_folder": slurm.module_folder, "deadline_ms": 1000}
    script.write_text(slurm_files.job_submit_lua("", sources.lua_script(), settings))
    # A controller named localhost is taken for the primary on any host.
    conf = slurm.folder / "backup.conf"
    renamed = slurm.conf_path.read_text().replace("SlurmctldHost=localhost", "SlurmctldHost=primary")
    conf.write_text(renamed.replace("slurmctld.pid", "backup.pid"))
    own = {hosts: "/etc/hosts", script: slurm.conf_path.with_name("job_submit.lua"), conf: slurm.conf_path}
    mounts = "".join(f"mount --bind {ours} {place} && " for ours, place in own.items())
    argv = ["unshare", "--mount", "--uts", "sh", "-c", f"{mounts} hostname backup && exec slurmctld -D"]
    process = subprocess.Popen(argv, env=slurm.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def pair():
    require(*PROGRAMS, "unshare")
    require_root()
    with contextlib.ExitStack() as stack:
        postgres, folder = stack.enter_context(running_postgres()), stack.enter_context(open_folder())
        conf = ["SlurmctldHost=backup(127.0.0.2)", "SlurmctldTimeout=30"]
        slurm = stack.enter_context(
            PrivateSlurm(folder / "slurm", watts=5000, extra_conf=conf, settings={"deadline_ms": 1000})
        )
        shared = QUICK | {"store_url": postgres.new_url()}
        first = stack.enter_context(PrivateDaemon(folder / "a", slurm, **shared))
        beside_backup = {"kind": "slurm", "slurm_conf": slurm.conf_path}
        second = stack.enter_context(PrivateDaemon(folder / "b", **shared | {"scheduler": beside_backup}))
        stack.enter_context(backup_controller(slurm, second))
        clusters = [Cluster(folder, slurm, daemon, stack) for daemon in (first, second)]
        for cluster in clusters:
            cluster.postgres, cluster.url = postgres, shared["store_url"]
        clusters[0].wait(clusters[0].polled_s)
        clusters[0].set_budget(NODE_W)
        yield clusters


def acts(cluster):
    return not cluster.call("Status", admin_pb2.StatusRequest())["standing_by"]


def by_role(pair):
    pair[0].wait(lambda: sum(map(acts, pair)) == 1)
    return sorted(pair, key=lambda cluster: not acts(cluster))


@contextlib.contextmanager
def streaming(pair, job_id):
    """Sends one-second samples to whichever daemon takes them; yields the highest acknowledged."""
    acked, done = [0], threading.Event()

    def send(cluster):
        job = telemetry_pb2.JobSample(job_id=job_id, present_s=1, power_w=IDLE_W)
        sample = telemetry_pb2.NodeSample(
            sequence=acked[0] + 1, end_time=time.time(), interval_s=1, scope=1, jobs=[job]
        )
        request = telemetry_pb2.ReportRequest(node="h1", stream_id=job_id, sent_at=time.time(), samples=[sample])
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"unix:{cluster.daemon.state_dir}/admin.sock", options) as channel:
            acked[0] = telemetry_pb2_grpc.TelemetryStub(channel).Report(request, timeout=2).acked_sequence

    def stream():
        while not done.wait(0.05):
            for cluster in pair:
                with contextlib.suppress(grpc.RpcError):
                    send(cluster)

    thread = threading.Thread(target=stream)
    thread.start()
    try:
        pair[0].wait(lambda: acked[0])
        yield acked
        before = acked[0]
        pair[0].wait(lambda: acked[0] > before + 3)
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_the_standby_takes_over_with_no_sample_lost_and_never_two_acting(pair, fault, tmp_path):
    acting, standby = by_role(pair)
    with streaming(pair, fault) as acked:
        if fault == "killed":
            acting.daemon.stop(number=signal.SIGKILL)
        else:
            acting.daemon.send_signal(signal.SIGSTOP)
        try:
            standby.wait(lambda: acts(standby), TAKEOVER_S)
            standby.set_budget(2 * NODE_W)
        finally:
            acting.daemon.start() if fault == "killed" else acting.daemon.send_signal(signal.SIGCONT)
        for _ in range(20):
            assert (acts(acting), acts(standby), standby.holder_w()) == (False, True, 5000 - 2 * NODE_W)
            time.sleep(0.1)
    store = Store(StateFolder(tmp_path), acting.url)
    with contextlib.closing(store.database):
        assert sum(each.free_node_s for each in store.curves.windows(fault, 0, 2**40)) == pytest.approx(
            acked[0], abs=0.01
        )
    standby.set_budget(NODE_W)


def test_with_the_database_down_submissions_are_still_predicted_and_reserved_for(pair):
    cluster = pair[0]
    cluster.wait(lambda: f"limit_w={NODE_W + 1}\n" in cluster.slurm.policy_path.read_text())
    cluster.postgres.stop()
    try:
        cluster.wait(lambda: not any(map(acts, pair)))
        job = cluster.node_job("--hold")
        assert cluster.noted(job) and cluster.held_w(job) == NODE_W
    finally:
        cluster.postgres.start()
    acting, _ = by_role(pair)
    assert acting.wait(lambda: acting.job(job))["state"] == "pending"


def test_after_scontrol_takeover_the_other_daemon_answers_and_the_budget_holds(pair):
    beside_primary, beside_backup = pair
    slurm = beside_primary.slurm
    running = beside_primary.node_job()
    beside_primary.wait_running(running)
    slurm.run("scontrol", "takeover")
    slurm.stop_controller()
    beside_primary.daemon.stop(number=signal.SIGKILL)
    beside_backup.wait(lambda: acts(beside_backup), TAKEOVER_S)
    waiting = beside_backup.node_job()
    assert beside_backup.noted(waiting)
    # Just after a takeover only backfill may look at the queue, and it plans a start but gives no reason.
    slurm.wait_for(lambda: (shown := slurm.show(waiting))["StartTime"] != "Unknown" or shown["Reason"] == "Licenses")
    beside_backup.wait_polls()
    assert slurm.show(waiting)["JobState"] == "PENDING"
    beside_backup.set_budget(2 * NODE_W)
    beside_backup.wait_running(waiting)
