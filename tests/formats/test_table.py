from contextlib import suppress
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.domain.errors import InputError
from hpcpower.formats.cells import AmbiguousError, Numbers, Times
from hpcpower.formats.curves import read_curves
from hpcpower.formats.table import Column, read_table

WINDOWS = {"start": Column("time", ("from",)), "watts": Column("number"), "note": Column("text", required=False)}


def test_hand_typed_table(tmp_path):
    (path := tmp_path / "t").write_text(
        "Cuts\n\nFROM; Watts; Note\n1 Mar 2024; 1 200,5; grid\n;;\n2.3.2024 24:00;1.500\n"
    )
    assert list(read_table(path, WINDOWS)) == [
        (4, {"start": 1709251200, "watts": 1200.5, "note": "grid"}),
        (6, {"start": 1709424000, "watts": 1500, "note": None}),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("start,watts\n2024-03-01,lots", "line 2: watts: 'lots'"), ("start,watts\n,5", "start is empty"),
     ("start,kw\n2024-03-01,5", "no column for watts"), ("start\twatts\n2024-03-01\t1.500", "thousands")],
)  # fmt: skip
def test_a_bad_row_stops_it(tmp_path, text, cause):
    (path := tmp_path / "t").write_text(text)
    with pytest.raises(InputError, match=cause):
        list(read_table(path, WINDOWS))


def test_curves_are_sorted_and_hold_no_missing_readings(tmp_path):
    rows = [
        "a,1700000020,120",
        "b,1700000000,50",
        "a,1700000000,100",
        "a,1700000010,0",
        "a,1700000030,",
        "a,1700000000,9",
    ]
    (path := tmp_path / "t").write_text("\n".join(["job_id,time,node_w", *rows]))
    curves = {job_id: [part.tolist() for part in curve] for job_id, curve in read_curves(path).items()}
    assert curves == {"a": [[1700000000, 1700000020], [100, 120]], "b": [[1700000000], [50]]}


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1 day, 0:00:05", 86405), ("1h 30min", 5400), ("2-00", 172800)]
)
def test_durations(text, seconds):
    assert Numbers().duration_s(text) == seconds


def test_small_numbers_are_spreadsheet_days_or_seconds_from_zero():
    assert Times(survey=lambda: ["45352.5", "45353"]).time_s("45352.5") == 1709294400
    assert Times(survey=lambda: ["0", "10", "45352"]).time_s("45352") == 45352
    assert Times(survey=lambda: ["0", "1709294400"]).time_s("0") is None


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.integers(1711836000, 1711854000), max_size=20))
def test_remembered_hours_are_right_across_a_change_of_clocks(moments_s):
    rome = ZoneInfo("Europe/Rome")
    times = Times(rome)
    for moment_s in moments_s:
        assert times.time_s(f"{datetime.fromtimestamp(moment_s, rome):%F %T}") == moment_s
        assert times.time_s(datetime.fromtimestamp(moment_s, UTC).isoformat()) == moment_s


@settings(derandomize=True, max_examples=300)
@given(st.text("0129-/:., TZe+ap", max_size=22) | st.floats() | st.integers())
def test_any_cell_gives_a_value_or_a_stated_error(cell):
    for parse in (Numbers().number, Numbers().count, Numbers().duration_s, Times().time_s):
        with suppress(ValueError, AmbiguousError):
            assert isinstance(parse(cell), int | float | None)
