"""All jobs here are synthetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.app.simulate import compare_policies, start_times
from hpcpower.domain.job import Job, JobState, Label, Request, RunKey
from hpcpower.replay.simulate import simulate
from hpcpower.replay.simulate_site import POLICIES, Site
from hpcpower.replay.simulate_workload import build_workload

T0 = 1_700_000_000


def job(name, node_w, runtime_s, submit_s=0, nodes=1, limit_s=None, kind="solver"):
    request = Request(user="ada", name=kind, nodes=nodes, time_limit_s=limit_s)
    start_s = T0 + submit_s
    label = Label(node_w) if node_w else None
    return Job(RunKey("", str(name), start_s), request, JobState.ENDED, start_s, start_s + runtime_s, label)


def starts(jobs, site, policy="perfect"):
    return {key.job_id: start_s - T0 for key, start_s in start_times(jobs, site, policy).items()}


def mixture(count, seed=0):
    random = np.random.default_rng(seed)
    kinds = random.integers(0, 4, count)
    return [
        job(number, 200 + 150 * kind + random.uniform(0, 30), int(random.integers(600, 14400)), 10 * number,
            int(random.choice([1, 1, 1, 2, 4])), 14400, f"app{kind}")
        for number, kind in enumerate(kinds.tolist())
    ]  # fmt: skip


def test_a_short_job_backfills_and_a_long_one_does_not_delay_a_large_one():
    jobs = [
        job("running", 600, 1000, limit_s=1000),
        job("large", 800, 500, 1, limit_s=500),
        job("long", 300, 5000, 2, limit_s=5000),
        job("short", 300, 100, 3, limit_s=200),
    ]
    found = starts(jobs, Site(4, 1000, cycle_s=1))
    assert list(found) == ["running", "short", "large", "long"]
    assert (found["large"], found["long"]) == (1000, 1500)


def test_backfill_plans_for_every_waiting_job_and_by_limits_not_run_times():
    jobs = [
        job("running", 600, 1000, limit_s=1000),
        job("first", 500, 500, 1, limit_s=500),
        job("second", 900, 500, 2, limit_s=500),
        job("quick but unsure", 300, 10, 3, limit_s=5000),
    ]
    assert list(starts(jobs, Site(4, 1000, cycle_s=1))) == [each.key.job_id for each in jobs]


@pytest.mark.parametrize("limit_s", [None, 900])
@pytest.mark.parametrize("policy", ["perfect", "hpcpower"])
def test_a_large_job_does_not_starve_in_a_stream_of_small_ones(policy, limit_s):
    jobs = [job(number, 300, 600 + number % 7 * 30, 20 * number, limit_s=limit_s) for number in range(600)]
    jobs.append(job("large", 300, 600, 3000, nodes=12, limit_s=limit_s))
    found = starts(jobs, Site(40, 6000, rated_node_w=400), policy)
    ahead_s = max(found[str(number)] for number in range(150))
    assert found["large"] < ahead_s + 3600 < max(found.values())


@pytest.mark.parametrize("policy", POLICIES[1:])
def test_a_job_that_can_never_fit_blocks_no_other(policy):
    jobs = [job("hot", 500, 600, nodes=8), job("wide", 100, 600, nodes=11), job("small", 500, 600)]
    assert starts(jobs, Site(10, 2000), policy) == {"small": 0}


def test_scores_count_idle_nodes_and_unmeasured_jobs():
    runs = build_workload([job(1, 600, 3600, nodes=2), job(2, None, 1800)], saturate=True)
    score = simulate(runs, Site(4, 1500, idle_node_w=100), "none").score
    assert score.energy_kwh == pytest.approx(1.9 / 2 + 1.4 / 2)
    assert score.energy_over_budget_kwh == pytest.approx(0.4 / 2)
    assert (score.time_over_budget_pct, score.mean_busy_nodes) == (50, 2.5)
    assert score.peak_over_budget == pytest.approx(1900 / 1500)


def test_the_controller_works_nearly_as_much_as_perfect_knowledge_within_the_budget():
    rows = {row["policy"]: row for row in compare_policies(mixture(700), Site(120, 36_000))}
    assert rows["none"]["time_over_budget_pct"] > 50
    assert rows["hpcpower"]["peak_over_budget"] <= 1 >= rows["perfect"]["peak_over_budget"]
    assert rows["hpcpower"]["work_over_perfect"] > 0.9
    assert rows["hpcpower"]["work_over_nameplate"] > 1.3


@pytest.mark.parametrize("policy", ["peak", "hpcpower"])
@pytest.mark.parametrize("saturate", [False, True])
def test_the_simulator_sees_no_future(policy, saturate):
    """Rewrites all that is still unknown at some moment; nothing before that moment may change."""
    site, moment_s = Site(60, 18_000), T0 + 30_000
    runs = build_workload(mixture(400), saturate=saturate)
    before_s = simulate(runs, site, policy).starts_s
    rewritten = []
    for run, start_s in zip(runs, before_s, strict=True):
        if start_s + run.runtime_s > moment_s:
            run = run._replace(runtime_s=run.runtime_s + 5000, label=Label(2000))
        if start_s + site.sample_s + site.delay_s > moment_s:
            run = run._replace(avg_node_w=2000)
        if start_s > moment_s:
            run = run._replace(runtime_s=1)
        rewritten.append(run)
    after_s = simulate(rewritten, site, policy).starts_s
    assert 50 < (before_s <= moment_s).sum() < 350
    assert np.array_equal(np.fmin(before_s, moment_s + 1), np.fmin(after_s, moment_s + 1))
    assert not np.array_equal(before_s, after_s)


def test_a_curves_later_samples_are_unknown_until_they_arrive():
    jobs = [job(number, 400, 7200) for number in range(40)]
    times_s = T0 + np.arange(60, 7201, 60)

    def started(late_node_w):
        curve = (times_s, np.where(times_s <= T0 + 1800, 400.0, late_node_w))
        runs = build_workload(jobs, {str(number): curve for number in range(40)}, saturate=True)
        return simulate(runs, Site(40, 8000, rated_node_w=500)).starts_s - T0

    steady_s, cooling_s = started(400.0), started(100.0)
    assert np.array_equal(np.minimum(steady_s, 1890), np.minimum(cooling_s, 1890))
    assert (cooling_s < 3600).sum() > (steady_s < 3600).sum()


@pytest.mark.parametrize("idle_s", [600, 3600])
@pytest.mark.parametrize("renamed", [False, True])
def test_jobs_that_idle_and_then_ramp_together_stay_within_the_budget_once_seen(idle_s, renamed):
    gap_s, runtime_s, jobs, curves = 12 * 3600, idle_s + 3600, [], {}
    ages_s = np.arange(30, runtime_s + 1, 30)
    for burst in range(3):
        for number in range(150):
            name = f"{burst}.{number}"
            jobs.append(job(name, None, runtime_s, burst * gap_s, limit_s=10_000, kind="abc"[burst * renamed]))
            curves[name] = (T0 + burst * gap_s + ages_s, np.where(ages_s <= idle_s, 120.0, 600.0))
    site = Site(150, 40_000)
    power = simulate(build_workload(jobs, curves), site).power
    first_w, second_w, third_w = power.highest(T0 + gap_s * np.arange(4.0))
    assert first_w > site.budget_w
    assert 0.8 * site.budget_w < second_w <= site.budget_w
    assert 0.8 * site.budget_w < third_w <= site.budget_w


JOB = st.tuples(
    st.integers(100, 900),
    st.integers(0, 3000),
    st.integers(0, 2000),
    st.integers(1, 9),
    st.sampled_from([None, 60, 3000]),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(JOB, min_size=1, max_size=25), st.sampled_from(POLICIES), st.booleans())
def test_every_schedule_is_possible(drawn, policy, with_curves):
    jobs = [job("first", 100, 10), *(job(number, *fields) for number, fields in enumerate(drawn))]
    curves = {each.key.job_id: (each.start_s + np.array([7, 45, 500]), np.array([100.0, 450, 200])) for each in jobs}
    runs, site = build_workload(jobs, curves if with_curves else None), Site(8, 4000, idle_node_w=50, rated_node_w=900)
    outcome = simulate(runs, site, policy)
    spans = [(run, start_s) for run, start_s in zip(runs, outcome.starts_s, strict=True) if not np.isnan(start_s)]
    assert sum(run.job.request.nodes <= 4 for run in runs) <= len(spans)
    for run, start_s in spans:
        assert start_s >= run.queued_s
        assert sum(other.job.request.nodes for other, at_s in spans if at_s <= start_s < at_s + other.runtime_s) <= 8
    if policy in ("nameplate", "perfect"):
        assert outcome.score.time_over_budget_pct == 0
