import math

import numpy as np
import pytest

from hpcpower.domain.hardware import Hardware, Machine
from hpcpower.domain.job import Job, JobState, Label, Request, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine
from hpcpower.engine.forecasts import Area, Forecasts
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.forecast.system.endings import Endings, groups_of
from hpcpower.forecast.system.forecaster import Parts, SystemForecaster
from hpcpower.replay.system_evaluation import evaluate_system
from support.control import StatedLearner
from support.phases import START_S, phased_jobs


def run(number, runtime_s=None, **request):
    return Job(RunKey("", str(number), 0), Request(**request), JobState.RUNNING, 0, runtime_s)


def test_the_chance_of_ending_follows_similar_jobs_and_the_time_limit():
    endings = Endings()
    for number in range(100):
        endings.finished(run(number, 4000 if number % 2 else 90_000, user="ab"[number % 2]))
    jobs = [run(0, user="b"), run(0, user="b"), run(0, user="a"), run(0, user="a")]
    limits_s = np.array([math.inf, math.inf, math.inf, 3600])
    chances = endings.chances(
        list(map(groups_of, jobs)), np.array([3000, 100, 3000, 3000]), limits_s, np.array([300, 1800])
    )
    np.testing.assert_allclose(chances, [[0, 1], [0, 0], [0, 0], [0, 1]], atol=0.03)


def test_each_domain_is_its_idle_its_running_jobs_and_what_replaces_them():
    engine = Engine(StatedLearner(), Machine(other=Hardware(idle_node_w=100)))
    forecasts = Forecasts(engine, ForecastSettings())
    ending = engine.observe(run(1, name="300", nodes=4, time_limit_s=1000), 0)
    waiting = engine.observe(Job(RunKey("", "2", 0), Request(user="b", name="600", nodes=4, gpus=4)), 0)
    forecasts.hear({ending.job.key: Reading(990, 350)}, 990)
    areas = {"all": Area(400.0), "rack": Area(200.0, np.array([0.5]), np.array([0.0]))}
    forecasts.observe([ending], areas, 990)
    whole, rack = forecasts.of_system([ending], forecasts.of_jobs([ending], 990), [waiting], areas, 990).values()
    assert (whole.now_w, whole.running_w[-1], whole.starting_w[-1], whole.power_w[-1]) == (1400, 0, 2000, 2400)
    assert (rack.now_w, rack.power_w[-1]) == (700, 200)


def test_a_reading_that_nothing_foresaw_moves_the_forecast_at_once():
    engine = Engine(StatedLearner(), Machine())
    forecasts, tracked = Forecasts(engine, ForecastSettings()), engine.observe(run(1, name="300"), 0)
    forecasts.hear({tracked.job.key: Reading(10, 100)}, 10)
    forecasts.hear({tracked.job.key: Reading(20, 500)}, 20)
    assert forecasts.of_jobs([tracked], 20).node_w[0] == pytest.approx([500] * 6, rel=0.05)


def test_it_learns_that_noise_passes_and_its_band_holds_nine_in_ten():
    forecaster, random = SystemForecaster(300, 6), np.random.default_rng(0)
    power_w, said = 1e5 + random.normal(0, 3000, 3500), []
    for minute, now_w in enumerate(power_w[:-30]):
        forecaster.observe(60 * minute, now_w, 100)
        if minute % 5 == 0:
            parts = Parts(np.full(6, now_w), np.full(6, now_w), np.full(6, 100.0), np.zeros(1), np.zeros(1))
            said.append((forecaster.forecast(0, parts), power_w[minute + 1 : minute + 31].mean()))
    said = said[250:]
    assert sum(abs(f.power_w[-1] - mean_w) for f, mean_w in said) < 0.3 * sum(abs(f.now_w - w) for f, w in said)
    assert 0.84 < np.mean([f.lower_w[-1] <= mean_w <= f.upper_w[-1] for f, mean_w in said]) < 0.97
    restored = SystemForecaster(300, 6)
    restored.restore(forecaster.arrays("a."), "a.")
    restored.observe(0, 1e5, 100)
    assert restored.forecast(0, parts).calibrated


@pytest.mark.parametrize("with_curves", [False, True])
def test_a_blind_forecast_knows_nothing_of_later_starts_ends_or_watts(with_curves):
    jobs, curves = phased_jobs(60)
    cut_s = START_S + 25_200

    def later(job):
        if job.end_s <= cut_s:
            return job
        if job.start_s > cut_s:
            return job._replace(start_s=job.start_s + 200, end_s=job.end_s + 900, label=Label(900))
        return job._replace(end_s=job.end_s + 900)

    changed = {job_id: (times_s, np.where(times_s > cut_s, 2 * w, w)) for job_id, (times_s, w) in curves.items()}
    first, second = (
        evaluate_system(log, samples if with_curves else None, ForecastSettings(), (), 0.125, logged=False).forecasts
        for log, samples in ((jobs, curves), (list(map(later, jobs)), changed))
    )
    columns = ["origin", "power_w", "lower_w", "upper_w"]
    assert first.origin[8].timestamp() == cut_s
    assert first[columns][:9].equals(second[columns][:9])
    assert first.power_w[9] != second.power_w[9]


def test_with_the_schedule_known_steady_jobs_are_forecast_almost_exactly():
    jobs, _ = phased_jobs(80, every_s=1100)
    summary = evaluate_system(jobs, None, ForecastSettings(), ["tpc", "ctpc"], 0.5, logged=True).summary
    assert all(summary["models"][name]["ratio"] < 0.1 for name in ("default", "tpc", "ctpc"))
    assert summary["endings"]["brier"] < 0.3 * summary["endings"]["constant_brier"]
