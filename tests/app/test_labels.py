"""From collectors' reports to labels, on a virtual clock."""

import math
import sqlite3

import pytest

from hpcpower.app import housekeeping
from hpcpower.domain.errors import InputError, UnavailableError
from hpcpower_proto.v1 import admin_pb2, telemetry_pb2
from support.virtual import Virtual


@pytest.fixture
def site(tmp_path):
    return Virtual(tmp_path, hardware={"rated_node_w": 1000})


def test_extremes_are_over_whole_windows_of_the_mean_across_nodes(site):
    site.run("1", ("n1", "n2"))
    site.draw("1", {"n1": 100, "n2": 300}, 120)
    site.draw("1", {"n1": 900, "n2": 900}, 10)  # a sixth of a window
    site.draw("1", {"n1": 300, "n2": 300}, 100)
    site.finish("1", {"n1": 300, "n2": 300})
    job = site.job("1")
    assert job["energy_j"] == 2 * (120 * 200 + 10 * 900 + 110 * 300)
    assert [job["measured"][f"{part}_node_w"] for part in ("min", "avg", "max")] == [200, 275, 400]
    assert job["curve"]["node_w"] == [200, 200, 400, 300]


def test_a_job_with_a_silent_node_is_marked_and_not_learnt_from(site):
    site.run("1", ("n1", "n2"))
    site.draw("1", {"n1": 300}, 110)
    site.finish("1", {"n1": 300})
    assert site.job("1")["flags"] == ["awaiting-label"]
    site.round(3600)
    assert (site.job("1")["flags"], site.job("1")["measured"]) == (["partial"], None)


def test_capped_time_counts_as_energy_but_stays_out_of_the_label(site):
    site.run("1")
    site.draw("1", {"n1": 400}, 120)
    site.draw("1", {"n1": 200}, 60, capped=True)
    site.finish("1", {"n1": 400})
    job = site.job("1")
    assert (job["measured"]["avg_node_w"], job["measured"]["min_node_w"], job["energy_j"]) == (400, 400, 64_000)


def test_scopes_are_never_mixed(site):
    site.run("1")
    site.draw("1", {"n1": 400}, 60)
    site.draw("1", {"n1": 250}, 50, scope=telemetry_pb2.POWER_SCOPE_COMPONENTS)
    site.finish("1", {"n1": 400})
    assert (site.job("1")["measured"], site.job("1")["flags"]) == (None, ["partial"])


def test_an_outage_of_ten_minutes_and_lost_replies_lose_nothing_and_double_nothing(site):
    site.run("1")
    site.draw("1", {"n1": 200}, 60)
    spooled = []
    for step in range(60):
        site.now_s += 10
        spooled.append(site.sample("n1", "1", 400, last=step == 59))
    site.end("1")
    site.start()
    assert site.report("n1", *spooled[:40], backlog_samples=20).acked_sequence == 46
    site.start()  # before the reply reached the node
    assert site.report("n1", *spooled).acked_sequence == 66
    assert site.report("n1", *spooled[30:]).acked_sequence == 66
    site.round()
    job = site.job("1")
    assert (job["energy_j"], job["measured"]["max_node_w"], job["flags"]) == (60 * 200 + 600 * 400, 400, [])


@pytest.mark.parametrize("offset_s", [-300, 300])
def test_a_node_whose_clock_is_five_minutes_off_is_put_right(site, offset_s):
    site.run("1")
    for step in range(12):
        site.now_s += 10
        site.report("n1", site.sample("n1", "1", 200 + 100 * (step >= 6), last=step == 11), clock_offset_s=offset_s)
        site.round(0)
    site.end("1")
    site.round(0)
    job = site.job("1")
    assert (job["curve"]["start_s"], job["curve"]["node_w"]) == (job["start_s"], [200, 300])


def test_a_full_disk_acknowledges_nothing_and_the_budget_is_still_held(site):
    site.call("ChangeBudget", admin_pb2.BudgetChange(watts=5000))
    database = site.core.store.database
    with sqlite3.connect(site.core.folder.database) as raw:
        pages = raw.execute("PRAGMA page_count").fetchone()[0]
    database.fence = lambda connection: connection.exec_driver_sql(f"PRAGMA max_page_count = {pages}")
    site.run("1")
    samples = []
    for _ in range(600):
        site.now_s += 60
        samples.append(site.sample("n1", "1", 300, seconds=60))
    with pytest.raises(UnavailableError, match="full"):
        site.report("n1", *samples)
    for number in range(2, 300):
        site.submit(str(number))
    site.round()
    assert "full" in site.core.problems["store"]
    assert site.scheduler.jobs["2"].licences == {"watts": 1000}
    database.fence = lambda connection: connection.exec_driver_sql("PRAGMA max_page_count = 1000000")
    assert site.report("n1", *samples).acked_sequence == 600
    site.round()
    assert (site.job("1")["energy_j"], site.job("299")["state"]) == (600 * 60 * 300, "pending")
    assert "store" not in site.core.problems


def test_a_late_reading_does_not_lower_a_reservation(site):
    site.run("1")
    site.round()
    bound_w, backlog = site.job("1")["reserve_w"], []
    for _ in range(100):
        site.now_s += 10
        backlog.append(site.sample("n1", "1", 100))
    site.report("n1", *backlog[:99], backlog_samples=1)
    site.round(0)
    assert (site.job("1")["reserve_w"], site.job("1")["now_node_w"]) == (bound_w, None)


@pytest.mark.parametrize("power_w", [math.nan, -5, 4.29e6])
def test_an_impossible_reading_is_missing_and_is_not_asked_for_again(site, power_w):
    site.run("1")
    site.now_s += 10
    assert site.report("n1", site.sample("n1", "1", power_w)).acked_sequence == 1
    site.round()
    assert (site.job("1")["curve"], site.job("1")["now_node_w"]) == (None, None)


def test_a_node_that_the_scheduler_lacks_is_refused_by_name(site):
    with pytest.raises(InputError, match="no node 'login1'"):
        site.report("login1")


def test_a_requeued_job_has_a_run_and_a_label_for_each_start(site):
    site.run("1")
    site.draw("1", {"n1": 200}, 110)
    site.draw("1", {"n1": 200}, 10, last=True)
    site.submit("1")
    site.round(0)
    site.round(180)
    site.run("1")
    site.draw("1", {"n1": 500}, 50)
    site.finish("1", {"n1": 500})
    runs = site.call("GetJob", admin_pb2.JobQuery(job_id="1"))["jobs"]
    assert [run["measured"]["avg_node_w"] for run in runs] == [500, 200]


def test_a_job_that_ended_unseen_teaches_no_made_up_run_time(site):
    site.run("1")
    site.round()
    del site.scheduler.jobs["1"]
    site.now_s += 86400
    site.start()
    assert (site.job("1")["state"], site.job("1")["start_s"], site.job("1")["flags"]) == ("ended", None, ["end-unseen"])


def test_gpus_that_are_held_but_idle_are_flagged(site):
    site.run("1", gpus=1)
    site.draw("1", {"n1": 300}, 600, gpu_util_pct=0)
    site.draw("1", {"n1": 300}, 10, gpu_util_pct=80)
    site.draw("1", {"n1": 300}, 600, gpu_util_pct=0)
    assert site.job("1")["flags"] == []
    site.draw("1", {"n1": 300}, 400, gpu_util_pct=0)
    assert site.job("1")["flags"] == ["idle-gpus"]


def test_old_curves_are_coarsened_and_then_dropped_while_labels_stay(site):
    site.run("1")
    site.draw("1", {"n1": 200}, 600)
    site.draw("1", {"n1": 400}, 590)
    site.finish("1", {"n1": 400})
    site.now_s += 31 * 86400
    housekeeping.tidy(site.core)
    assert (site.job("1")["curve"]["step_s"], site.job("1")["curve"]["node_w"]) == (600, [200, 400])
    site.now_s += 365 * 86400
    housekeeping.tidy(site.core)
    assert (site.job("1")["curve"], site.job("1")["measured"]["avg_node_w"]) == (None, 300)


def test_a_sample_that_arrives_while_its_job_is_being_closed_is_counted(site, monkeypatch):
    site.run("1")
    site.draw("1", {"n1": 300}, 100, last=True)
    site.end("1")
    save, late = site.core.store.jobs.save, [site.sample("n1", "1", 500)]

    def save_after_a_report(records):
        if late:
            site.report("n1", late.pop())
        save(records)

    monkeypatch.setattr(site.core.store.jobs, "save", save_after_a_report)
    site.round(0)
    assert site.job("1")["energy_j"] == 100 * 300 + 10 * 500


def test_a_job_and_its_curve_are_stored_together_or_not_at_all(site, monkeypatch):
    def fail(finished):
        raise UnavailableError("the store has gone")

    site.run("1")
    site.draw("1", {"n1": 300}, 110)
    monkeypatch.setattr(site.core.store.curves, "close", fail)
    site.finish("1", {"n1": 300})
    site.start()
    assert site.core.store.curves.get(site.scheduler.jobs["1"].job.key).node_w == (300, 300)


def test_a_job_that_a_crashed_controller_shows_again_keeps_what_was_measured(site):
    site.run("1")
    as_saved = site.scheduler.jobs["1"]
    site.draw("1", {"n1": 300}, 110)
    site.finish("1", {"n1": 300})
    site.scheduler.jobs["1"] = as_saved
    site.round()
    site.end("1")
    site.round(3700)
    runs = site.call("GetJob", admin_pb2.JobQuery(job_id="1"))["jobs"]
    assert sorted(run["energy_j"] or 0 for run in runs) == [0, 120 * 300]


def test_two_runs_under_one_id_share_no_sample(site):
    site.run("1")
    site.draw("1", {"n1": 200}, 120)
    del site.scheduler.jobs["1"]
    site.round(0)
    site.round(70)
    site.run("1", ("n2",))
    site.draw("1", {"n2": 500}, 40)
    site.end("1")
    site.round(0)
    site.round(3700)
    runs = site.call("GetJob", admin_pb2.JobQuery(job_id="1"))["jobs"]
    assert [run["energy_j"] for run in runs] == [40 * 500, 120 * 200]


def test_a_report_past_the_limit_is_refused_whole(site):
    with pytest.raises(InputError, match="at most 50,000"):
        site.report("n1", *[site.sample("n1", "1", 300)] * 50_001)
    assert site.core.store.curves.heard() == {}
