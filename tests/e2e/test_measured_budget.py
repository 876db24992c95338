"""The closed loop: real Slurm, daemon, watchdog and collectors, with meters that the tests set."""

import signal

import pytest

from support.cluster import IDLE_W, NODES, RATED_W, running_cluster

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("cgroups")]
BOUND_W = RATED_W - IDLE_W


@pytest.fixture(scope="module")
def shared():
    with running_cluster(collectors=NODES, watchdog=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    yield shared
    shared.reset()


def on_node(cluster, node, watts, *options, **keywords):
    job = cluster.node_job(f"--nodelist={node}", *options, **keywords)
    cluster.wait_running(job)
    cluster.set_power(node, watts)
    return job


def test_a_curve_becomes_the_label_and_the_next_submission_is_predicted_from_it(cluster):
    for node in NODES[:2]:
        cluster.set_power(node, 200)
    job = cluster.node_job("--job-name=phases", "--nodelist=n1,n2", nodes=2, script="#!/bin/sh\nsrun sleep 600\n")
    assert "guess" in cluster.slurm.show(job)["AdminComment"]

    def heard(watts):
        curve = cluster.daemon.ctl("job", job)["curve"] if cluster.job(job) else None
        return curve and sum(each == pytest.approx(watts) for each in curve["node_w"]) >= 3

    cluster.wait(lambda: heard(200))
    cluster.set_power("n1", 400)
    cluster.wait(lambda: heard(300))
    cluster.slurm.run("scancel", str(job))
    label = cluster.wait(lambda: cluster.job(job)["measured"], timeout_s=20)
    assert (label["source"], label["scope"]) == ("sensors", "node")
    assert (label["min_node_w"], label["max_node_w"]) == pytest.approx((200, 300), abs=10)
    again = cluster.node_job("--job-name=phases", "--hold", nodes=2)
    assert cluster.noted(again)["avg"] == pytest.approx(label["avg_node_w"], abs=1)
    ended = cluster.daemon.ctl("job", job)
    assert ended["energy_j"] == pytest.approx(2 * sum(ended["curve"]["node_w"]), rel=0.3)  # its edges are partial


def test_a_job_measured_below_its_reservation_frees_watts_and_the_watchdog_calls_them_back(cluster):
    cluster.set_budget(2 * BOUND_W - 20)
    first = on_node(cluster, "n1", RATED_W)
    second = cluster.node_job("--nodelist=n2")
    cluster.wait_blocked(second)
    cluster.set_power("n1", IDLE_W + 30)
    cluster.wait_running(second)
    assert cluster.held_w(first) < BOUND_W

    cluster.slurm.run("scancel", str(second))
    cluster.wait(lambda: cluster.held_w(first) < 40 and cluster.budget()["domains"][0]["free_w"] >= BOUND_W)
    cluster.daemon.stop(number=signal.SIGKILL)
    try:
        cluster.wait(lambda: 5000 - cluster.holder_w() - cluster.held_w(first) == pytest.approx(BOUND_W - 20, abs=10))
        third = cluster.node_job("--nodelist=n3")
        cluster.wait_blocked(third)
    finally:
        cluster.daemon.start()
    cluster.wait_running(third)


def test_a_job_measured_above_its_reservation_holds_others_back(cluster):
    cluster.set_budget(2 * BOUND_W + 100)
    hot = on_node(cluster, "n1", IDLE_W + 800)
    cluster.wait(lambda: cluster.held_w(hot) >= 790)
    waiting = cluster.node_job("--nodelist=n2")
    cluster.wait_blocked(waiting)
    assert "far-above" in cluster.wait(lambda: cluster.job(hot)["flags"])
    cluster.slurm.run("scancel", str(hot))
    cluster.set_power("n1", IDLE_W)
    cluster.wait_running(waiting)


def test_a_silent_node_sends_its_job_back_to_its_bound_and_leaves_no_label(cluster):
    cluster.set_budget(4000)
    job = on_node(cluster, "n4", IDLE_W + 20)
    cluster.wait(lambda: cluster.held_w(job) < 30)
    cluster.collectors["n4"].kill()
    cluster.wait(lambda: cluster.held_w(job) > 100)
    assert [node["name"] for node in cluster.daemon.ctl("nodes", "--stale")["nodes"]] == ["h1", "n4"]
    cluster.start_collector("n4")
    cluster.wait_collectors()
    cluster.slurm.run("scancel", str(job))
    assert cluster.wait(lambda: "partial" in cluster.job(job)["flags"] and cluster.job(job))["measured"] is None
