"""Modes, windows, domains, preemption and the emergency stop, on a real Slurm. Every job reserves its rating."""

import json
import signal
import sys
import time

import pytest

from hpcpower.domain.errors import InputError
from support.cluster import IDLE_W, NODES, RATED_W, running_cluster

pytestmark = pytest.mark.slurm
NODE_W = RATED_W - IDLE_W
IDLE_ALL_W = len(NODES) * IDLE_W


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    heard = tmp_path_factory.mktemp("hook") / "heard.json"
    conf = [
        "PreemptType=preempt/partition_prio",
        "PreemptMode=REQUEUE",
        "PartitionName=urgent Nodes=n[1-4] PriorityTier=5 PreemptMode=OFF",
        "PartitionName=long Nodes=n[1-4] MaxTime=14-0",
    ]
    slurm = {"extra_conf": conf, "licences": {"watts_left": 5000, "matlab": 9}, "features": {"n4": "liquid"}}
    budget = {
        "domains": {"left": {"licence": "watts_left", "nodes": "n[1-2]"}},
        "classes": {"liquid": 300},
        "hook": [sys.executable, "-c", f"import sys; open({str(heard)!r}, 'w').write(sys.stdin.read())"],
    }
    with running_cluster(slurm=slurm, budget=budget) as cluster:
        cluster.heard = heard
        yield cluster


@pytest.fixture
def cluster(shared):
    yield shared
    shared.reset()


def ids(jobs):
    return [int(job["job_id"]) for job in jobs]


def test_a_cut_says_what_can_be_reached_and_by_when(cluster):
    cluster.set_budget(4000)
    short, long = cluster.node_job("--time=10", nodes=2), cluster.node_job("--time=100")
    cluster.wait_running(short, long)
    waiting = cluster.node_job("--begin=now+8")
    cluster.heard.unlink(missing_ok=True)
    outlook = cluster.set_budget(NODE_W + 100)["outlook"]
    assert (outlook["power_w"], outlook["shortfall_w"]) == (3 * NODE_W + IDLE_ALL_W, 2 * NODE_W - 101)
    assert outlook["latest_s"] == pytest.approx(time.time() + 600, abs=60)
    assert ids(outlook["jobs"]) == [short, long]
    assert ids(
        json.loads(cluster.wait(lambda: cluster.heard.exists() and cluster.heard.read_text()))["outlook"]["jobs"]
    ) == [short, long]
    cluster.wait_blocked(waiting)
    assert f"set to {NODE_W + 101 + IDLE_ALL_W} W" in cluster.daemon.ctl("budget", "audit")["entries"][0]["change"]


def test_a_dry_run_lists_who_would_wait_and_changes_nothing(cluster):
    running = cluster.node_job(nodes=4)
    cluster.wait_running(running)
    waiting = cluster.node_job()
    changes = cluster.daemon.ctl("budget", "audit")
    assert ids(cluster.daemon.ctl("budget", "set", "2.1kW", "--dry-run")["blocked"]) == [waiting]
    assert cluster.daemon.ctl("budget", "set", "3kW", "--dry-run")["blocked"] == []
    assert (cluster.budget()["budget_w"], cluster.holder_w()) == (None, None)
    assert cluster.daemon.ctl("budget", "audit") == changes
    with pytest.raises(InputError, match="leaves nothing for jobs"):
        cluster.change(watts=IDLE_ALL_W)


def test_shadow_only_reports_and_partitions_move_one_by_one(cluster):
    cluster.set_budget(NODE_W, mode="shadow")
    first = cluster.node_job()
    cluster.wait_running(first)
    second = cluster.node_job()
    assert ids(cluster.wait(lambda: cluster.budget()["would_have_waited"])) == [second]
    assert (cluster.held_w(second), cluster.holder_w()) == (None, None)

    cluster.change(mode="enforce", partitions=["other"])
    free, bound = cluster.node_job(), cluster.node_job("--partition=other")
    cluster.wait_running(free)
    cluster.wait_blocked(bound)  # on the watts of jobs that hold no licence
    cluster.slurm.run("scancel", str(first), str(second), str(free))
    cluster.wait_running(bound)


def test_a_large_job_does_not_starve_while_watts_are_withheld(cluster):
    cluster.set_budget(3 * NODE_W)
    assert cluster.holder_w() == 5000 - 3 * NODE_W
    running = cluster.node_job("--time=60")
    cluster.wait_running(running)
    large = cluster.node_job("--time=60", nodes=3)
    cluster.wait_blocked(large)
    long, short = cluster.node_job("--time=600"), cluster.node_job("--time=5")
    cluster.wait_running(short)
    assert cluster.slurm.show(long)["JobState"] == "PENDING"
    cluster.slurm.run("scancel", str(running), str(short))
    cluster.wait_running(large)


def test_a_job_that_can_never_fit_is_reported_blocks_nobody_and_can_be_overridden(cluster):
    cluster.set_budget(2 * NODE_W)
    giant = cluster.node_job("--licenses=matlab:2", nodes=3)
    assert ids(cluster.wait(lambda: cluster.budget()["never_fit"])) == [giant]
    small = cluster.node_job("--time=1-0")
    cluster.wait_running(small)
    cluster.slurm.run("scancel", str(small))
    cluster.wait_blocked(giant)
    assert cluster.daemon.ctl("budget", "override", giant)["never_fit"] == []
    cluster.wait_running(giant)
    assert cluster.held_w(giant, "matlab") == 2
    cluster.wait_blocked(cluster.slurm.sbatch())


def test_a_day_of_hourly_windows_is_honoured_and_admits_a_week_long_job_that_fits_the_deepest(cluster, tmp_path):
    cluster.set_budget(4 * NODE_W)
    now_s, nodes_allowed = int(time.time()), [3, 4, 2, 3, 4, 1, 2, 3] * 3
    rows = [
        f"{now_s + 3600 * (hour + 1)};{IDLE_ALL_W + 1 + NODE_W * nodes}" for hour, nodes in enumerate(nodes_allowed)
    ]
    (tmp_path / "day.csv").write_text("\n".join(["Time;Watts", *rows]))
    assert len(cluster.daemon.ctl("budget", "schedule", "load", tmp_path / "day.csv")["windows"]) == 24
    too_hot = cluster.node_job("--partition=long", "--time=7-0", nodes=2)
    cluster.wait_blocked(too_hot)
    cluster.slurm.run("scancel", str(too_hot))
    week = cluster.node_job("--partition=long", "--time=7-0")
    cluster.wait_running(week)
    # Only the first three windows, of which the deepest leaves two nodes.
    morning = cluster.node_job("--time=4:30:00")
    cluster.wait_running(morning)
    before_any = cluster.node_job("--time=30")
    cluster.wait_running(before_any)
    cluster.wait_blocked(cluster.node_job("--time=4:30:00"))


def test_a_window_moves_to_the_holder_when_it_opens_and_is_given_back_when_it_ends(cluster):
    cluster.set_budget(4 * NODE_W)
    window = {"start_s": time.time() + 5, "end_s": time.time() + 14, "watts": IDLE_ALL_W + 1 + NODE_W}
    cluster.change(add_windows=[window])
    assert "hpcpower-drain" in cluster.slurm.run("scontrol", "show", "reservation").stdout
    job = cluster.node_job(nodes=2)
    cluster.wait(lambda: cluster.holder_w() == 5000 - NODE_W)
    cluster.wait(lambda: "hpcpower-drain" not in cluster.slurm.run("scontrol", "show", "reservation").stdout)
    cluster.wait_running(job)
    assert time.time() >= window["end_s"]


def test_an_urgent_job_does_not_wait_on_its_victims_watts(cluster):
    cluster.set_budget(4 * NODE_W)
    victims = [cluster.node_job("--requeue") for _ in NODES]
    cluster.wait_running(*victims)
    urgent = cluster.node_job("--partition=urgent", nodes=2)
    cluster.wait_running(urgent)
    cluster.wait(lambda: cluster.held_w(urgent) == 2 * NODE_W)
    assert sorted(cluster.slurm.show(job)["JobState"] == "RUNNING" for job in victims) == [False, False, True, True]
    assert [cluster.held_w(job) for job in victims] == [NODE_W] * 4


def test_an_urgent_job_that_would_displace_nobody_gets_no_credit(cluster):
    cluster.set_budget(NODE_W)
    cluster.wait_running(cluster.node_job())
    urgent = cluster.node_job("--partition=urgent")
    cluster.wait_polls(3)
    cluster.wait_blocked(urgent)


def test_a_suspended_job_frees_its_watts_and_has_its_bound_again_when_resumed(cluster):
    cluster.set_budget(NODE_W)
    job = cluster.node_job()
    cluster.wait_running(job)
    cluster.slurm.run("scontrol", "suspend", str(job))
    other = cluster.node_job()
    cluster.wait_running(other)
    cluster.slurm.run("scancel", str(other))
    cluster.slurm.run("scontrol", "resume", str(job))
    cluster.wait(lambda: cluster.holder_w() == 5000 - NODE_W)
    assert cluster.held_w(job) == NODE_W
    cluster.wait_blocked(cluster.node_job())


def test_a_domain_has_its_own_budget(cluster):
    cluster.set_budget(4000)
    cluster.change(domain="left", watts=2 * IDLE_W + 1 + NODE_W)
    outside = cluster.node_job("--nodelist=n3")
    cluster.wait(lambda: cluster.held_w(outside, "watts_left") is None)
    inside = cluster.node_job("--nodelist=n1")
    cluster.wait_running(inside)
    waiting = cluster.node_job("--nodelist=n2")
    cluster.wait_blocked(waiting)
    cluster.change(domain="left", clear=True)
    cluster.wait_running(waiting)


def test_a_hot_job_prefers_its_class_of_node_where_that_cannot_get_it_rejected(cluster):
    hot, wide, cool = cluster.node_job(), cluster.node_job(nodes=2), cluster.slurm.sbatch()
    cluster.wait_running(hot, wide, cool)
    assert cluster.slurm.show(hot)["NodeList"] == "n4"


def test_disable_releases_everything_with_the_daemon_and_the_database_down(cluster):
    cluster.set_budget(NODE_W)
    cluster.change(add_windows=[{"start_s": time.time() + 2 * 86400, "end_s": time.time() + 3 * 86400, "watts": 500}])
    running = cluster.node_job("--licenses=matlab:1")
    cluster.wait_running(running)
    waiting = cluster.node_job()
    cluster.wait_blocked(waiting)
    cluster.daemon.stop(number=signal.SIGKILL)
    database = cluster.daemon.state_dir / "hpcpower.db"
    database.rename(database.with_suffix(".away"))
    database.mkdir()
    try:
        assert cluster.daemon.ctl("disable")["released_jobs"] == 2
    finally:
        database.rmdir()
        database.with_suffix(".away").rename(database)
        cluster.daemon.start()
    later = cluster.node_job()
    cluster.wait_running(waiting, later)
    cluster.wait_polls()
    assert [cluster.held_w(job) for job in (running, waiting, later)] == [None] * 3
    assert (cluster.held_w(running, "matlab"), cluster.holder_w()) == (1, None)
    assert "hpcpower-drain" not in cluster.slurm.run("scontrol", "show", "reservation").stdout
    cluster.daemon.ctl("enable")
    cluster.wait(lambda: cluster.held_w(running) == NODE_W)
