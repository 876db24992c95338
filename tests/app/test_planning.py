"""Properties of windows, notes, curves and submissions."""

import math
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.budget.windows import drains, in_force, timeline
from hpcpower.domain.budget import Window
from hpcpower.domain.errors import InputError
from hpcpower.domain.note import read_note, with_note, write_note
from hpcpower.domain.prediction import Basis, Prediction
from hpcpower.domain.site import Partition, Site
from hpcpower.domain.submission import Ask, resolve
from hpcpower.engine.curves import split
from hpcpower.schedulers.slurm.script import read_directives

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
windows = st.lists(
    st.builds(
        lambda at, length, watts: Window(at, at + length, watts),
        st.integers(1, 50),
        st.integers(1, 20),
        st.integers(0, 120),
    ),
    max_size=8,
)


def lowest_w(given_windows, from_s, to_s):
    return min((each.watts for each in given_windows if each.start_s < to_s and from_s < each.end_s), default=math.inf)


@quick
@given(windows, st.integers(0, 70))
def test_the_lowest_open_window_holds(given_windows, now_s):
    found = in_force(timeline(given_windows, now_s), now_s)
    assert (found.watts if found else math.inf) == lowest_w(given_windows, now_s, now_s + 1)


@quick
@given(windows, st.integers(1, 80))
def test_a_job_is_charged_exactly_the_deepest_cut_that_it_spans(given_windows, limit_s):
    charged_w = sum(drain.watts for drain in drains(timeline(given_windows, 0), 0, 100, 0) if drain.start_s < limit_s)
    assert charged_w == max(100 - lowest_w(given_windows, 0, limit_s), 0)


def test_a_daily_window_keeps_its_local_time_when_the_clocks_change(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        winter_s = time.mktime((2027, 3, 1, 18, 0, 0, 0, 0, -1))
        stretches = timeline([Window(winter_s, winter_s + 7200, 5, daily=True)], winter_s + 60 * 86400)
        hours = {time.localtime(each.start_s).tm_hour for each in stretches}
    time.tzset()
    assert hours == {18}


@quick
@given(st.text(max_size=30), st.text(max_size=30), st.floats(0.01, 50_000), st.sampled_from(Basis))
def test_a_note_is_replaced_in_place_and_the_rest_of_the_comment_stays(before, after, avg_w, basis):
    old, new = (write_note(Prediction(w, w, w, w, w, None, basis), "0123456789abcdef") for w in (1, avg_w))
    assert with_note(before + old + after, new) == before + new + after
    assert read_note(before + new + after) == ("0123456789abcdef", round(avg_w))


@quick
@given(st.floats(1.7e9, 1.9e9), st.floats(0.01, 600), st.floats(0, 5000), st.integers(1, 300))
def test_splitting_a_sample_keeps_its_energy(end_s, length_s, power_w, window_s):
    parts = list(split("1", "node", end_s, length_s, power_w, False, window_s))
    assert sum(part.free_j for part in parts) == pytest.approx(power_w * length_s, rel=1e-4)
    assert all(0 <= part.free_node_s <= window_s and part.start_s % window_s == 0 for part in parts)


SITE = Site(partitions={"main": Partition(frozenset("abcd"), 8, 8, 2, 2, default_time_s=600)}, default_partition="main")


@pytest.mark.parametrize(
    ("directives", "size"),
    [
        ("", (1, 1, 0)),
        ("-n 20", (3, 20, 0)),
        ("--ntasks=6 --ntasks-per-node=2 -c4", (3, 24, 0)),
        ("-N2-9 --gres=gpu:a100:2", (4, 4, 8)),
        ("--gpus=a100:5  # five", (3, 3, 5)),
        ("-n3 --gpus-per-task=1", (2, 3, 3)),
        ("--nodes 2 --gpus-per-socket=1 --mail-type=END", (2, 2, 4)),
    ],
)
def test_a_script_is_completed_as_slurm_would(directives, size):
    [request] = resolve(read_directives(f"#!/bin/sh\n\n#SBATCH {directives}\nrun\n#SBATCH -N99\n"), SITE)
    assert (request.nodes, request.cpus, request.gpus, request.partition, request.time_limit_s) == (*size, "main", 600)


@quick
@given(
    st.lists(
        st.sampled_from(["-N", "--time", "--mem=", "-J", "1-2", "4G", "'", "x", "--gpus=", "-", "\n", "=", "9" * 30]),
        max_size=6,
    )
)
def test_any_directives_give_a_request_or_a_clear_error(words):
    try:
        ask = read_directives("#SBATCH " + " ".join(words))
    except InputError as error:
        assert "script" in str(error)
    else:
        assert resolve(ask, SITE)[0].nodes >= 1


def test_each_named_partition_is_predicted_for_once():
    site = Site(partitions={"a": Partition(), "b": Partition()})
    assert [request.partition for request in resolve(Ask(partition="a,nope,b,a"), site)] == ["a", "b"]
