import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.domain.curve import Curve
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job, JobState, Request, RunKey, Scope
from hpcpower.domain.reading import Reading
from hpcpower.engine.forecasts import track_of
from hpcpower.forecast.running import vrnn
from hpcpower.forecast.running.forecaster import RunningForecaster
from hpcpower.forecast.running.topics import Topics, warped_distance
from hpcpower.forecast.running.tracks import Track
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.learning import neural
from hpcpower.replay.running import train
from hpcpower.replay.running_evaluation import evaluate_running, matched
from support.phases import START_S, STEP_S, phased_jobs

needs_torch = pytest.mark.skipif(not neural.torch_installed(), reason="needs the neural extra")
WARMUP_DAYS = 0.55


def job(number, start_s=0, **request):
    return Job(RunKey("", str(number), 0), Request(**request), JobState.RUNNING, start_s)


def past(number, node_w, **request):
    return Track.of(job(number, **request), [n * STEP_S for n in range(len(node_w))], node_w, STEP_S)


def play(forecaster, running, node_w):
    for step, power_w in enumerate(node_w):
        forecaster.hear([(running, Reading(step * STEP_S, power_w))], step * STEP_S)
    return forecaster.latest([forecaster.tracks[running.key]])


def test_readings_are_averaged_into_steps_and_silence_is_a_gap():
    track = Track.of(job(1), [10, 110, 210, 310, 910], [50, 100, 200, 300, 70], 300)
    np.testing.assert_array_equal(track.values, [50, 200, math.nan, 70])


def test_a_job_first_heard_late_keeps_its_age():
    assert len(Track.of(job(1), [3010], [100], 300).values) == 11


def test_a_coarse_stored_curve_fills_every_step():
    track = track_of(job(1), Curve(0, 600, Scope.NODE, [100, 300]), 300)
    assert list(track.values) == [100, 100, 300, 300]


def test_one_earlier_run_is_enough_to_foresee_a_phase():
    forecaster = RunningForecaster(ForecastSettings())
    forecaster.remember(past(1, [200] * 5 + [400] * 7, user="a", name="x"))
    again, stranger = job(2, user="a", name="x"), job(3, user="b", name="y")
    assert play(forecaster, again, [201, 199]).node_w[0] == pytest.approx([199] * 3 + [399] * 3, abs=0.5)
    assert forecaster.rise_node_w(again.key) == 0
    play(forecaster, again, [201, 199, 200, 200])
    assert forecaster.rise_node_w(again.key) == pytest.approx(400, abs=2)
    assert play(forecaster, stranger, [200] * 4).node_w[0] == pytest.approx([200] * 6, abs=0.5)


def test_a_slot_carries_nothing_over_to_the_next_job():
    used, fresh = (RunningForecaster(ForecastSettings()) for _ in range(2))
    play(used, job(1, user="a"), [100, 900, 100])
    used.leave(job(1).key)
    np.testing.assert_allclose(*(play(each, job(2, user="b"), [300]).upper_w for each in (used, fresh)), atol=0.5)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.sampled_from(["default", "ctpc"]),
    st.lists(st.tuples(st.integers(0, 2), st.integers(-400, 5000), st.floats(-1, 6e4), st.booleans()), max_size=30),
)
def test_any_readings_give_finite_ordered_bands(model, events):
    forecaster, now_s = RunningForecaster(ForecastSettings(model)), 0
    for number, gap_s, node_w, ends in events:
        now_s += gap_s
        forecaster.hear([(job(number), Reading(now_s, node_w))], now_s)
        if tracks := list(forecaster.tracks.values()):
            _, _, middle_w, lower_w, upper_w = forecaster.latest(tracks)
            assert ((lower_w >= 0) & (lower_w <= middle_w) & (middle_w <= upper_w) & (upper_w < math.inf)).all()
        if ends and (track := forecaster.leave(job(number).key)):
            forecaster.remember(track)


def test_ctpc_reselects_the_candidate_that_fits_while_tpc_keeps_the_first():
    for model, expected_w in (("tpc", 500), ("ctpc", 150)):
        forecaster = RunningForecaster(ForecastSettings(model))
        forecaster.remember(past(1, [100, 100, 150]))
        forecaster.remember(past(2, [400, 400, 500]))
        assert play(forecaster, job(3), [102, 99]).node_w[0] == pytest.approx([expected_w] * 6)


def test_warping_forgives_a_delay_but_not_a_level():
    first = np.array([[1.0, 5, 5, 5], [1, 5, 5, 5]])
    assert warped_distance(first, np.array([[1.0, 1, 1, 5], [2, 6, 6, 6]])) == pytest.approx([0, 1])


def test_prob_learns_which_field_decides_the_power():
    topics = Topics()
    for number in range(60):
        mem_mb = 1 + number % 2  # no word of the topic model's
        topics.remember(past(number, [200.0 * mem_mb] * 4, user="a", mem_mb=mem_mb))
    topics.install(topics.fit(fields=True))
    for number in (60, 61):
        topics.remember(past(number, [200.0 * (number - 59)] * 4, user="a", mem_mb=number - 59, time_limit_s=60))
    asked = Request(user="a", mem_mb=1, time_limit_s=60)
    assert (topics.similar(asked)[0].values[0], topics.similar(asked, ranked=True)[0].values[0]) == (400, 200)


@pytest.mark.parametrize(
    ("model", "network"),
    [
        ("default", False),
        ("prob", False),
        pytest.param("default", True, marks=needs_torch),
        pytest.param("integ", True, marks=needs_torch),
    ],
)
def test_later_samples_never_change_a_forecast(model, network, monkeypatch):
    monkeypatch.setattr(vrnn, "UPDATES", 10)
    jobs, curves = phased_jobs(110)
    cut_s = START_S + 57_000
    changed = {job_id: (times_s, np.where(times_s > cut_s, 900 - w, w)) for job_id, (times_s, w) in curves.items()}
    chosen = ForecastSettings(model, network=network)
    first, second = (evaluate_running(jobs, each, chosen, (), WARMUP_DAYS) for each in (curves, changed))
    before = first.forecasts.origin.astype("datetime64[s, UTC]").astype(int) <= cut_s
    assert before.sum() > 500
    assert first.forecasts[before].equals(second.forecasts[before])
    assert not first.forecasts[~before].equals(second.forecasts[~before])
    scores = first.summary["models"][model]
    assert scores["ratio"] < 0.2
    if model == "default":
        assert scores["members"] == ["persistence", "matching", "trees"] + ["network"] * network
        assert 0.8 < scores["band_coverage"] < 0.99


@needs_torch
def test_vrnn_learns_phases_from_the_history_alone():
    forecaster = RunningForecaster(ForecastSettings("vrnn"))
    for number in range(40):
        forecaster.remember(past(number, [100, 100, 300, 300] if number % 2 else [200, 200, 100, 100]))
    forecaster.install(forecaster.fit(0))
    assert play(forecaster, job(50), [100, 100]).node_w[0, :2] == pytest.approx([300, 300], abs=15)
    assert play(forecaster, job(51), [200, 200]).node_w[0, :2] == pytest.approx([100, 100], abs=15)


def test_without_torch_the_default_trains_its_other_members(monkeypatch):
    monkeypatch.setattr(neural, "torch_installed", lambda: False)
    jobs, curves = phased_jobs(60)
    model = train([Track.of(each, *curves[each.key.job_id], STEP_S) for each in jobs], ForecastSettings(), 7)
    forecaster = RunningForecaster(ForecastSettings())
    assert RunningForecaster(ForecastSettings(step_s=60)).install(model) is None
    assert forecaster.install(model) == 7
    assert forecaster.method.members() == ["persistence", "matching", "trees"]
    with pytest.raises(InputError, match="damaged"):
        forecaster.install(model[:-100])
    with pytest.raises(InputError, match="needs torch"):
        RunningForecaster(ForecastSettings("vrnn"))


def test_samples_go_to_the_run_that_was_under_way():
    runs = [Job(RunKey("", "7", 0, n), Request(), JobState.ENDED, 1000 * n, 1000 * n + 500) for n in (0, 1)]
    samples = (np.array([100, 600, 1100]), np.ones(3))
    jobs, curves, unknown = matched(runs, {"7": samples, "8": samples})
    assert [curves[run.key][0].tolist() for run in runs] == [[100, 600], [1100]]
    assert (jobs[0].end_s, unknown) == (600, 1)
    with pytest.raises(InputError, match="No curve belongs"):
        matched(runs, {"8": samples})
