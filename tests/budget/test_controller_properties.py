"""Whatever happens to jobs, and in whatever order readings come, these hold."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.domain.job import JobState
from hpcpower.domain.reading import Reading
from support.control import Rig, key

JOBS = st.integers(0, 4)
NODE_W = st.integers(0, 1500)
EVENTS = st.one_of(
    st.tuples(st.sampled_from(["submit", "start"]), JOBS, NODE_W, st.integers(1, 4)),
    st.tuples(st.just("move"), JOBS, st.sampled_from(JobState)),
    st.tuples(st.just("read"), JOBS, NODE_W, st.sampled_from([0, 0, 0, 15, 500]), st.booleans()),
    st.tuples(st.just("run"), st.sampled_from([10, 60, 200]), st.dictionaries(JOBS, NODE_W)),
)


def read(rig, number, node_w, age_s, lower_bound):
    job = rig[number]
    before_w, old = job.reserve_w, age_s > rig.engine.control.stale_s or rig.now_s - age_s <= job.heard_s
    rig.engine.measure(key(number), Reading(rig.now_s - age_s, node_w, lower_bound))
    if old or lower_bound:
        assert job.reserve_w >= before_w
    if not old and job.job.state is JobState.RUNNING:
        assert job.reserve_w >= job.job.request.nodes * (node_w - 50)


def apply(rig, budget_w, kind, first, *rest):
    known = key(first) in rig.engine.active
    if kind == "run":
        rig.run(first, *rest, budget_w)
    elif kind in ("submit", "start") and not known:
        getattr(rig, kind)(first, rest[0], nodes=rest[1])
    elif kind == "move" and known:
        rig.move(first, *rest)
    elif kind == "read" and known:
        read(rig, first, *rest)


def check_jobs(rig):
    for job in rig.engine.active.values():
        if job.job.state is JobState.SUSPENDED:
            assert (job.reserve_w, job.measured_w) == (0, None)
        elif job.job.state is JobState.PENDING:
            assert (job.reserve_w, job.measured_w) == (job.bound_w, None)
        elif job.measured_w is None:
            assert job.reserve_w >= job.bound_w
        else:
            assert job.reserve_w >= job.measured_w
            assert job.heard_s >= rig.now_s - rig.engine.control.stale_s


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(EVENTS, min_size=10, max_size=50), st.integers(0, 6000))
def test_invariants(events, budget_w):
    rig = Rig(idle_node_w=50, settle_s=20, fall_half_life_s=20)
    for event in events:
        apply(rig, budget_w, *event)
        rig.now_s += 1
        decision = rig.engine.tick(rig.now_s, budget_w)
        check_jobs(rig)
        jobs = list(rig.engine.active.values())
        running = [job for job in jobs if job.job.state is JobState.RUNNING]
        assert decision[1:4] == pytest.approx(
            [
                sum(job.measured_w or 0 for job in running),
                sum(job.reserve_w for job in running),
                sum(max(job.bound_w - job.reserve_w, 0) for job in running),
            ],
            abs=1e-6,
        )
        assert 0 <= decision.guard_w <= budget_w
        if not running:
            assert all(job.bound_w <= budget_w - decision.guard_w for job in jobs if 0 < job.reserve_w <= budget_w)
        for shed in decision.shed:
            assert rig.engine.active[shed.key] in running
            assert shed.target_node_w > 50
            assert shed.shed_w >= 0
        if decision.measured_w > budget_w + 2:
            assert decision.shed
