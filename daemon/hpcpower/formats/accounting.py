"""Slurm's accounting records, from text or JSON, as jobs; energy becomes a label only on unshared nodes."""

import marshal
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import MAX_COUNT, Job, JobState, Label, LabelSource, Request, RunKey, plausible_node_w
from hpcpower.formats.files import InputFile
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.sharing import REPEAT, STILL_RUNNING_S, Occupancy
from hpcpower.formats.tally import IMPLAUSIBLE, NO_POWER, ZERO_LENGTH, BadRowError, Found, Tally, run_times

SUSPENDED = "was suspended"
_ENDED = "COMPLETED CANCELLED FAILED TIMEOUT OUT_OF_MEMORY NODE_FAIL BOOT_FAIL PREEMPTED DEADLINE REQUEUED RESIZING"
_ENDED += " REVOKED SPECIAL_EXIT OUT_OF_ME CD CA F TO OOM NF BF PR DL RQ RS RV SE"
_STATES = dict.fromkeys(["", *_ENDED.split()], JobState.ENDED)
_STATES |= dict.fromkeys(("RUNNING", "R", "SUSPENDED", "S", "COMPLETING", "CG", "CONFIGURING"), JobState.RUNNING)
_STATES |= dict.fromkeys(("PENDING", "PD", "REQUEUE_HOLD"), JobState.PENDING)
# --exclusive=user and =mcs still let jobs share. Only the options before the first word that is none are sbatch's.
_EXCLUSIVE_OPTION = re.compile(r"\S+(?: (?!--wrap)(?:--\S+|-\w \w\S*|-\w\S+))*? --exclusive(?: |$)")
# Slurm's "no value" and "infinite", in 32 or 64 bits, turn up as energy.
_NO_VALUES = {2.0**32 - 2, 2.0**32 - 1}
_BATCH_RUNS = 128
_UNSHARED_VERSION = 2  # later marshal versions look for repeated objects, which takes longer than it saves


class Run(NamedTuple):
    """One allocation. A run that never started has no `start_s`, and one still going no `end_s`."""

    line: int
    cluster: str
    job_id: str
    submit_s: int | None
    start_s: int | None
    end_s: int | None
    request: tuple[Any, ...]  # a Request
    node_list: str
    energy_j: float | None
    elapsed_s: float | None
    suspended_s: float | None
    id_number: int
    allocated_cpus: int
    comments: tuple[str, ...]


class AccountedJob(NamedTuple):
    job: Job
    energy_j: float | None  # of the whole of its nodes, shared or not
    comments: tuple[str, ...]  # AdminComment and Comment, where not empty
    unlabelled: str = ""  # why the job has no label


def times_in_state(state: str, start_s: int | None, end_s: int | None) -> tuple[int | None, int | None]:
    """Slurm prints an expected start for a pending job, and the query's end for a running one."""
    kind = _STATES.get(state) or _STATES.get(state.upper().partition(" ")[0].rstrip("+"))
    if kind is None:
        raise BadRowError("unknown state", repr(state[:40]))
    return None if kind is JobState.PENDING else start_s, end_s if kind is JobState.ENDED else None


def asks_exclusive(submit_line: str) -> bool:
    return "--exclusive" in submit_line and bool(_EXCLUSIVE_OPTION.match(submit_line[:2000]))


def measured_j(energy_j: float | None) -> float | None:
    return energy_j if energy_j and 0 < energy_j < 2**63 and energy_j not in _NO_VALUES else None


def with_step(run: Run, nodes: float | None, elapsed_s: float | None, energy_j: float | None) -> Run:
    """Steps overlap, so they are never summed: only one that spans the whole run can stand in for it."""
    run_s = run.elapsed_s or (run.end_s or 0) - (run.start_s or 0)
    if energy_j and elapsed_s and nodes == Request._make(run.request).nodes and elapsed_s >= 0.95 * run_s > 0:
        return run._replace(energy_j=energy_j * run_s / elapsed_s)
    return run


def account(
    runs: Iterable[Run], tally: Tally, spool: IO[bytes], all_jobs: bool, since_s: int | None = None
) -> Iterator[AccountedJob]:
    """A run's neighbours may come anywhere in the dump, so the runs wait in `spool` until all are known."""
    clusters: defaultdict[str, Occupancy] = defaultdict(Occupancy)
    sizes = []
    runs = iter(runs)
    while batch := list(islice(runs, _BATCH_RUNS)):
        for run in batch:
            _occupy(clusters[run.cluster], run)
        sizes.append(spool.write(marshal.dumps(list(map(tuple, batch)), _UNSHARED_VERSION)))
    verdicts = {name: iter(clusters.pop(name).verdicts(all_jobs, since_s)) for name in list(clusters)}
    spool.seek(0)
    for size in sizes:
        for run in map(Run._make, marshal.loads(spool.read(size))):
            try:
                yield _accounted(run, next(verdicts[run.cluster]))
            except BadRowError as error:
                tally.skip(run.line, error)


def _occupy(occupancy: Occupancy, run: Run) -> None:
    request = Request._make(run.request)
    submit_s = run.submit_s or run.start_s or 0
    times_s = (submit_s,) * 3 if run.start_s is None else (submit_s, run.start_s, run.end_s or STILL_RUNNING_S)
    cpus = min(run.allocated_cpus, MAX_COUNT)
    occupancy.add(
        hash((run.job_id, submit_s, run.start_s)),
        run.id_number,
        times_s,
        run.node_list,
        (request.user, request.partition),
        cpus // request.nodes,
        request.exclusive,
    )


def _accounted(run: Run, sharing: str) -> AccountedJob:
    submit_s, start_s, end_s = run_times(run.submit_s, run.start_s, run.end_s)
    if sharing == REPEAT:
        raise BadRowError(REPEAT)
    request = Request._make(run.request)
    label = None
    if not run.energy_j:
        why = NO_POWER
    elif end_s == start_s:
        why = ZERO_LENGTH
    elif not (why := SUSPENDED if run.suspended_s else sharing):
        node_w = run.energy_j / (run.elapsed_s or end_s - start_s) / request.nodes
        label, why = (
            (Label(node_w, source=LabelSource.ACCOUNTING), "") if plausible_node_w(node_w) else (None, IMPLAUSIBLE)
        )
    job = Job(RunKey(run.cluster, run.job_id, submit_s), request, JobState.ENDED, start_s, end_s, label, run.node_list)
    return AccountedJob(job, run.energy_j, run.comments, why)


class AccountingReader:
    def __init__(
        self, name: str, file: InputFile, options: ReadOptions, runs: Callable[[Tally], Iterable[Run]]
    ) -> None:
        self.format = name
        self._file, self._options, self._runs = file, options, runs
        self._done = 0.0

    @property
    def progress(self) -> float:
        return (self._file.progress + self._done) / 2

    def read(self, tally: Tally) -> Iterator[Found]:
        self._done = 0.0
        cluster = self._options.cluster
        try:
            with tempfile.TemporaryFile() as spool:
                size = 0
                for count, (job, _, _, why) in enumerate(
                    account(self._runs(tally), tally, spool, self._options.all_jobs)
                ):
                    if not count % _BATCH_RUNS:
                        size = size or os.fstat(spool.fileno()).st_size
                        self._done = spool.tell() / size
                    yield job._replace(key=job.key._replace(cluster=cluster)) if cluster else job, why
        except OSError as error:
            raise InputError(f"No room to sort {self._file.path}: {error}. Set TMPDIR to a larger folder.") from error
        self._done = 1.0
