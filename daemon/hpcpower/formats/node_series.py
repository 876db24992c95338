"""Nodes' load over time, where jobs ran, and which jobs waited for which."""

import math
import re
from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W, clean_text
from hpcpower.formats.options import DEFAULTS, ReadOptions
from hpcpower.formats.table import Column, read_table

MAX_CELLS = 30_000_000
_NODE = Column("text", ("host", "hostname", "node_name", "machine", "vm"))
_JOB = Column("text", ("job", "id"))
READINGS = {
    "cpu": Column("number", ("cpu_pct", "cpu_usage", "cpu_util", "cpu_load"), required=False),
    "mem": Column("number", ("mem_pct", "memory", "memory_pct", "mem_usage", "memory_usage", "mem_gb"), required=False),
    "io_kbs": Column("number", ("io", "disk_kbs", "disk_io", "storage_io"), required=False),
    "power_w": Column("number", ("power", "node_w", "watts"), required=False),
    "runtime_s": Column("duration", ("runtime",), required=False),
    "jobs": Column("number", ("job_count", "running_jobs"), required=False),
}
COLUMNS = {
    "node": _NODE,
    "time": Column("time", ("timestamp", "datetime", "time_s")),
    "switch": Column("text", ("rack",), required=False),
    **READINGS,
}


class NodeSeries(NamedTuple):
    """A row for each node and time, ordered by both."""

    names: list[str]
    nodes: NDArray[np.intp]  # places in `names`
    times_s: NDArray[np.int64]
    values: NDArray[np.float64]  # (rows, READINGS), NaN where missing
    switches: dict[str, str]
    step_s: int


def read_node_series(path: Path, options: ReadOptions = DEFAULTS) -> NodeSeries:
    """A negative reading, or a power that no node draws, is missing. Of two rows for one time, the first counts."""
    if unknown := set(options.mapping or ()) - set(COLUMNS):
        raise InputError(f"--map knows no field {min(unknown)!r}; it takes {', '.join(COLUMNS)}.")
    columns = COLUMNS | {
        field: COLUMNS[field]._replace(aliases=(name,), required=True, may_be_empty=field not in ("node", "time"))
        for field, name in (options.mapping or {}).items()
    }
    rows: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    switches = {}
    for _, row in read_table(path, columns, options):
        node = clean_text(row["node"])
        rows[node].extend([row["time"], *(math.nan if row[name] is None else row[name] for name in READINGS)])
        if row["switch"]:
            switches[node] = row["switch"]
    names = sorted(rows)
    tables = [np.array(rows.pop(name)).reshape(-1, 1 + len(READINGS)) for name in names]
    tables = [table[np.unique(table[:, 0], return_index=True)[1]] for table in tables]
    if all(len(table) < 2 for table in tables):
        raise InputError(f"{path} has no node with readings at two times.")
    step_s = round(np.median(np.concatenate([np.diff(table[:, 0]) for table in tables])))
    whole = np.concatenate(tables)
    times_s, values = whole[:, 0].astype(np.int64), whole[:, 1:]
    power_w = values[:, list(READINGS).index("power_w")]
    power_w[(power_w == 0) | (power_w > MAX_PLAUSIBLE_NODE_W)] = np.nan
    values[(values < 0) | (values > 1e15)] = np.nan
    if np.isnan(values[:, :-1]).all():
        raise InputError(f"{path} has no readings in a column named {', '.join(list(READINGS)[:-1])}. Try --map.")
    if (cells := len(names) * (np.ptp(times_s) // step_s + 1)) > MAX_CELLS:
        raise InputError(
            f"{path} spans {np.ptp(times_s) / 86400:,.0f} days of {len(names):,} nodes every {step_s} s: {cells:,} "
            f"steps, and the limit is {MAX_CELLS:,}. Look for a wrong date, or keep fewer days or nodes."
        )
    nodes = np.repeat(np.arange(len(names)), [len(table) for table in tables])
    return NodeSeries(names, nodes, times_s, values, switches, step_s)


def read_placement(path: Path, options: ReadOptions = DEFAULTS) -> dict[str, list[str]]:
    """By job, from a row for each job and node."""
    nodes = defaultdict(list)
    for _, row in read_table(path, {"job_id": _JOB, "node": _NODE}, options):
        nodes[row["job_id"]].append(clean_text(row["node"]))
    return dict(nodes)


def read_dependencies(path: Path, options: ReadOptions = DEFAULTS) -> dict[str, list[str]]:
    """By job, those that it waited for: a list of ids, or Slurm's own `afterok:12:13`."""
    after: defaultdict[str, list[str]] = defaultdict(list)
    columns = {"job_id": _JOB, "after": Column("text", ("dependency", "depends_on"), may_be_empty=True)}
    for _, row in read_table(path, columns, options):
        words = re.split(r"[\s,;:?]+", re.sub(r"\(\w*\)|\+\d+|_\*", "", row["after"] or ""))
        after[row["job_id"]] += [word for word in words if word and not word.startswith(("after", "singleton"))]
    return dict(after)
