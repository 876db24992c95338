"""What is particular to the CSV of `nvidia-smi --query-gpu`: its names, its units, and GPUs that take turns."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcpower.domain.errors import InputError
from hpcpower.formats.cells import Cell, is_missing

# Each as nvidia-smi spells it, and as people rename it. A unit may follow.
NAMES = {
    "time": ("time", "timestamp", "datetime", "date_time", "time_s", "ts"),
    "power_w": (
        *("power", "power.draw", "power.draw.instant", "power.draw.average", "gpu_power_draw", "gpu_power"),
        *("power_usage", "gpu_power_usage", "pwr", "watts"),
    ),
    "util_pct": (
        *("util", "utilization.gpu", "gpu_usage", "gpu_util", "gpu_utilization", "gpu_utilisation", "util_gpu"),
        *("utilisation.gpu", "utilization", "utilisation", "gpu_load"),
    ),
    "gpu": ("uuid", "gpu_uuid", "index", "gpu_index", "gpu_id", "pci.bus_id", "gpu_bus_id", "serial", "gpu", "idx"),
    "host": ("host", "hostname", "node"),
    "name": ("name", "gpu_name", "workload"),
    "run": ("run", "run_id", "job_id"),
}
UNITS = {"power_w": ("w", "watts"), "util_pct": ("pct", "percent")}

# The rows of one round follow each other within this time, and well within the time between rounds.
ROUND_S, ROUND_SHARE = 0.2, 0.4

_UNIT = re.compile(r"[w%]$", re.IGNORECASE)
_STAMP = re.compile(r"\d[-/.]\d.{0,40}\d:\d\d")
_DEVICE = re.compile(r"GPU-[0-9a-f-]+|[0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.\d")
_NO_READING = re.compile(r"\[.*\]|not supported|err!", re.IGNORECASE)


def spellings(field: str) -> list[str]:
    return [f"{name} {unit}".strip() for name in NAMES[field] for unit in ("", *UNITS.get(field, ()))]


def without_unit(cell: Cell) -> Cell:
    """None for the likes of [N/A] and [GPU is lost]."""
    if not isinstance(cell, str):
        return cell
    return None if _NO_READING.fullmatch(cell.strip()) else _UNIT.sub("", cell.strip()).rstrip()


def is_data(cells: Sequence[str]) -> bool:
    return any(_STAMP.search(cell) or re.fullmatch(r"[\d.,]+\s*[W%]?", cell) for cell in cells)


def columns_by_content(rows: Sequence[Sequence[str]]) -> tuple[dict[str, int], list[str]]:
    """For a file whose header is absent or unknown: the columns that its cells give away, and what was assumed."""
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    columns = [[cell for cell in column if not is_missing(without_unit(cell))] for column in columns]

    def where(pattern: str | re.Pattern[str]) -> list[int]:
        return [n for n, column in enumerate(columns) if column and all(re.search(pattern, cell) for cell in column)]

    watts, percents = where(r"\d\s*W$"), where(r"\d\s*%$")
    # A limit stands still, or is a whole number of watts.
    draws = [n for n in watts if len(set(columns[n])) > 1 and not all(".00" in cell for cell in columns[n])] or watts
    counting = [n for n in where(r"^\d\d?$") if _takes_turns(columns[n])]
    found = {"time": where(_STAMP), "power_w": draws, "util_pct": percents, "gpu": where(_DEVICE) + counting}
    notes = [
        f"No header names the columns in {unit}, so the first that fits, column {found[field][0] + 1}, is read as "
        f"{meaning}. If it is not, give --columns or --map."
        for field, unit, meaning in (("power_w", "W", "power.draw"), ("util_pct", "%", "utilization.gpu"))
        if len(found[field]) > 1
    ]
    return {field: places[0] for field, places in found.items() if places}, notes


def _takes_turns(cells: Sequence[str]) -> bool:
    count = len(set(cells))
    return 1 < count <= len(cells) // 3 and list(cells[count:]) == list(cells[:-count])


def is_cut(last: str, before: str) -> bool:
    """Whether a line's last cell lacks the decimals or the unit of the one above it."""
    return len(last.lstrip(" 0123456789")) < len(before.lstrip(" 0123456789")) and not _NO_READING.search(last + before)


def gpus_per_round(times_us: NDArray[Any], lines: NDArray[Any], source: str) -> int:
    """How many GPUs take turns in rows that name none, from the bursts in their rising times."""
    gaps_s = np.diff(times_us) / 1e6
    if not len(gaps_s):
        return 1
    within = gaps_s <= min(ROUND_S, ROUND_SHARE * np.quantile(gaps_s, 0.97))
    starts = np.flatnonzero(np.concatenate([[True], ~within]))
    sizes = np.diff(starts, append=len(times_us))
    usual = int(np.bincount(sizes).argmax()) if len(sizes) > 2 else int(sizes[0])
    if usual == 1 and within.mean() < 0.02:
        return 1
    advice = "Add `index` to --query-gpu, or give --gpus."
    if not (times_us % 1_000_000).any():
        raise InputError(
            f"{source} has several rows for one time and no index column, and its times have lost their fractions: "
            f"it may hold several GPUs, or one that was read often. {advice}"
        )
    odd = np.flatnonzero(np.append(sizes[:-1] != usual, sizes[-1] > usual))
    if len(odd):
        raise InputError(
            f"{source} interleaves GPUs with no index column, and the round at line {lines[starts[odd[0]]]} has "
            f"{sizes[odd[0]]} rows where most have {usual}, so the rows cannot be told apart. {advice}"
        )
    return usual
