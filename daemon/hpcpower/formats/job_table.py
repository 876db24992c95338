"""Jobs from a CSV, TSV or Parquet table. Its watts are taken as given."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import (
    MAX_PLAUSIBLE_NODE_W,
    Job,
    JobState,
    Label,
    Request,
    RunKey,
    clean_text,
    normalise_request,
)
from hpcpower.formats import cells, slurm_fields
from hpcpower.formats.cells import AmbiguousError, Cell
from hpcpower.formats.job_columns import (
    ENERGY_UNITS_J,
    LAYOUTS,
    MEMORY_UNITS_MB,
    POWER_FIELDS,
    TIME_LIMIT_UNITS_S,
    Layout,
    place_fields,
    recognise_layout,
)
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.table import Table
from hpcpower.formats.tally import (
    BACKWARDS,
    IMPLAUSIBLE,
    NO_POWER,
    NOT_ENDED,
    NOT_STARTED,
    ZERO_LENGTH,
    BadRowError,
    Found,
    Tally,
    checked_id,
    run_times,
)

_UNFINISHED = dict.fromkeys(("pending", "pd", "queued", "held"), NOT_STARTED)
_UNFINISHED |= dict.fromkeys(("running", "r", "suspended"), NOT_ENDED)
_TEXTS = ("user", "account", "partition", "qos", "name")
_TIMES = ("submit_time", "start_time", "end_time")


class JobTableReader:
    def __init__(self, table: Table, options: ReadOptions) -> None:
        self._table = table
        published = options.format if options.format in LAYOUTS else recognise_layout(table)
        self.format = published or table.format
        self._layout = LAYOUTS[published] if published else Layout()
        places = place_fields(table, self._layout, options.mapping or {})

        def chosen(fields: Collection[str]) -> str:
            return next((field for field in fields if field in places), "")

        self._power, self._limit, self._memory = map(chosen, (POWER_FIELDS, TIME_LIMIT_UNITS_S, MEMORY_UNITS_MB))
        low, high = chosen(("min_node_w", "min_job_w")), chosen(("max_node_w", "max_job_w"))
        self._extremes_per_job = (low == "min_job_w", high == "max_job_w")
        sizes = ("nodes", "cpus", "gpus", self._memory, self._limit)
        fields = ("job_id", "cluster", "state", "node_list", *_TIMES, "runtime_s", self._power, low, high)
        self._columns = [places.get(field) for field in (*fields, *_TEXTS, *sizes, "exclusive")]
        self._has = set(places)
        self._cluster = options.cluster
        self._numbers = table.numbers([places.get(field) for field in (self._power, low, high, "runtime_s", *sizes)])
        times = table.times([places.get(field) for field in _TIMES], cells.zone(options.timezone), options.day_first)
        self._time_s = times.time_s
        self._request = lru_cache(maxsize=8192)(self._parse_request)
        self._sizes = lru_cache(maxsize=8192)(self._parse_sizes)

    @property
    def progress(self) -> float:
        return self._table.progress

    def read(self, tally: Tally) -> Iterator[Found]:
        seen: Counter[int] = Counter()
        for line, row in self._table.rows(self._columns, tally.skip):
            try:
                job, why = self._job(row, seen)
            except ValueError as error:
                tally.skip(line, error)
            except AmbiguousError as error:
                raise InputError(f"{self._table.path}, line {line}: {error}") from error
            except TypeError as error:
                raise InputError(
                    f"{self._table.path}, row {line}: a column holds lists or records where one value belongs. Choose"
                    " another with --map FIELD=COLUMN."
                ) from error
            else:
                yield job, why
        unused = [name for name in self._table.names if re.search("power|watt|energy|joule|_k?w$", name.lower())]
        if unused and not self._power:
            tally.notes.append(
                f"The column {clean_text(unused[0])!r} was not used. If it holds the jobs' power or energy, give --map"
                f" FIELD=COLUMN with one of {', '.join(POWER_FIELDS)}."
            )

    def _job(self, row: Sequence[Cell], seen: Counter[int]) -> tuple[Job, str]:
        job_id, cluster, state, node_list, submit, start, end, runtime, power, low, high = row[:11]
        if state and (reason := _UNFINISHED.get(cells.text(state).lower())):
            raise BadRowError(reason)
        start_s, end_s = self._time_s(start), self._time_s(end)
        if "end_time" not in self._has and start_s is not None:
            runtime_s = self._numbers.duration_s(runtime)
            end_s = None if runtime_s is None else start_s + round(runtime_s)
        # Such a job was still submitted, and an evaluation owes it a prediction.
        backwards = start_s is not None and end_s is not None and end_s < start_s
        submit_s, start_s, end_s = run_times(self._time_s(submit), start_s, start_s if backwards else end_s)
        request = self._request(*row[11:])
        node_list = node_list.strip() if isinstance(node_list, str) else ""
        if "nodes" not in self._has:
            request = request._replace(nodes=len(slurm_fields.expand_nodes(node_list)) or 1)
        if "job_id" in self._has:
            job_id = checked_id(cells.text(job_id))
        else:
            job_id = _content_id((submit_s, start_s, end_s, *request[:10]), seen)
        label, why = self._label(power, low, high, request.nodes, end_s - start_s)
        key = RunKey(self._cluster or cells.text(cluster), job_id, submit_s)
        return Job(key, request, JobState.ENDED, start_s, end_s, label, node_list), BACKWARDS if backwards else why

    def _parse_request(self, *row: Cell) -> Request:
        user, account, partition, qos, name = map(cells.text, row[:5])
        nodes, cpus, gpus, mem_mb, time_limit_s, exclusive = self._sizes(*row[5:])
        return normalise_request(
            user=user,
            account=account,
            partition=partition,
            qos=qos,
            name=name,
            nodes=nodes,
            cpus=cpus,
            gpus=gpus,
            mem_mb=mem_mb,
            time_limit_s=time_limit_s,
            exclusive=bool(exclusive),
        )

    def _parse_sizes(self, *row: Cell) -> tuple[float | None, ...]:
        nodes, cpus, gpus, memory, limit, exclusive = row
        count = self._numbers.count
        nodes, cpus = count(nodes), count(cpus)
        if "nodes" in self._has and (nodes is None or nodes < 0):
            raise BadRowError("no node count")
        gpus = slurm_fields.gpu_count(gpus) if "gpu" in str(gpus).lower() else count(gpus)
        if isinstance(memory, str) and re.search(r"\d ?[a-z?]+$", memory.strip().lower()):
            mem_mb = slurm_fields.memory_mb(memory, nodes or 1, cpus or 1)
        else:
            mem_mb = (self._numbers.number(memory) or 0) * MEMORY_UNITS_MB.get(self._memory, 1)
        return nodes, cpus, gpus, mem_mb, self._time_limit_s(limit), cells.flag(exclusive)

    def _time_limit_s(self, cell: Cell) -> float | None:
        limit_s = self._numbers.duration_s(cell, TIME_LIMIT_UNITS_S.get(self._limit) or math.nan)
        if limit_s is not None and math.isnan(limit_s):
            raise AmbiguousError(
                f"the time limit {cell} has no unit. Give --map time_limit_min=COLUMN (Slurm counts minutes),"
                " time_limit_s=COLUMN or time_limit_h=COLUMN."
            )
        return limit_s

    def _label(self, power: Cell, low: Cell, high: Cell, nodes: int, runtime_s: int) -> tuple[Label | None, str]:
        try:
            avg_w, min_w, max_w = self._watts(power, low, high, nodes, runtime_s or 1)
        except ValueError:
            return None, "unreadable watts"
        if not avg_w:
            return None, NO_POWER
        if not runtime_s:
            return None, ZERO_LENGTH
        if not self._layout.min_node_w <= avg_w <= MAX_PLAUSIBLE_NODE_W:
            return None, IMPLAUSIBLE
        # An extreme on the wrong side of the average, by more than rounding, is dropped alone.
        min_w = min(min_w, avg_w) if min_w is not None and 0 < min_w <= avg_w + 1 else None
        max_w = max(max_w, avg_w) if max_w is not None and avg_w - 1 <= max_w <= MAX_PLAUSIBLE_NODE_W else None
        return Label(avg_w, min_w, max_w), ""

    def _watts(self, power: Cell, low: Cell, high: Cell, nodes: int, runtime_s: int) -> Sequence[float | None]:
        if power is None:
            return None, None, None
        if self._power == "job_w_series":
            return _summary(power, nodes)
        avg_w, min_w, max_w = self._quantity(power), self._quantity(low), self._quantity(high)
        if avg_w and self._power != "avg_node_w":
            avg_w *= (ENERGY_UNITS_J[self._power] / runtime_s if self._power in ENERGY_UNITS_J else 1) / nodes
        return (
            avg_w,
            min_w / nodes if min_w and self._extremes_per_job[0] else min_w,
            max_w / nodes if max_w and self._extremes_per_job[1] else max_w,
        )

    def _quantity(self, cell: Cell) -> float | None:
        try:
            return None if cell is None else self._numbers.number(cell)
        except ValueError:
            if self._power == "energy_j":
                return slurm_fields.amount(str(cell).removesuffix("J"), 1000)
            return self._numbers.number(str(cell).strip().removesuffix("W"))


def _summary(series: Cell, nodes: int) -> Sequence[float | None]:
    """Mean, minimum and maximum per node. A sample of 0 W is a missing one."""
    import numpy as np

    if isinstance(series, str):
        series = series.strip("[] ").replace(",", " ").split()
    job_w = np.asarray(series, dtype=float)
    node_w = job_w[job_w > 0] / nodes
    return (float(node_w.mean()), float(node_w.min()), float(node_w.max())) if node_w.size else (None, None, None)


def _content_id(values: tuple[object, ...], seen: Counter[int]) -> str:
    """The same in every export that holds the job, wherever its row is; identical rows are numbered."""
    digest = blake2b(repr(values).encode(), digest_size=7).hexdigest()
    seen[number := int(digest, 16)] += 1
    return digest if seen[number] == 1 else f"{digest}-{seen[number]}"
