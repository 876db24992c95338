"""The whole product on a real OpenPBS. Its one node has 32 CPUs; unmeasured, eight of them reserve 400 W."""

import contextlib
import re
import signal
import time

import pytest

from hpcpower.sandbox import sources
from hpcpower.sandbox.daemon import PrivateDaemon
from support.cluster import QUICK, Cluster
from support.pbs_server import HOST, NODE_CPUS, USER, running_pbs
from support.services import open_folder

pytestmark = pytest.mark.pbs
IDLE_W, RATED_W, JOB_W = 100, 1700, 400
NODE_W = RATED_W - IDLE_W
EVENTS = "queuejob,postqueuejob,modifyjob,runjob"


class PbsCluster(Cluster):
    def set_budget(self, jobs_w, **fields):
        return self.change(watts=jobs_w + 1 + IDLE_W, **fields)

    def submit(self, *options, cpus=8, **keywords):
        return self.pbs.qsub("-l", f"select=1:ncpus={cpus}", *options, **keywords)

    def held_w(self, job_id):
        return int(self.pbs.show(job_id).get("Resource_List.watts", 0))

    def noted(self, job_id):
        note = self.pbs.show(job_id).get("Resource_List.hpcpower_note", "")
        return {key: int(watts) for key, watts in re.findall(r"(\w+)=(\d+)W", note)}

    def state(self, job_id):
        return self.pbs.show(job_id).get("job_state")

    def wait_running(self, *job_ids):
        self.wait(lambda: all(self.state(job_id) == "R" for job_id in job_ids))

    def wait_blocked(self, job_id):
        def blocked():
            shown = self.pbs.show(job_id)
            assert shown["job_state"] == "Q", f"job {job_id} has started"
            return "resource: watts" in shown.get("comment", "")

        self.wait(blocked)

    def job(self, job_id):
        return super().job(job_id.partition(".")[0])


@pytest.fixture(scope="module")
def shared():
    with running_pbs() as pbs, open_folder() as folder, contextlib.ExitStack() as stack:
        scheduler = {"kind": "pbs", "pbs_conf": pbs.conf_path, "accounting_interval_s": 1}
        hardware = {"idle_node_w": IDLE_W, "rated_node_w": RATED_W}
        daemon = stack.enter_context(PrivateDaemon(folder, **QUICK | {"hardware": hardware, "scheduler": scheduler}))
        # A busy test machine would miss the real deadline now and then.
        settings = {"socket": daemon.submit_socket, "policy": daemon.state_dir / "plugin.policy", "deadline_ms": 1000}
        pbs.add_hook("hpcpower", sources.pbs_hooks() / "server_hook.py", EVENTS, settings)
        events, notices = "execjob_begin,execjob_end,exechost_periodic", {"notice_dir": folder / HOST / "notices"}
        pbs.add_hook("hpcpower_node", sources.pbs_hooks() / "node_hook.py", events, notices, ",freq=2")
        cluster = PbsCluster(folder, pbs, daemon, stack)
        cluster.pbs = pbs
        cluster.wait(cluster.polled_s)
        yield cluster
        assert "unexpected error" not in (log := daemon.log_path.read_text()), log
        assert "after an error" not in (log := pbs.server_log()), log[-3000:]


@pytest.fixture
def cluster(shared):
    yield shared
    shared.reset()


@pytest.mark.parametrize("event", ["postqueuejob", "queuejob"])
def test_500_submissions_in_a_row_are_annotated_across_interpreter_restarts(cluster, event):
    pbs = cluster.pbs
    cluster.set_budget(4000)
    cluster.daemon.stop()
    # Polling once an hour, the daemon cannot make up for a job that the hook has missed.
    config = cluster.daemon.config_path.read_text()
    cluster.daemon.config_path.write_text(config.replace('"poll_interval_s" = 0.5', '"poll_interval_s" = 3600'))
    cluster.daemon.start()
    cluster.wait(cluster.polled_s)
    pbs.qmgr(
        "set server python_restart_min_interval=1", "set server log_events=1023", f"set hook hpcpower event={event}"
    )
    try:
        restarts = pbs.server_log().count("Restarting Python interpreter")
        answering = cluster.daemon.submit_process()
        files = answering.num_fds()
        submit = "for n in $(seq 500); do qsub -f -h -l select=1:ncpus=8 -- /bin/true || exit; done"
        pbs.run("sh", "-c", submit, user=USER)
        shown = pbs.run("qstat", "-fw").stdout
        assert len(set(re.findall(r"hpcpower_note = hpcpower\[.* id=(\w+)\]", shown))) == 500
        assert shown.count(f"Resource_List.watts = {JOB_W}\n") == 500
        assert pbs.server_log().count("Restarting Python interpreter") >= restarts + 3
        assert answering.num_fds() <= files + 2, "a stream that outlives its interpreter holds a thread of the daemon's"
    finally:
        pbs.qmgr(f'set hook hpcpower event="{EVENTS}"', "unset server python_restart_min_interval")
        pbs.cancel_all()
        cluster.daemon.stop()
        cluster.daemon.config_path.write_text(config)
        cluster.daemon.start()


def test_the_budget_holds_and_moves_live_and_adopts_waiting_jobs(cluster):
    adopted = cluster.submit("-h")
    assert cluster.noted(adopted) and not cluster.held_w(adopted)
    cluster.set_budget(2 * JOB_W)
    cluster.wait(lambda: cluster.held_w(adopted) == JOB_W)
    first, second, third = (cluster.submit() for _ in range(3))
    cluster.wait_running(first, second)
    cluster.wait_blocked(third)
    cluster.wait(lambda: [job["job_id"] for job in cluster.budget()["blocked"]] == [third.partition(".")[0]])
    cluster.pbs.run("qdel", first)
    cluster.wait_running(third)
    cluster.pbs.run("qrls", adopted)
    cluster.wait_blocked(adopted)
    cluster.set_budget(3 * JOB_W)
    cluster.wait_running(adopted)


def test_each_subjob_is_charged(cluster):
    cluster.set_budget(2 * JOB_W)
    array = cluster.submit("-J", "1-9:2")
    cluster.wait_running(array.replace("[]", "[1]"), array.replace("[]", "[3]"))
    cluster.wait_polls(3)
    assert cluster.state(array.replace("[]", "[5]")) == "Q"
    assert cluster.budget()["domains"][0]["reserved_w"] == 2 * JOB_W


def test_an_owner_cannot_touch_the_watts_and_a_resize_raises_them(cluster):
    cluster.set_budget(4000)
    job, running = cluster.submit("-h"), cluster.submit("-l", "walltime=600")
    assert cluster.pbs.run("qalter", "-l", "watts=1", job, user=USER, check=False).returncode
    assert cluster.held_w(cluster.submit("-h", "-l", "watts=1")) == JOB_W
    cluster.daemon.send_signal(signal.SIGSTOP)
    try:
        cluster.pbs.run("qalter", "-l", "select=1:ncpus=16", job, user=USER)
        assert cluster.held_w(job) == NODE_W
    finally:
        cluster.daemon.send_signal(signal.SIGCONT)
    cluster.wait_running(running)
    cluster.pbs.run("qalter", "-l", "walltime=300", running, user=USER)


def test_a_routed_job_and_a_restarted_server_keep_their_watts(cluster):
    pbs = cluster.pbs
    cluster.set_budget(4000)
    pbs.qmgr("create queue route queue_type=route,route_destinations=workq,enabled=true,started=true")
    job = cluster.submit("-q", "route", "-a", "203001010000")
    pbs.qmgr("set queue route route_waiting_jobs=true")
    pbs.run("qmove", "workq", job)
    assert (pbs.show(job)["queue"], cluster.held_w(job)) == ("workq", JOB_W)
    note = pbs.show(job)["Resource_List.hpcpower_note"]
    pbs.restart_server()
    assert (pbs.show(job)["Resource_List.hpcpower_note"], cluster.held_w(job)) == (note, JOB_W)


@pytest.mark.parametrize("fault", ["stopped", "frozen"])
def test_without_the_daemon_no_job_is_rejected_and_the_fallback_holds_the_budget(cluster, fault):
    cluster.set_budget(NODE_W + 100)
    cluster.wait_polls()
    cluster.daemon.send_signal(signal.SIGSTOP) if fault == "frozen" else cluster.daemon.stop()
    try:
        first, *others = (cluster.submit() for _ in range(10))
        cluster.wait_running(first)
        cluster.wait_blocked(others[0])
        assert [(cluster.held_w(job), cluster.noted(job)) for job in others] == [(NODE_W, {})] * 9
    finally:
        cluster.daemon.send_signal(signal.SIGCONT) if fault == "frozen" else cluster.daemon.start()
    cluster.wait_running(*others[:2])
    assert cluster.held_w(others[0]) == JOB_W


def test_forced_runs_and_jobs_in_a_reservation_count(cluster):
    pbs = cluster.pbs
    cluster.set_budget(2 * JOB_W)
    start = time.strftime("%Y%m%d%H%M.%S", time.gmtime(time.time() + 4))
    reservation = pbs.run("pbs_rsub", "-R", start, "-D", 600, "-l", "select=1:ncpus=8", user=USER).stdout.split()[0]
    try:
        pbs.wait_for(lambda: "RESV_UNCONFIRMED" not in pbs.run("pbs_rstat", "-f").stdout)
        cluster.wait_running(cluster.submit("-q", reservation.partition(".")[0]))
        cluster.wait_polls(3)
        first, forced = cluster.submit(), cluster.submit()
        cluster.wait_running(first)
        cluster.wait_blocked(forced)
        pbs.run("qrun", "-H", f"({HOST}:ncpus=8)", forced)
        pbs.run("qdel", first)
        waiting = cluster.submit()
        cluster.wait_polls(4)
        cluster.wait_blocked(waiting)
    finally:
        pbs.run("pbs_rdel", reservation)
    cluster.wait_running(waiting)


def test_a_long_job_stays_out_of_a_coming_cut(cluster, tmp_path):
    cluster.set_budget(4 * JOB_W)
    start_s = time.time() + 1800
    cluster.change(add_windows=[{"start_s": start_s, "end_s": start_s + 600, "watts": IDLE_W + JOB_W // 2}])
    cluster.wait_polls(3)
    long, short = cluster.submit("-l", "walltime=3600"), cluster.submit("-l", "walltime=60")
    cluster.wait_running(short)
    cluster.wait_blocked(long)
    cluster.change(clear_windows=True)
    cluster.wait_running(long)


def test_disable_releases_everything_and_scheduling_stays_off_if_it_was(cluster):
    pbs = cluster.pbs
    cluster.set_budget(JOB_W)
    first, second = cluster.submit(), cluster.submit()
    cluster.wait_running(first)
    pbs.qmgr("set server scheduling=false")
    try:
        assert cluster.daemon.ctl("disable")["refusals"] == []
        cluster.wait_polls()
        server = pbs.run("qstat", "-Bf").stdout
        assert "scheduling = False" in server and "resources_available.watts" not in server
        assert not cluster.held_w(second)
    finally:
        cluster.daemon.ctl("enable")
        pbs.qmgr("set server scheduling=true")


@pytest.fixture(scope="module")
def measured(shared):
    shared.daemon.start_watchdog()
    shared.start_collector(HOST, cpus=NODE_CPUS, cgroup_root=shared.folder / "no-cgroups")
    shared.wait_collectors()
    return shared


def test_freed_watts_start_a_waiting_job_and_are_not_freed_twice(cluster, measured):
    cluster.set_budget(2 * JOB_W - 20)
    cluster.set_power(HOST, IDLE_W + 20)
    first, second, large = cluster.submit("-N", "cool"), cluster.submit(), cluster.submit(cpus=15)
    cluster.wait_running(first, second)
    assert cluster.held_w(first) + cluster.held_w(second) == 2 * JOB_W
    # PBS now frees all that the two held, though the total already includes most of it.
    cluster.pbs.qmgr("set server scheduling=false")
    cluster.pbs.run("qdel", "-Wforce", large)
    cluster.wait(lambda: cluster.budget()["domains"][0]["reserved_w"] < 100)
    cluster.wait_polls()
    waiting = [cluster.submit("-N", "unknown") for _ in range(3)]
    cluster.daemon.send_signal(signal.SIGSTOP)
    try:
        cluster.pbs.run("qdel", "-Wforce", first, second)
        cluster.pbs.qmgr("set server scheduling=true")
        cluster.wait_blocked(waiting[2])
        assert [cluster.state(job) for job in waiting] == ["R", "Q", "Q"]
    finally:
        cluster.daemon.send_signal(signal.SIGCONT)


def test_a_finished_job_is_learnt_from_and_its_energy_is_in_accounting(cluster, measured, tmp_path):
    pbs, ran = cluster.pbs, cluster.pbs.folder / "epilogue-ran"
    (pbs.home / "mom_priv" / "epilogue").write_text(f"#!/bin/sh\necho $1 >> {ran}\n")
    (pbs.home / "mom_priv" / "epilogue").chmod(0o755)
    cluster.set_power(HOST, 640)
    # Long enough that the seconds after the node hook's last call are under a fifth of the run.
    job = cluster.submit("-N", "solver", cpus=NODE_CPUS, seconds=60)
    label = cluster.wait(lambda: (cluster.job(job) or {}).get("measured"), 100)
    assert (label["source"], label["avg_node_w"]) == ("sensors", pytest.approx(640, rel=0.02))
    assert cluster.noted(cluster.submit("-h", "-N", "solver", cpus=NODE_CPUS))["avg"] == pytest.approx(640, rel=0.3)
    assert job in ran.read_text()
    logs = list((pbs.home / "server_priv" / "accounting").iterdir())
    [record] = [line for path in logs for line in path.read_text().splitlines() if f";E;{job};" in line]
    used = {key: float(value) for key, value in re.findall(r"resources_used\.(\w+)=([\d.]+) ", record)}
    assert used["hpcpower_joules"] / used["hpcpower_seconds"] == pytest.approx(640, rel=0.05)
    assert used["energy"] == pytest.approx(used["hpcpower_joules"] / 3.6e6, rel=0.05)
    assert cluster.daemon.ctl("import", *logs, "--state-dir", tmp_path)["with_power"] >= 1, record
