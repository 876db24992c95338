"""Jobs' power over time, from a table with a row for each sample."""

from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W
from hpcpower.formats.options import DEFAULTS, ReadOptions
from hpcpower.formats.table import Column, read_table

COLUMNS = {
    "job_id": Column("text", ("job", "id")),
    "time": Column("time", ("timestamp", "time_s", "datetime")),
    "node_w": Column("number", ("avg_node_w", "node_power", "node_power_w", "watts_per_node"), may_be_empty=True),
}


class Curve(NamedTuple):
    """Strictly rising times, in seconds since the epoch."""

    times_s: NDArray[np.int64]
    node_w: NDArray[np.float64]


def read_curves(path: Path, options: ReadOptions = DEFAULTS) -> dict[str, Curve]:
    """An empty, zero or absurd reading is a missing one. Of two samples at one time, the first counts."""
    samples: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    for _, row in read_table(path, COLUMNS, options):
        if 0 < (row["node_w"] or 0) <= MAX_PLAUSIBLE_NODE_W:
            samples[row["job_id"]].extend((row["time"], row["node_w"]))
    curves = {}
    for job_id in list(samples):
        pairs = np.array(samples.pop(job_id)).reshape(-1, 2)
        times_s, first = np.unique(pairs[:, 0].astype(np.int64), return_index=True)
        curves[job_id] = Curve(times_s, pairs[first, 1])
    return curves
