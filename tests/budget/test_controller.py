import json
import math

import pytest

from hpcpower.budget.reservation import bound_w
from hpcpower.budget.settings import ControlSettings
from hpcpower.budget.shedding import TimeLimitRisk
from hpcpower.domain.hardware import Hardware
from hpcpower.domain.job import JobState, Request
from hpcpower.domain.prediction import Basis, Prediction
from hpcpower.domain.reading import Reading
from support.control import Rig, key


def test_the_bound_is_above_idle_for_the_jobs_share_and_within_the_rating():
    prediction = Prediction(200, 300, 350, 400, 500, None, Basis.MODEL)
    assert bound_w(Request(nodes=3), prediction, Hardware(idle_node_w=100)) == 900
    assert bound_w(Request(cpus=16), prediction, Hardware(cpus=64, idle_node_w=100)) == 375
    assert bound_w(Request(), prediction._replace(max_node_w=450), Hardware()) == 450
    assert bound_w(Request(), prediction, Hardware(rated_node_w=380)) == 380


@pytest.mark.parametrize(
    "setting",
    [{"risk": 0}, {"risk": 0.9}, {"stale_s": 0}, {"settle_s": math.nan}, {"surprise": 0.5}, {"deepest_cap": 1}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ControlSettings(**setting)


def test_a_reservation_settles_then_falls_slowly_and_rises_at_once():
    rig = Rig(idle_node_w=100, settle_s=120, fall_half_life_s=60)
    job = rig.start(1, 700, nodes=2)
    rig.run(120, {1: 300})
    assert (job.reserve_w, job.measured_w) == (1200, 400)
    rig.run(60, {1: 300})
    assert job.reserve_w == pytest.approx(800)
    decision = rig.run(600, {1: 300})
    assert (decision.reserved_w, decision.reclaimed_w) == pytest.approx((400, 800))
    decision = rig.run(10, {1: 900})
    assert (job.reserve_w, decision.reclaimed_w) == pytest.approx((1600, 0))


@pytest.mark.parametrize(("node_w", "silent_w"), [(300, 700), (900, 900)])
def test_silence_restores_the_bound_but_lowers_nothing(node_w, silent_w):
    rig = Rig()
    job = rig.start(1, 700)
    rig.run(900, {1: node_w})
    decision = rig.run(200, {})
    assert (job.reserve_w, job.measured_w) == (silent_w, None)
    assert decision.measured_w == pytest.approx(0)
    rig.run(30, {1: 100})
    assert job.reserve_w == silent_w


def test_a_backlog_of_old_readings_is_history():
    rig = Rig()
    job = rig.start(1, 700)
    rig.run(3600, {})
    for time_s in range(10, 3000, 10):
        rig.engine.measure(key(1), Reading(time_s, 100))
    assert (job.reserve_w, job.measured_w) == (700, None)


def test_a_reading_from_the_future_neither_lowers_nor_blocks():
    rig = Rig()
    job = rig.start(1, 700)
    rig.run(120, {1: 700})
    rig.engine.measure(key(1), Reading(rig.now_s + 86400, 100))
    assert job.reserve_w == 700
    rig.run(10, {1: 900})
    assert job.reserve_w == 900


@pytest.mark.parametrize("pause", [JobState.SUSPENDED, JobState.PENDING])
def test_a_resumed_or_requeued_job_has_its_bound_again(pause):
    rig = Rig()
    job = rig.start(1, 700)
    rig.run(900, {1: 300})
    rig.move(1, pause)
    assert rig.run(60, {1: 80}).reserved_w == 0
    assert job.reserve_w == (0 if pause is JobState.SUSPENDED else 700)
    rig.move(1, JobState.RUNNING)
    assert rig.run(30, {1: 80}).reserved_w == 700


def test_a_released_job_holds_nothing_while_its_label_is_awaited():
    rig = Rig()
    rig.start(1, 700)
    rig.start(2, 100)
    rig.engine.release(key(1), 0)
    assert rig.run(10, {1: 700}).reserved_w == 100
    rig.move(1, JobState.ENDED)
    assert rig.run(10, {}).reserved_w == 100


def test_a_forecast_raises_the_level_but_not_the_measurement():
    rig = Rig()
    rig.engine.forecast = lambda tracked, reading: 500.0
    job = rig.start(1, 700)
    rig.run(900, {1: 300})
    assert (job.reserve_w, job.measured_w) == (500, 300)


def ramped(**control):
    """Ten jobs that gave back 4 kW, and took it again together."""
    rig = Rig(swing_cover=0, **control)
    for number in range(10):
        rig.start(number, 500)
    assert rig.run(900, dict.fromkeys(range(10), 100)).guard_w == 0
    rig.run(300, dict.fromkeys(range(10), 500))
    return rig


def test_the_guard_band_covers_a_ramp_and_survives_a_restart():
    rig = ramped()
    assert rig.run(10, {}).guard_w == 0  # the jobs can rise no further
    assert 3999 <= rig.run(900, dict.fromkeys(range(10), 100)).guard_w <= 4700
    restarted = Rig(swing_cover=0)
    restarted.engine.restore_guard(json.loads(json.dumps(rig.engine.guard_state())))
    assert restarted.engine.guard_state() == rig.engine.guard_state()
    for number in range(10):
        restarted.start(number, 100)
    assert restarted.run(900, dict.fromkeys(range(10), 100)).guard_w >= 3999


def test_a_higher_risk_ignores_a_rarer_overshoot():
    guards_w = []
    for risk in (0.001, 0.2):
        rig = ramped(risk=risk)
        guards_w.append(rig.run(9000, dict.fromkeys(range(10), 100)).guard_w)
    assert guards_w[0] > 3999 > 10 * guards_w[1]


def test_a_collector_outage_teaches_no_guard_band():
    rig = Rig()
    rig.start(1, 700)
    rig.run(900, {1: 100})
    rig.run(900, {})
    assert rig.run(900, {1: 100}).guard_w == 0


def test_the_guard_band_gives_way_to_a_large_job_that_has_waited():
    rig = ramped(large_job_wait_s=3600)
    rig.submit("large", 900, nodes=10)
    rig.submit("never", 900, nodes=20)
    readings = dict.fromkeys(range(10), 100)
    assert rig.run(1000, readings, 10_000).guard_w > 3999
    assert rig.run(2000, readings, 10_000).guard_w == 1000


def test_a_large_gap_fills_in_steps_but_the_first_job_never_waits():
    rig = Rig()
    rig.start("first", 100)
    rig.run(10, {"first": 100})
    for number in range(100):
        rig.submit(number, 100)
    assert 900 <= rig.engine.tick(rig.now_s, 2100).guard_w <= 1020
    rig.submit("urgent", 1900)
    assert rig.engine.tick(rig.now_s, 2100, [key("urgent"), key(0)]).guard_w <= 100


def test_a_young_guard_band_expects_jobs_to_return_towards_their_peaks():
    rig = Rig()
    rig.start(1, 500)
    rig.run(60, {1: 500})
    young_w = rig.run(900, {1: 100}).guard_w
    assert 300 < young_w < 400
    assert rig.run(2 * 86400, {1: 100}).guard_w < young_w / 2


def test_a_wide_job_reserves_for_the_hottest_level_seen_unless_that_keeps_it_from_running():
    rig = Rig()
    rig.start("hot", 700)
    rig.run(10, {"hot": 700}, 100_000)
    assert rig.submit("narrow", 400, nodes=2).bound_w == 800
    assert rig.submit("wide", 400, nodes=50).bound_w == 35_000
    assert rig.submit("huge", 400, nodes=200).bound_w == 80_000


def test_without_sensors_bounds_are_taken_as_they_are():
    rig = Rig()
    rig.start(1, 400)
    rig.submit(2, 400)
    assert rig.run(10, {}, 1000).guard_w == 0


def over_budget():
    rig = Rig(idle_node_w=100)
    rig.engine.learner.runtime_s = 3500
    rig.start("fair", 600, nodes=2)
    rig.start("hot", 500, nodes=2, time_limit_s=3600)
    rig.start("warm", 500, nodes=2)
    return rig, {"fair": 600, "hot": 900, "warm": 550}


def test_the_job_most_over_its_bound_is_capped_first():
    rig, readings = over_budget()
    assert rig.run(10, readings, 3500).shed == ()
    (shed,) = rig.run(10, readings, 3000).shed
    assert (shed.key, shed.time_limit_risk) == (key("hot"), TimeLimitRisk.LIKELY)
    assert 500 <= shed.shed_w <= 530
    assert shed.target_node_w == pytest.approx(900 - shed.shed_w / 2)
    assert [shed.key for shed in rig.run(10, readings, 2000).shed] == [key("hot"), key("warm"), key("fair")]


@pytest.mark.parametrize("flagged", [("hot",), ()])
def test_a_cap_holds_while_it_works_and_lifts_when_there_is_room(flagged):
    rig, readings = over_budget()
    (shed,) = rig.run(10, readings, 3000).shed
    readings["hot"] = shed.target_node_w - 5
    for _ in range(60):
        assert [each[:3] for each in rig.run(10, readings, 3000, flagged).shed] == [shed[:3]]
    assert rig["hot"].reserve_w == 1600
    rig.move("fair", JobState.ENDED)
    assert rig.run(10, readings, 3000, flagged).shed == ()


def test_another_jobs_silence_lifts_no_cap():
    rig, readings = over_budget()
    (shed,) = rig.run(10, readings, 3000).shed
    assert len(rig.run(600, {"hot": shed.target_node_w}, 3000, ["hot"]).shed) == 1


def test_a_bound_falls_to_the_hottest_level_once_many_jobs_are_seen_but_not_below_the_prediction():
    rig = Rig()
    for number in range(950):
        rig.start(number, 400)
    rig.run(10, dict.fromkeys(range(950), 400) | {0: 3000})
    assert rig.submit("hotter", 900).bound_w == 900
    rig.engine.learner.submitted = lambda *_: Prediction(300, 300, 300, 2000, 2000, None, Basis.MODEL)
    assert rig.submit("uncertain", 300).bound_w == pytest.approx(420)


def test_the_outlook_says_when_a_lower_budget_is_met():
    rig = Rig()
    rig.engine.learner.runtime_s = 1000
    rig.start("short", 300, time_limit_s=2000)
    rig.engine.learner.runtime_s = 5000
    rig.start("long", 500, time_limit_s=9000)
    rig.start("endless", 200)
    rig.run(10, {"short": 300, "long": 400})
    outlook = rig.engine.outlook(10, 650)
    assert outlook[:5] == (900, 250, 550, 1000, 2000)
    assert [job.key.job_id for job in outlook.jobs] == ["long", "short", "endless"]
    assert rig.engine.outlook(10, 100)[3:5] == (5000, None)
    assert rig.engine.outlook(10, 900)[3:5] == (10, 10)
