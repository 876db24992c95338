from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpcpower.domain.errors import InputError
from hpcpower.formats.gpu_traces import read_traces
from hpcpower.formats.options import ReadOptions

START = datetime(2026, 3, 14, 9, 0, 0, 125_000, tzinfo=UTC)
HEADER = "timestamp, name, utilization.gpu [%], utilization.memory [%], power.limit [W], power.draw [W]"


def stamp(seconds):
    return f"{START + timedelta(seconds=seconds):%Y/%m/%d %H:%M:%S.%f}"[:-3]


def lines(gpus=1, rounds=12, step_s=0.25, index=False):
    return [
        f"{gpu}, " * index
        + f"{stamp(n * step_s + gpu * 0.003)}, NVIDIA A100, {n + gpu} %, 7 %, 400.00 W, {100 * (gpu + 1) + n}.25 W"
        for n in range(rounds)
        for gpu in range(gpus)
    ]


def expected(gpu=0, rounds=12):
    return [[100 * (gpu + 1) + n + 0.25, n + gpu] for n in range(rounds)]


@pytest.fixture
def read(tmp_path):
    def read(rows, *options, end="\n", **keywords):
        (tmp_path / "gpu.csv").write_text("\n".join(rows) + end)
        return read_traces(tmp_path / "gpu.csv", *options, **keywords)

    return read


def without_units(rows):
    return [row.replace(" %", "").replace(" W", "") for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *lines()],
        [HEADER, *without_units(lines())],
        ["Time,gpu_name,GPU Usage (%),gpu_memory_usage,gpu_max_power,gpu_power_draw", *lines()],
        ["when,card,busy,memory,most,now", *lines()],
        lines(),
        ["Run 4", "", HEADER, *lines()[:5], "", HEADER, *lines()[5:]],
        [HEADER.replace(", ", ";"), *(row.replace(", ", ";").replace(".", ",") for row in lines())],
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, rows):
    (trace,) = read(rows).traces
    assert trace.values.tolist() == expected()
    assert (trace.times_us[0], trace.step_s) == (round(START.timestamp() * 1e6), 0.25)


def test_a_guess_between_two_columns_is_reported_and_can_be_overruled(read):
    assert "column 3, is read as utilization.gpu" in read(lines()).notes[0]
    (trace,), notes = read(lines(), ReadOptions(mapping={"util_pct": "4", "power_w": "6"}))
    assert (set(trace.values[:, 1]), notes) == ({7}, [])


def test_bare_numbers_need_their_columns_named(read):
    with pytest.raises(InputError, match="--columns"):
        read(without_units(lines()))
    columns = ("timestamp", "name", "utilization.gpu", "utilization.memory", "power.limit", "power.draw")
    assert read(without_units(lines()), ReadOptions(columns=columns)).traces[0].values.tolist() == expected()


@pytest.mark.parametrize("cell", ["[N/A]", "[Not Supported]", "[Unknown Error]", "N/A", "0.00 W"])
def test_no_reading_is_missing_not_zero(read, cell):
    (trace,) = read([HEADER, *(row.replace("103.25 W", cell) for row in lines())]).traces
    assert np.argwhere(np.isnan(trace.values)).tolist() == [[3, 0]]


@pytest.mark.parametrize("units", [True, False])
def test_a_last_line_cut_anywhere_is_left_out(read, units):
    *whole, last = lines() if units else without_units(lines())
    for length in range(1, len(last)):
        (trace,), notes = read([HEADER, *whole, last[:length]], end="")
        assert (trace.values.tolist(), len(notes)) == (expected(rounds=11), 1), last[:length]
    assert read([HEADER, *whole, last], end="").traces[0].values.tolist() == expected()


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("index", [True, False])
def test_gpus_are_told_apart_with_or_without_an_index(read, header, index):
    traces, _ = read(["index, " * index + HEADER] * header + lines(3, index=index)[:-1])
    assert {t.run: t.values.tolist() for t in traces} == {"0": expected(0), "1": expected(1), "2": expected(2, 11)}


def test_ambiguous_interleaving_names_its_cause(read):
    rows = lines(2)
    with pytest.raises(InputError, match="round at line 6 has 1 rows where most have 2"):
        read([HEADER, *rows[:4], *rows[5:]])
    whole_seconds = [row[:19] + row[23:] for row in lines(2, step_s=1)]
    with pytest.raises(InputError, match="lost their fractions"):
        read([HEADER, *whole_seconds])
    assert read([HEADER, *whole_seconds], gpus=2).traces[1].values.tolist() == expected(1)


def test_a_file_without_times_needs_its_period_and_its_gpus(read):
    rows = [row.partition(", ")[2] for row in (HEADER, *lines(2))]
    with pytest.raises(InputError, match="--period-s"):
        read(rows)
    with pytest.raises(InputError, match="--gpus"):
        read(rows, period_s=2)
    assert [(t.step_s, t.values.tolist()) for t in read(rows, period_s=2, gpus=2).traces][1] == (2, expected(1))


def test_a_long_pause_begins_another_run(read):
    later = [row.replace("03/14", "03/15") for row in lines()]
    assert [trace.run for trace in read([HEADER, *lines(), *later]).traces] == ["0#1", "0#2"]


def test_a_bad_cell_names_its_line(read):
    with pytest.raises(InputError, match="line 5: 'lots' is not a number"):
        read([HEADER, *(row.replace("103.25 W", "lots") for row in lines())])


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_table_of_runs_keeps_fractions_of_a_second(tmp_path, suffix):
    times = pd.date_range(START, periods=6, freq="1001ms")
    table = pd.DataFrame({"name": "cnn", "run": [*"aaabbb"], "time": times, "util_pct": 5.0, "power_w": 90.0})
    getattr(table, f"to_{suffix}")(tmp_path / f"runs.{suffix}", index=False)
    traces, _ = read_traces(tmp_path / f"runs.{suffix}")
    assert [t.run for t in traces] == ["a", "b"]
    assert [*traces[0].times_us, *traces[1].times_us] == times.as_unit("us").astype("int64").tolist()


@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.booleans(), st.integers(0, 400), st.integers(0, 60), st.text(',;"\n .0-9W%[]:e', max_size=6))
def test_damage_gives_traces_or_a_message(read, header, at, length, inserted):
    text = "\n".join([HEADER] * header + lines(2, rounds=3))
    try:
        traces, _ = read([text[:at] + inserted + text[at + length :]], end="")
    except InputError:
        return
    assert all((np.diff(trace.times_us) > 0).all() and len(trace.times_us) == len(trace.values) for trace in traces)
