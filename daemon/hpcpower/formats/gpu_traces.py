"""GPU traces, from nvidia-smi's CSV or from a table of runs."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import clean_text
from hpcpower.formats import cells, nvidia_smi
from hpcpower.formats.cells import AmbiguousError, Cell, Numbers, Times
from hpcpower.formats.files import MAX_SAMPLES_BYTES, InputFile
from hpcpower.formats.options import DEFAULTS, ReadOptions
from hpcpower.formats.table import Header, Table, TextTable, column_key, find_header, open_table

FIELDS = tuple(nvidia_smi.NAMES)
MAX_GPU_W = 5000.0
MIN_STEP_S = 0.0009
# Where no column names the runs, a pause of this many steps begins another.
PAUSE_STEPS = 100
_KNOWN = {column_key(name) for field in FIELDS for name in nvidia_smi.spellings(field)}
_FRACTION = re.compile(r":\d\d:\d\d([.,]\d+)|^\d{9,10}([.,]\d+)$|^\d{10}(\d{3}|\d{6}|\d{9})$")


class Trace(NamedTuple):
    name: str  # of the workload, or the GPU's model
    run: str
    times_us: NDArray[np.int64]  # strictly rising
    values: NDArray[np.float32]  # (samples, 2): watts and per cent, NaN where missing

    @property
    def step_s(self) -> float:
        return float(np.median(np.diff(self.times_us))) / 1e6 if len(self.times_us) > 1 else math.nan


class Traces(NamedTuple):
    traces: list[Trace]
    notes: list[str]


def read_traces(
    path: Path, options: ReadOptions = DEFAULTS, gpus: int | None = None, period_s: float | None = None
) -> Traces:
    """`gpus` take turns in rows that name none; `period_s` lies between the samples of a file without times."""
    table, places, notes = _open(InputFile(path, MAX_SAMPLES_BYTES), options)
    if places["time"] is None and period_s is None:
        raise table.lacks("the time", "Add `timestamp` to --query-gpu, or give --period-s.")
    if places["time"] is None and places["gpu"] is None and gpus is None:
        raise InputError(f"{path} has neither times nor an index, so its rows may be of several GPUs. Give --gpus.")
    traces = []
    for (name, run, host, gpu), (stamps, readings) in sorted(_read(table, places, options, notes).items()):
        lines, times_us = np.array(stamps).reshape(-1, 2).T
        order = np.argsort(times_us, kind="stable")
        lines, times_us, values = lines[order], times_us[order], np.array(readings, np.float32).reshape(-1, 2)[order]
        named = places["gpu"] is not None or (places["run"] is not None and gpus is None)
        count = 1 if named else gpus or nvidia_smi.gpus_per_round(times_us, lines, str(path))
        for turn in range(min(count, len(values))):
            times, own = times_us[turn::count], values[turn::count]
            if places["time"] is None:
                times = np.arange(len(own)) * round((period_s or 1) * 1e6)
            times, first = np.unique(times, return_index=True)
            label = "/".join(filter(None, (run, host, gpu or (str(turn) if count > 1 else "")))) or "0"
            trace = Trace(name, label, times, own[first])
            traces += [trace] if run else _between_pauses(trace)
    if not any(np.isfinite(trace.values).any() for trace in traces):
        raise InputError(f"{path} has no reading of power or utilisation.")
    if any(map(_counts_days, traces)):
        raise InputError(f"{path} has a spreadsheet's day numbers for times. Save them as dates with their seconds.")
    if len({trace.run for trace in traces}) < len(traces) and places["run"] is None:
        traces = [trace._replace(run=f"{trace.name}/{trace.run}") for trace in traces]
    return Traces(traces, notes)


def _counts_days(trace: Trace) -> bool:
    """Day numbers pass for seconds from the start, but for steps shorter than any GPU's sensor takes."""
    return bool(cells.SERIAL_DAYS[0] < trace.times_us[0] / 1e6 < cells.SERIAL_DAYS[1] and trace.step_s < MIN_STEP_S)


def _between_pauses(trace: Trace) -> list[Trace]:
    cuts = np.flatnonzero(np.diff(trace.times_us) > PAUSE_STEPS * trace.step_s * 1e6) + 1
    parts = zip(np.split(trace.times_us, cuts), np.split(trace.values, cuts), strict=True)
    return [Trace(trace.name, f"{trace.run}#{n}", *part) for n, part in enumerate(parts, 1)] if len(cuts) else [trace]


def _open(file: InputFile, options: ReadOptions) -> tuple[Table, dict[str, int | None], list[str]]:
    mapping = options.mapping or {}
    if unknown := set(mapping) - set(FIELDS):
        raise InputError(f"--map knows no field {min(unknown)!r}; it takes {', '.join(FIELDS)}.")
    table = open_table(file, [*_KNOWN, *mapping.values()], options)
    if isinstance(table, TextTable) and not options.columns:
        header = find_header(file.head(), _KNOWN | set(map(column_key, mapping.values())))
        if nvidia_smi.is_data(header.names):
            names = [f"column {number}" for number in range(1, len(header.names) + 1)]
            table = TextTable(file, Header(names, header.separator, header.lines - 1))
    places = {field: table.find(*nvidia_smi.spellings(field)) for field in FIELDS}
    for field, name in mapping.items():
        if (place := table.find(name, f"column {name}")) is None:
            raise table.lacks(f"{name!r}, which --map names")
        places[field] = place
    notes: list[str] = []
    if isinstance(table, TextTable) and not options.columns:
        head = [row for _, row in islice(table.rows(range(len(table.names)), lambda line, error: None), 500)]
        found, assumed = nvidia_smi.columns_by_content(head[:-1] or head)
        # A header that names one of the two is understood, so its other columns in W or % are other things.
        understood = any(places[field] is not None and field not in mapping for field in ("power_w", "util_pct"))
        wanted = ("time", "gpu") if understood else FIELDS
        places |= {field: found[field] for field in wanted if field in found and places[field] is None}
        notes = [] if understood or {"power_w", "util_pct"} <= set(mapping) else assumed
    if places["power_w"] is None and places["util_pct"] is None:
        raise table.lacks("power.draw or utilization.gpu", "Name them with --columns, or --map power_w=COLUMN.")
    for field, name in (("power_w", "power.draw"), ("util_pct", "utilization.gpu")):
        if places[field] is None:
            notes.append(f"No column is known to be {name}, so it is not forecast. Name one with --map {field}=COLUMN.")
    return table, places, notes


def _read(
    table: Table, places: dict[str, int | None], options: ReadOptions, notes: list[str]
) -> dict[tuple[str, ...], tuple["array[int]", "array[float]"]]:
    """By name, run, host and GPU: each row's line and time, and its two readings."""
    measured = [places["power_w"], places["util_pct"]]

    def survey() -> Iterator[Cell]:
        rows = table.rows(measured, lambda line, error: None)
        return map(nvidia_smi.without_unit, chain.from_iterable(row for _, row in rows))

    numbers = Numbers(survey, "unknown" if table.separator == ";" else "likely")
    times = table.times([places["time"]], cells.zone(options.timezone), options.day_first)
    fractions_us = _parquet_fractions(table, places["time"])
    found: defaultdict[tuple[str, ...], tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("f")))
    for line, (time, power, util, gpu, host, name, run, _) in _whole_rows(table, places, notes):
        try:
            time_us = 0 if places["time"] is None else _time_us(times, numbers, time)
            power_w, util_pct = (numbers.number(nvidia_smi.without_unit(cell)) for cell in (power, util))
        except (ValueError, AmbiguousError) as error:
            raise InputError(f"{table.path}, line {line}: {error}") from error
        stamps, readings = found[name, run, host, gpu]
        stamps.extend((line, time_us if fractions_us is None else time_us // 10**6 * 10**6 + fractions_us[line - 1]))
        readings.append(power_w if power_w is not None and 0 < power_w <= MAX_GPU_W else math.nan)
        readings.append(util_pct if util_pct is not None and 0 <= util_pct <= 100 else math.nan)
    merged: dict[tuple[str, ...], tuple[array[int], array[float]]] = {}
    for key, (stamps, readings) in found.items():
        kept = merged.setdefault(tuple(clean_text(cells.text(cell)) for cell in key), (array("q"), array("f")))
        kept[0].extend(stamps)
        kept[1].extend(readings)
    return merged


def _whole_rows(table: Table, places: dict[str, int | None], notes: list[str]) -> Iterator[tuple[int, Sequence[Cell]]]:
    """Leaves out what a killed or failing nvidia-smi wrote. The last cell shows whether a row is whole."""
    broken: list[int] = []
    end = max(n for n, name in enumerate(table.names) if name)
    before = last = None
    count = 0
    for row in table.rows([*places.values(), end], lambda line, error: broken.append(line)):
        if last:
            yield last
        before, last, count = last, row, count + 1
    if last and before and isinstance(table, TextTable) and _ends_in_a_cut(table.path, last[1][-1], before[1][-1]):
        broken.append(last[0])
    elif last:
        yield last
    if len(broken) > 1 + count // 10:
        raise InputError(f"{table.path}: {len(broken)} rows, from line {broken[0]}, lack its {end + 1} columns.")
    if broken:
        notes.append(f"Left out {len(broken)} cut or broken line(s), the first at line {broken[0]}.")


def _ends_in_a_cut(path: Path, last: str, before: str) -> bool:
    with path.open("rb") as file:
        file.seek(-1, 2)
        return file.read() not in b"\r\n" and nvidia_smi.is_cut(last, before)


def _time_us(times: Times, numbers: Numbers, cell: Cell) -> int:
    """The shared reader gives whole seconds."""
    spelling = cell.isoformat() if isinstance(cell, datetime) else str(cell).strip()
    if type(cell) is not int and re.fullmatch(r"\d{1,8}([.,]\d+)?", spelling):  # seconds from the start
        return round((numbers.number(cell) or 0) * 1e6)
    if (time_s := times.time_s(cell)) is None:
        raise ValueError("the time is empty")
    found = _FRACTION.search(spelling)
    return time_s * 10**6 + (int(found[found.lastindex or 0].lstrip(".,")[:6].ljust(6, "0")) if found else 0)


def _parquet_fractions(table: Table, place: int | None) -> Any:
    if table.format != "parquet" or place is None:
        return None
    import pyarrow as pa
    import pyarrow.parquet as pq

    column = pq.read_table(table.path, columns=[table.names[place]]).column(0)
    if not pa.types.is_timestamp(column.type):
        return None
    return (column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).fill_null(0).to_numpy() % 10**6).tolist()
