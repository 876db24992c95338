"""Administrators' and users' small files: a batch script, and a table of budget windows."""

import math
from collections.abc import Mapping
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from hpcpower.domain.errors import InputError
from hpcpower.domain.submission import MAX_SCRIPT_BYTES, Ask
from hpcpower.formats.slurm_fields import duration_s, memory_mb
from hpcpower.schedulers.slurm.script import read_directives
from hpcpower_proto.v1.admin_pb2 import Window
from hpcpower_proto.v1.submit_pb2 import Submission

MAX_DIRECTIVE_BYTES = 2**20
MAX_FIELD = 2**31 - 1
MAX_WINDOW_ROWS = 20_000  # as many as the budget keeps


def submission_of(script: Path | None, given: Mapping[str, Any]) -> Submission:
    """As with sbatch, what is given on the command line outranks the script. Counts are the whole job's."""
    text = b""
    if script:
        try:
            with script.open("rb") as file:
                text = file.read(MAX_DIRECTIVE_BYTES)
        except OSError as error:
            raise InputError(f"cannot read {script}: {error.strerror}") from error
    ask = read_directives(text.decode("utf-8-sig", "replace"))
    ask = _overridden(ask._replace(name=ask.name or (script.name if script else "")), given)
    if too_large := [name for name, value in ask._asdict().items() if isinstance(value, int) and value > MAX_FIELD]:
        raise InputError(f"{too_large[0].replace('_', ' ')} is above {MAX_FIELD:,}")
    fields: dict[str, Any] = {
        name: each.encode(errors="replace") if isinstance(each, str) else each for name, each in ask._asdict().items()
    }
    return Submission(script=text[:MAX_SCRIPT_BYTES], **fields)


def _overridden(ask: Ask, given: Mapping[str, Any]) -> Ask:
    fields = {
        name: given[name] for name in ("user", "account", "partition", "qos", "name", "exclusive") if given.get(name)
    }
    if given.get("nodes"):
        fields |= {"min_nodes": given["nodes"], "max_nodes": given["nodes"]}
    if given.get("cpus"):
        fields |= {"min_cpus": given["cpus"], "tasks": 0, "tasks_per_node": 0, "cpus_per_task": 0}
    if given.get("gpus") is not None:
        fields |= {"gpus_per_job": given["gpus"], "gpus_per_node": 0, "gpus_per_task": 0, "gpus_per_socket": 0}
    try:
        if given.get("time"):
            fields["time_limit_s"] = duration_s(given["time"]) or 0
        if given.get("mem"):
            fields |= {"mem_per_node_mb": round(memory_mb(given["mem"]) or 0), "mem_per_cpu_mb": 0}
    except ValueError as error:
        raise InputError(str(error)) from error
    return ask._replace(**fields)


def read_windows(path: Path, timezone: str, day_first: bool | None) -> list[Window]:
    """A row without an end lasts until the next row's start, and the last as long as the one before it."""
    from hpcpower.formats.files import MAX_SCHEDULE_BYTES
    from hpcpower.formats.options import ReadOptions
    from hpcpower.formats.table import Column, read_table

    columns = {
        "start": Column("time", ("time", "from", "start_time", "begin", "timestamp", "date")),
        "end": Column("time", ("to", "until", "end_time", "stop"), required=False),
        "watts": Column("number", ("w", "budget_w", "power_w", "limit_w"), required=False),
        "kw": Column("number", ("kilowatts", "budget_kw", "power_kw", "limit_kw"), required=False),
        "mw": Column("number", ("megawatts", "budget_mw", "power_mw", "limit_mw"), required=False),
    }
    options = ReadOptions(timezone=timezone, day_first=day_first)
    rows = list(islice(read_table(path, columns, options, MAX_SCHEDULE_BYTES), MAX_WINDOW_ROWS + 1))
    if len(rows) > MAX_WINDOW_ROWS:
        raise InputError(f"{path} has over {MAX_WINDOW_ROWS:,} rows. Keep those of the coming months.")
    rows.sort(key=lambda row: row[1]["start"])
    starts_s = [row["start"] for _, row in rows]
    ends_s = [*starts_s[1:], 2 * starts_s[-1] - starts_s[-2] if len(rows) > 1 else None]
    if not rows:
        raise InputError(f"{path} has no rows")
    if twice := [
        line for (_, a), (line, b) in pairwise(rows) if a["start"] == b["start"] and not (a["end"] and b["end"])
    ]:
        raise InputError(f"{path}, line {twice[0]}: another row has the same time")
    windows = []
    for (line, row), next_s in zip(rows, ends_s, strict=True):
        amounts = [
            row[name] * scale for name, scale in (("watts", 1), ("kw", 1e3), ("mw", 1e6)) if row[name] is not None
        ]
        if len(amounts) != 1:
            raise InputError(f"{path}, line {line}: give the power in one column named watts, kw or mw")
        end_s = row["end"] or next_s
        if not end_s or end_s <= row["start"] or not 0 <= amounts[0] < math.inf:
            raise InputError(f"{path}, line {line}: a window needs an end after its start, and watts of 0 or more")
        windows.append(Window(start_s=row["start"], end_s=end_s, watts=amounts[0]))
    return windows
