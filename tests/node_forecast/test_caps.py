import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.budget.gpu_caps import GpuJob, spare_first
from hpcpower_collector.caps.plan import Holding, Range, divide, share_out

A, B, C = ("n1", "1"), ("n2", "2"), ("n3", "3")
RANGES = dict.fromkeys("ab", Range(100, 400))
watts = st.floats(100, 400)


@pytest.mark.parametrize(
    ("total_w", "limits_w"), [(800, [400, 400]), (650, [275, 375]), (500, [150, 350]), (350, [125, 225])]
)
def test_watts_above_a_bound_go_first(total_w, limits_w):
    assert list(share_out(total_w, RANGES, {"a": 150, "b": 350}).values()) == limits_w


def test_a_gpu_with_no_forecast_is_cut_last_and_with_none_at_all_the_cut_is_even():
    assert share_out(600, RANGES, {"a": 150}) == {"a": 200, "b": 400}
    assert share_out(600, RANGES, {}) == {"a": 300, "b": 300}


def test_headroom_for_the_cpus_gives_way_to_the_gpus_needs():
    holding, ranges = Holding(None, {"a": 300, "b": 300}, {"p": 200}), RANGES | {"p": Range(80, 250)}
    assert divide(700, 800, holding, ranges)[0] == {"a": 240, "b": 240}
    assert divide(700, 800, holding, ranges, {"a": 150, "b": 350})[0] == {"a": 150, "b": 350}


@settings(derandomize=True, deadline=None)
@given(st.floats(200, 900), st.floats(0, 1000), st.floats(0, 1000))
def test_limits_stay_in_range_and_within_the_total(total_w, first_w, second_w):
    limits_w = share_out(total_w, RANGES, {"a": first_w, "b": second_w}).values()
    assert sum(limits_w) <= total_w + 1e-6
    assert all(100 <= each <= 400 for each in limits_w)


def test_a_cut_moves_to_a_job_that_is_about_to_draw_less():
    drawn_w = {A: 1000, B: 900, C: 900}
    falling, uncertain = GpuJob(900, 700, 620), GpuJob(900, 700, 760)
    assert spare_first({A: 800}, drawn_w, {B: falling, C: uncertain}) == {A: 880, B: 820}
    assert spare_first({A: 950}, drawn_w, {B: falling}) == {A: 1000, B: 850}
    assert spare_first({A: 800}, drawn_w, {C: uncertain}) == {A: 800}


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from([A, B, C]), watts), st.dictionaries(st.sampled_from([A, B, C]), watts))
def test_as_much_is_shed_and_no_job_is_newly_cut_below_its_bound(targets_w, needs_w):
    drawn_w = dict.fromkeys([A, B, C], 350)
    refined_w = spare_first(targets_w, drawn_w, {place: GpuJob(350, 350, w) for place, w in needs_w.items()})

    def total_w(caps_w):
        return sum(min(caps_w.get(place, 350), 350) for place in drawn_w)

    assert total_w(refined_w) == pytest.approx(total_w(targets_w))
    assert all(w >= min(targets_w.get(place, 350), needs_w.get(place, 350)) - 1e-6 for place, w in refined_w.items())
