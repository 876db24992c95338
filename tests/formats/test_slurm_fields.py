from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.formats.slurm_fields import amount, duration_s, expand_nodes, gpu_count, memory_mb, tres


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("5:30", 330), ("02:00:01", 7201), ("1-2", 93600), ("1-02:30", 95400), ("1-00:00:05", 86405),
     ("00:15.057", 15), ("UNLIMITED", None), ("Partition_Limit", None), ("", None)],
)  # fmt: skip
def test_durations(text, seconds):
    assert duration_s(text) == seconds


@pytest.mark.parametrize(
    ("text", "megabytes"),
    [("512", 512), ("62.50G", 64000), ("2048K", 2), ("1T", 2**20), ("4gb", 4096), ("100Mn", 200), ("100Mc", 800),
     ("0n", 0), ("0?", 0), ("2147486648Mn", 24000), ("", None)],
)  # fmt: skip
def test_memory_of_two_nodes_and_eight_cpus(text, megabytes):
    assert memory_mb(text, nodes=2, cpus=8) == megabytes


def test_counts_are_binary_and_energy_decimal():
    assert amount("1.5K") == 1536
    assert tres("cpu=1.5K,energy=1.5K,mem=2G,gres/gpu=2,odd") == {
        "cpu": 1536,
        "energy": 1500,
        "mem": 2048,
        "gres/gpu": 2,
    }


@pytest.mark.parametrize(
    ("text", "count"),
    [("gpu", 1), ("gpu:2", 2), ("gpu:a100", 1), ("gpu:a100:2(IDX:0,1)", 2), ("gres:gpu:4", 4), ("gres/gpu:2080ti:3", 3),
     ("gres/gpu:a100=2,gres/gpu=2", 2), ("gres/gpu:a=1,gres/gpu:b=2", 3), ("gpu:1,gpu:v100:2", 3),
     ("gres/gpumem=8G,gres/gpuutil=90", 0), ("(null)", 0), ("gpu:0", 0)],
)  # fmt: skip
def test_gpus(text, count):
    assert gpu_count(text) == count


def test_node_lists():
    assert expand_nodes("n[09-10,7],login,r[1-2]g[1-2]") == (
        "n09",
        "n10",
        "n7",
        "login",
        "r1g1",
        "r1g2",
        "r2g1",
        "r2g2",
    )
    assert expand_nodes("None assigned") == expand_nodes("(null)") == ()


@pytest.mark.parametrize("text", ["n[1-99999999999]", "n[1-999][1-999]", "n[3-1]", "n[1-2", "n[1,,2]", "n[1-2,5+"])
def test_bad_or_huge_node_lists_are_refused(text):
    with pytest.raises(ValueError, match="node"):
        expand_nodes(text)


@settings(derandomize=True, max_examples=200)
@given(st.text("0123456789-:.,=[]KGMnc gpu/é", max_size=20))
def test_any_text_gives_a_value_or_value_error(text):
    assert gpu_count(text) >= 0
    assert all(value >= 0 for value in tres(text).values())
    for parse in (duration_s, memory_mb, expand_nodes):
        with suppress(ValueError):
            parse(text)
