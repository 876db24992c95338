"""Jobs from sacct's text output, whatever its columns and their order."""

import io
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import MAX_COUNT, normalise_request
from hpcpower.formats import cells, sacct_rows, slurm_fields
from hpcpower.formats.accounting import (
    AccountedJob,
    AccountingReader,
    Run,
    account,
    asks_exclusive,
    measured_j,
    times_in_state,
    with_step,
)
from hpcpower.formats.cells import AmbiguousError, Numbers, Times
from hpcpower.formats.files import InputFile
from hpcpower.formats.options import DEFAULTS, ReadOptions
from hpcpower.formats.sacct_rows import Row, Shape
from hpcpower.formats.table import OnBadRow, column_key
from hpcpower.formats.tally import BadRowError, Tally, checked_id

__all__ = ["SACCT_COMMAND", "SACCT_FIELDS", "AccountedJob", "parse_sacct", "text_reader"]

# Valid from 22.05 on. SubmitLine is left out because it may hold secrets.
SACCT_FIELDS = (
    *("JobID", "JobIDRaw", "Cluster", "User", "Account", "Partition", "QOS", "JobName", "State", "Submit", "Start"),
    *("End", "ElapsedRaw", "Suspended", "Timelimit", "NNodes", "ReqCPUS", "AllocCPUS", "ReqMem", "ReqTRES"),
    *("AllocTRES", "NodeList", "ConsumedEnergyRaw", "AdminComment", "Comment"),
)
SACCT_COMMAND = f"SLURM_TIME_FORMAT=%s sacct -a -D -P -S now-90days --format={','.join(SACCT_FIELDS)}"

# Of each group a dump needs one column.
_NEEDED = (
    ("JobID", "JobIDRaw"),
    ("Start",),
    ("End", "Elapsed", "ElapsedRaw"),
    ("NNodes", "AllocNodes", "AllocTRES", "NodeList", "ReqNodes"),
)
_NO_NODES = ("None assigned", "None assig+", "(null)")
_ENERGY = re.compile(r"energy=([^,]*),?")
_JOB_NUMBER = re.compile(r"\d{1,18}")


class _Sizes(NamedTuple):
    nodes: float | None
    cpus: float | None
    gpus: float
    mem_mb: float | None
    time_limit_s: float | None
    allocated_cpus: int


class _Parser:
    def __init__(
        self, source: str, shape: Shape, read: Callable[[OnBadRow], Iterable[Row]], options: ReadOptions
    ) -> None:
        self._source, self._shape, self._read = source, shape, read
        for names in _NEEDED:
            if not any(column_key(name) in shape.keys for name in names):
                raise InputError(f"{source} has no {names[0]} column. This gives all that is needed: {SACCT_COMMAND}")
        self._job_id = self._getter("jobid jobidraw")
        self._run = self._getter(
            "jobidraw jobid", "cluster", "state", "submit", "start", "end", "nodelist", "suspended"
        )
        self._texts = self._getter("user uid", "account", "partition", "qos", "jobname", "submitline", "exclusive")
        self._usage = self._getter("elapsedraw elapsed", "consumedenergyraw consumedenergy", "alloctres")
        self._size_cells = self._getter(
            *("nnodes allocnodes reqnodes", "reqcpus", "alloccpus ncpus", "reqmem", "reqtres", "reqgres allocgres"),
            "timelimit timelimitraw",
        )
        self._comments = self._getter("admincomment", "comment")
        self._has_end = "end" in shape.keys
        self._numbers = Numbers()
        times = self._getter("submit", "start", "end")

        def survey() -> Iterator[str]:
            return (cell for _, row in read(lambda line, error: None) for cell in times([*row, ""]))

        self._times = Times(cells.zone(options.timezone, None), options.day_first, survey)
        self._time_s, self._zone_given = self._times.time_s, bool(options.timezone)
        self._sizes = lru_cache(maxsize=32768)(self._parse_sizes)
        self._duration_s = lru_cache(maxsize=8192)(self._numbers.duration_s)

    def _getter(self, *choices: str) -> Callable[[Sequence[str]], Any]:
        """A column that the dump lacks reads the empty field that is appended to every row."""
        keys = self._shape.keys
        return itemgetter(*(next((keys.index(key) for key in each.split() if key in keys), -1) for each in choices))

    def runs(self, tally: Tally) -> Iterator[Run]:
        run = None
        for line, row in self._read(tally.skip):
            row.append("")
            job_id = self._job_id(row).strip()
            try:
                if "." in job_id and job_id[0].isdigit():
                    if run and not run.energy_j and job_id.partition(".")[0] == run.job_id:
                        run = self._with_step(run, row)
                elif job_id[:1].isdigit() or column_key(job_id) not in ("jobid", "jobidraw"):
                    earlier, run = run, self._parse(line, job_id, row)
                    if earlier:
                        yield earlier
            except ValueError as error:
                tally.skip(line, error)
            except AmbiguousError as error:
                raise InputError(f"{self._source}, line {line}: {error}") from error
        if run:
            yield run
        if self._times.assumed_zone and not self._zone_given:
            tally.notes.append(
                f"Times name no zone and were read in this machine's ({time.tzname[0]}). If sacct ran in another, give"
                " --timezone."
            )

    def _with_step(self, run: Run, row: list[str]) -> Run:
        elapsed, energy, _ = self._usage(row)
        try:
            if energy_j := self._energy_j(energy):
                return with_step(
                    run, self._numbers.count(self._size_cells(row)[0]), self._duration_s(elapsed), energy_j
                )
        except ValueError:
            pass  # a step is only a stand-in for its job's energy
        return run

    def _parse(self, line: int, job_id: str, row: list[str]) -> Run:
        raw_id, cluster, state, submit, start, end, node_list, suspended = self._run(row)
        elapsed, energy, allocated = self._usage(row)
        number = _JOB_NUMBER.match(raw_id.strip()) or _JOB_NUMBER.match(job_id)
        if not number or not job_id[:1].isdigit():
            raise BadRowError("no usable job id", repr(job_id[:40]))
        if self._shape.spans:
            self._check_uncut(job_id, row)
        node_list = node_list.strip()
        start_s, end_s = None if node_list in _NO_NODES else self._time_s(start), self._time_s(end)
        elapsed_s, suspended_s = self._numbers.duration_s(elapsed) if elapsed else None, self._duration_s(suspended)
        if min(elapsed_s or 0, suspended_s or 0) < 0:
            raise BadRowError("negative duration")
        if start_s is not None and elapsed_s is not None:
            by_elapsed_s = start_s + int(min(elapsed_s + (suspended_s or 0), MAX_COUNT))
            # An hour's difference is a change of clocks, which times without an offset cannot show.
            if not self._has_end or (end_s and abs(end_s - by_elapsed_s) == 3600):
                end_s = by_elapsed_s
        start_s, end_s = times_in_state(state.strip(), start_s, end_s)
        energy_j = self._energy_j(energy)
        if found := _ENERGY.search(allocated):
            # Without its energy the list repeats from job to job, and is parsed once.
            energy_j, allocated = energy_j or self._energy_j(found[1]), allocated.replace(found[0], "")
        sizes = self._sizes(allocated, *self._size_cells(row))
        if not sizes.nodes:
            sizes = sizes._replace(nodes=len(slurm_fields.expand_nodes(node_list)))
        return Run(
            line,
            cluster.strip(),
            checked_id(job_id),
            self._time_s(submit),
            start_s,
            end_s,
            self._request(sizes, *self._texts(row)),
            node_list,
            energy_j,
            elapsed_s,
            suspended_s,
            int(number[0]),
            sizes.allocated_cpus,
            tuple(filter(None, self._comments(row))),
        )

    def _check_uncut(self, job_id: str, row: list[str]) -> None:
        """A name that was cut is still a name, and a list can be done without; other values would be wrong."""
        for at, key in enumerate(self._shape.keys):
            if row[at].endswith("+") and key in ("reqtres", "alloctres"):
                row[at] = row[at].rpartition(",")[0]
        if job_id.endswith("+"):
            raise BadRowError("job id cut short by sacct's column width (use sacct -P)")

    def _energy_j(self, text: str) -> float | None:
        if not text or text.isdecimal():
            return measured_j(float(text or 0))
        try:
            return measured_j(self._numbers.number(text, whole=True))
        except ValueError:
            return measured_j(slurm_fields.amount(text.replace(",", "."), 1000))

    def _parse_sizes(self, allocated: str, *row: str) -> _Sizes:
        nodes, asked_cpus, given_cpus = map(self._numbers.count, row[:3])
        memory, requested, gres, limit = row[3:]
        asked, given = slurm_fields.tres(requested), slurm_fields.tres(allocated)
        nodes = given.get("node") or nodes
        given_cpus = given.get("cpu") or given_cpus
        cpus = asked.get("cpu") or asked_cpus or given_cpus
        gpus = slurm_fields.gpu_count(requested) or slurm_fields.gpu_count(allocated)
        return _Sizes(
            nodes,
            cpus,
            gpus or slurm_fields.gpu_count(gres) * (nodes or 1),
            asked.get("mem") or slurm_fields.memory_mb(memory, nodes or 1, cpus or 1) or given.get("mem"),
            None if limit.startswith("Partition") else self._numbers.duration_s(limit, 60),
            max(int(given_cpus or 0), 0),
        )

    def _request(self, sizes: _Sizes, *texts: str) -> tuple[Any, ...]:
        user, account_name, partition, qos, name, submit_line, exclusive = texts
        request = normalise_request(
            user=user,
            account=account_name,
            partition=partition,
            qos=qos,
            name=name,
            nodes=sizes.nodes,
            cpus=sizes.cpus,
            gpus=sizes.gpus,
            mem_mb=sizes.mem_mb,
            time_limit_s=sizes.time_limit_s,
            exclusive=(bool(exclusive) and cells.flag(exclusive)) or asks_exclusive(submit_line),
        )
        return tuple(request)


def text_reader(file: InputFile, options: ReadOptions) -> AccountingReader:
    if options.mapping:
        raise InputError(f"{file.path} is a sacct dump, and --map is for job tables. Name its fields with --columns.")
    shape = sacct_rows.find_shape(file.head(), options.columns)
    if shape is None:
        raise InputError(
            f"{file.path} has no sacct header. Give --columns with the list that sacct's --format had, or make the dump"
            f" again: {SACCT_COMMAND}"
        )
    # Slurm passes on whatever bytes a user put in a name.
    parser = _Parser(str(file.path), shape, lambda bad: sacct_rows.rows(file.lines("replace"), shape, bad), options)
    return AccountingReader("sacct", file, options, parser.runs)


def parse_sacct(text: str, delimiter: str, since_s: int = 0) -> list[AccountedJob]:
    """The ended runs in the output of `sacct -a -D -P`, with its header; unreadable rows are left out.

    Give the query's start as `since_s`: a run that began earlier gets no label, as its neighbours may be missing.
    """
    if not text.strip():
        return []
    lines = [f"{line}\n" for line in text.split("\n")]
    shape = Shape([column_key(name) for name in lines[0].split(delimiter)], delimiter, 1)
    parser = _Parser("sacct's output", shape, lambda bad: sacct_rows.rows(lines, shape, bad), DEFAULTS)
    tally = Tally()
    return list(account(parser.runs(tally), tally, io.BytesIO(), all_jobs=True, since_s=since_s))
