"""What the daemon asks of the scheduler, on a virtual clock."""

import dataclasses

import pytest

from hpcpower.app.watchdog import call_back
from hpcpower.domain.errors import InputError
from hpcpower.domain.site import NodeState
from hpcpower_proto.v1 import admin_pb2, telemetry_pb2
from support.virtual import NODES, Virtual

TOTAL_W, IDLE_W, NODE_W = 100_000, 100, 400
IDLE_ALL_W = len(NODES) * IDLE_W


def make(folder, budget_w=5000, **settings):
    plain = {
        "hardware": {"idle_node_w": IDLE_W, "rated_node_w": IDLE_W + NODE_W},
        "control": {"surprise": 1, "swing_cover": 0},
    }
    site = Virtual(folder, **plain | settings)
    site.watchdog = site.core.folder.lock(site.core.folder.watchdog_lock)
    site.call("ChangeBudget", admin_pb2.BudgetChange(watts=budget_w))
    return site


@pytest.fixture
def site(tmp_path):
    return make(tmp_path)


def free_w(site):
    held_w = sum(job.licences.get("watts", 0) for job in site.scheduler.jobs.values() if job.nodes)
    return TOTAL_W - site.scheduler.holders[0].licences["watts"] - held_w


def test_a_job_that_cannot_carry_the_licence_is_withheld_for(site):
    before_w = free_w(site)
    site.run("1", ("n1", "n2"), shown={"can_carry": False, "licences": {"a": 1, "b": 1}})
    site.round()
    assert (before_w, free_w(site)) == (5000 - IDLE_ALL_W - 1, before_w - 2 * NODE_W)
    assert site.scheduler.jobs["1"].licences == {"a": 1, "b": 1}


def test_where_only_a_leader_may_hold_licences_it_holds_for_every_component(site):
    site.scheduler.site = dataclasses.replace(site.scheduler.site, component_licences=False)
    site.submit("7+0")
    site.submit("7+1", {"leader_id": "7+0"}, nodes=2)
    site.round()
    assert [job.licences for job in site.scheduler.jobs.values()] == [{"watts": 3 * NODE_W}, {}]


def test_updates_are_rate_limited_head_first_and_stop_once_all_is_right(tmp_path):
    site = make(tmp_path, scheduler={"updates_per_poll": 5, "queue_head": 3})
    for number in range(12):
        site.submit(str(number), {"priority": number})
    site.submit("deep", {"priority": -1, "licences": {"watts": 3 * NODE_W}})
    site.round()
    assert [job_id for job_id, job in site.scheduler.jobs.items() if job.licences] == [
        "7",
        "8",
        "9",
        "10",
        "11",
        "deep",
    ]
    for _ in range(3):
        site.round()
    site.scheduler.changes.clear()
    site.round()
    assert site.scheduler.changes == []
    assert site.scheduler.jobs["deep"].licences == {"watts": 3 * NODE_W}


def test_others_comments_stay_when_a_note_is_added(site):
    site.submit("1", {"comment": "billing=7 \\1"})
    site.round()
    assert site.scheduler.jobs["1"].comment.startswith("billing=7 \\1 hpcpower[")


def test_power_ramps_back_at_the_set_rate(site):
    site.call("ChangeBudget", admin_pb2.BudgetChange(watts=2000))
    low_w = free_w(site)
    site.call("ChangeBudget", admin_pb2.BudgetChange(watts=6000))
    for _ in range(6):
        site.round()
    assert free_w(site) == low_w + 0.2 * 6000


def test_a_sleeping_node_costs_nothing_until_a_job_would_wake_it(site):
    site.scheduler.nodes = site.scheduler.nodes | dict.fromkeys(NODES[:2], NodeState(False, 8, 0))
    site.submit("1", nodes=3)
    site.round()
    assert free_w(site) == 5000 - 6 * IDLE_W - 1
    assert site.scheduler.jobs["1"].licences == {"watts": 3 * NODE_W + 2 * IDLE_W}


def test_idle_draw_is_measured_where_the_site_has_not_stated_it(tmp_path):
    site = make(tmp_path, hardware={"rated_node_w": 500})
    for node in NODES:
        sample = {"node_w": 150, "unattributed_w": 150, "idle_w": 150, "scope": telemetry_pb2.POWER_SCOPE_NODE}
        site.report(node, telemetry_pb2.NodeSample(sequence=1, end_time=site.now_s, interval_s=10, **sample))
    site.submit("1")
    site.round()
    assert (free_w(site), site.scheduler.jobs["1"].licences) == (5000 - 8 * 150 - 1, {"watts": 350})


@pytest.mark.parametrize("case", ["no watchdog", "components", "capped", "one node silent"])
def test_nothing_is_given_back_on_a_reading_that_cannot_be_trusted_or_recalled(site, case):
    fields = {"components": {"scope": telemetry_pb2.POWER_SCOPE_COMPONENTS}, "capped": {"capped": True}}.get(case, {})
    if case == "no watchdog":
        site.watchdog.close()
    site.run("1", ("n1", "n2"))
    site.draw("1", {"n1": 150} if case == "one node silent" else {"n1": 150, "n2": 150}, 900, **fields)
    assert site.scheduler.jobs["1"].licences == {"watts": 2 * NODE_W}


def test_the_watchdog_calls_back_only_what_is_still_lent(site):
    site.run("1")
    site.draw("1", {"n1": 150}, 900)
    assert site.scheduler.jobs["1"].licences["watts"] == pytest.approx(50, abs=3)
    assert call_back(site.config, site.scheduler, site.now_s + 60) is None
    call_back(site.config, site.scheduler, site.now_s + 121)
    assert free_w(site) == 5000 - IDLE_ALL_W - 1 - NODE_W
    del site.scheduler.jobs["1"]
    call_back(site.config, site.scheduler, site.now_s + 200)
    assert free_w(site) == 5000 - IDLE_ALL_W - 1


@pytest.mark.parametrize("allowed", [False, True])
def test_caps_go_equally_to_a_jobs_nodes_and_only_by_choice(tmp_path, allowed):
    site = make(tmp_path, IDLE_ALL_W + 1000, budget={"caps": allowed})
    site.run("1", ("n1", "n2"))
    site.draw("1", {"n1": 700, "n2": 800}, 30)
    leases = [lease for node in ("n1", "n2", "n3") for lease in site.report(node).caps]
    assert [lease.target_w for lease in leases] == [pytest.approx(600, abs=10)] * 2 * allowed
    site.now_s += 200  # the round has stopped, though reports are still answered
    assert not site.report("n1").caps


def test_the_plugin_is_told_of_no_licence_that_the_controller_lacks(site):
    assert f"limit_w={5000 - IDLE_ALL_W}\n" in site.core.folder.policy.read_text()
    site.scheduler.licences = {}
    site.round()
    assert "limit_w=0\n" in site.core.folder.policy.read_text()
    with pytest.raises(InputError, match="Licenses=watts"):
        site.call("ChangeBudget", admin_pb2.BudgetChange(watts=6000))


def test_after_the_clock_is_set_back_a_rise_is_still_seen_and_silence_still_counts(site):
    site.run("1", ("n1",))
    site.run("2", ("n2",))
    for _ in range(40):
        site.report("n2", site.sample("n2", "2", IDLE_W + 50))
        site.draw("1", {"n1": IDLE_W + 50}, 10)
    assert [site.job(job_id)["reserve_w"] for job_id in "12"] == [50, 50]
    site.now_s -= 3600
    site.draw("1", {"n1": IDLE_W + 700}, 20)
    assert site.job("1")["reserve_w"] >= 700
    assert site.job("2")["reserve_w"] > 50


def test_a_job_too_large_for_the_budget_stays_out_when_the_budget_or_stray_watts_move_a_little(site):
    def held_w():
        return site.scheduler.jobs["1"].licences["watts"]

    site.call("ChangeBudget", admin_pb2.BudgetChange(watts=IDLE_ALL_W + 1000))
    site.submit("1", nodes=4)
    site.report("n1", telemetry_pb2.NodeSample(sequence=1, end_time=site.now_s, scope=1, unattributed_w=IDLE_W + 15))
    site.round()
    assert (held_w(), free_w(site)) == (1000, 984)
    site.call("ChangeBudget", admin_pb2.BudgetChange(watts=IDLE_ALL_W + 1025))
    site.round()
    assert free_w(site) < held_w() == 1025


def test_a_fallback_on_a_job_of_several_partitions_is_refined_to_the_hungriest_of_them(tmp_path):
    site = make(
        tmp_path, hardware={"idle_node_w": IDLE_W, "rated_node_w": 500, "partitions": {"hot": {"rated_node_w": 700}}}
    )
    site.scheduler.site = dataclasses.replace(
        site.scheduler.site, partitions=dict.fromkeys(("main", "hot"), site.scheduler.site.partitions["main"])
    )
    site.submit("1", {"licences": {"watts": 3000}})
    site.scheduler.jobs["1"] = site.scheduler.jobs["1"]._replace(partitions=("main", "hot"))
    site.round()
    assert site.scheduler.jobs["1"].licences == {"watts": 600}


def test_on_an_idle_machine_the_guard_band_gives_way_to_a_licence_above_the_bound(tmp_path):
    site = make(tmp_path, control={}, hardware={"idle_node_w": IDLE_W, "rated_node_w": 2000})
    for job_id in range(150):
        site.run(str(job_id))
        site.draw(str(job_id), {"n1": 150}, 60)
        site.finish(str(job_id), {"n1": 150})
    site.scheduler.jobs.clear()
    for job_id in range(200, 300):
        site.submit(str(job_id), {"licences": {"watts": 4000}, "fixed": True})
    site.round()
    site.round()
    assert site.job("200")["reserve_w"] < 500
    assert free_w(site) >= 4000
