"""Gives each ended job its label, from collectors or else from accounting, and then tells the engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from hpcpower.app.core import Core
from hpcpower.app.ingest import Ingest
from hpcpower.domain.curve import Curve, WindowSum
from hpcpower.domain.job import Job, RunKey
from hpcpower.domain.note import read_note
from hpcpower.domain.queue import Accounted, QueuedJob
from hpcpower.engine.curves import Measured, measure
from hpcpower.formats.slurm_fields import expand_nodes
from hpcpower.schedulers.base import Scheduler
from hpcpower.store.database import in_parts
from hpcpower.store.jobs import Record

AWAITING = "awaiting-label"
ACCOUNTING_WAIT_S = 300
# Records reach accounting a little late. After an outage it is read in steps, never all at once.
ACCOUNTING_OVERLAP_S = 120
ACCOUNTING_STEP_S = 3 * 3600
# A job's processes can linger; a requeued run under the same id starts later than this.
LINGER_S = 100
# A collector that was heard this long before a job began is expected to report on it.
COLLECTOR_MEMORY_S = 86400
# Between these, collectors get the store.
JOBS_PER_WRITE = 200


@dataclass(slots=True)
class _Ending:
    record: Record
    noticed_s: float
    saved: bool = False
    accounted: Accounted | None = None
    sums: Sequence[WindowSum] = ()
    measured: Measured | None = None
    outdated: bool = True
    closing: bool = False  # a write that failed may have been committed, and have removed its windows


@dataclass(frozen=True)
class _Cursor:
    read_until_s: int


def window_span(record: Record, window_s: int, now_s: float) -> tuple[str, float, float]:
    job = record.job
    return record.node_job_id, (job.start_s or job.key.submit_s) - window_s - 2, (job.end_s or now_s) + LINGER_S


class Outcomes:
    def __init__(self, core: Core, ingest: Ingest, on_finished: Callable[[Job, Curve | None], None]) -> None:
        self._on_finished = on_finished
        self._core = core
        self._ingest = ingest
        now_s = core.clock()
        self._cursor = core.store.documents.get("accounting", _Cursor) or _Cursor(int(now_s))
        self._asked_s = -float("inf")
        self._starts_s: dict[str, list[int]] = {}  # of the runs under each id that is ending
        waiting = core.store.jobs.flagged_since(AWAITING, now_s - 30 * 86400)
        self._ending = {record.job.key: _Ending(record, now_s, saved=True) for record in waiting}

    def ended(self, record: Record) -> None:
        self._ending[record.job.key] = _Ending(record, self._core.clock())

    def withdraw(self, key: RunKey) -> None:
        """The job is in the queue after all."""
        self._ending.pop(key, None)

    def read_accounting(self, scheduler: Scheduler, now_s: float) -> None:
        core = self._core
        if not core.site.accounting or 0 <= now_s - self._asked_s < core.config.scheduler.accounting_interval_s:
            return
        self._asked_s = now_s
        read_until_s = min(self._cursor.read_until_s, int(now_s))
        awaited = (each.record.job for each in self._ending.values() if each.accounted is None)
        since_s = min([read_until_s, *(job.end_s or 0 for job in awaited if job.start_s)]) - ACCOUNTING_OVERLAP_S
        until_s = min(int(now_s), read_until_s + ACCOUNTING_STEP_S)
        unseen = []
        for accounted in scheduler.finished(max(since_s, read_until_s - ACCOUNTING_STEP_S), until_s):
            if ending := self._ending.get(accounted.job.key):
                ending.accounted = accounted
            elif accounted.job.key not in core.watched:
                unseen.append(accounted)
        self._add_unseen(unseen, now_s)
        self._cursor = _Cursor(until_s)
        core.store.documents.put("accounting", self._cursor)

    def _add_unseen(self, runs: Sequence[Accounted], now_s: float) -> None:
        """Jobs that came and went while the daemon was down."""
        store = self._core.store
        known = store.jobs.get([each.job.key for each in runs])
        runs = [each for each in runs if each.job.key not in known]
        notes = [read_note(each.comment) for each in runs]
        asked = store.submissions.requests({note.token for note in notes if note})
        jobs = []
        for accounted, note in zip(runs, notes, strict=True):
            job, request = accounted.job, asked.get(note.token) if note else None
            if request and request.user == job.request.user:
                job = job._replace(request=request._replace(nodes=job.request.nodes, partition=job.request.partition))
            jobs.append(self._with_accounting(job, accounted))
        news = store.jobs.add_finished(jobs) if jobs else []
        with self._core.lock:
            for job in sorted(news, key=lambda job: job.end_s or 0):
                self._core.engine.observe(job, now_s)

    def _with_accounting(self, job: Job, accounted: Accounted) -> Job:
        whole_nodes = self._core.machine.hardware(job.request.partition).share(job.request) == 1
        label = accounted.job.label if whole_nodes or not accounted.may_have_shared else None
        times = accounted.job
        return job._replace(start_s=times.start_s, end_s=times.end_s, node_list=times.node_list, label=label)

    def settle(self, now_s: float) -> None:
        """Stores each job whose label has come, or will not come."""
        core = self._core
        stored_ids = self._ingest.take_stored_ids()
        for ending in self._ending.values():
            ending.outdated |= ending.record.node_job_id in stored_ids
        self._note_starts()
        due, waiting = [], []
        for ending in self._ending.values():
            record = self._record(ending)
            if ending.outdated:
                self._measure(ending, record, now_s)
            if not self._awaits(ending, record.job, now_s):
                due.append((ending, record))
            elif not ending.saved:
                waiting.append(ending)
        core.store.jobs.save(each.record._replace(flags=each.record.flags | {AWAITING}) for each in waiting)
        for ending in waiting:
            ending.saved = True
        for part in in_parts(due, JOBS_PER_WRITE):
            self._finish(part, now_s)

    def _note_starts(self) -> None:
        self._starts_s = {ending.record.node_job_id: [] for ending in self._ending.values()}
        queue = (watched.queued for watched in self._core.watched.values() if self._starts_s)
        runs: Iterable[Record | QueuedJob] = chain((ending.record for ending in self._ending.values()), queue)
        for run in runs:
            if run.job.start_s is not None and run.node_job_id in self._starts_s:
                self._starts_s[run.node_job_id].append(run.job.start_s)

    def _span(self, record: Record, now_s: float) -> tuple[str, float, float]:
        """It ends where that of the next run under the same id begins: Slurm reuses ids after a crash."""
        window_s, start_s = self._core.config.telemetry.window_s, record.job.start_s or 0
        node_job_id, from_s, to_s = window_span(record, window_s, now_s)
        later_s = (from_s + each - start_s for each in self._starts_s[node_job_id] if each > start_s)
        return node_job_id, from_s, min([to_s, *later_s])

    def _measure(self, ending: _Ending, record: Record, now_s: float) -> None:
        window_s = self._core.config.telemetry.window_s
        if record.job.start_s is not None:
            sums = self._core.store.curves.windows(*self._span(record, now_s))
            ending.sums = ending.sums if ending.closing and not sums else sums
            ending.measured, ending.outdated = measure(record.job, ending.sums, window_s), False

    def _record(self, ending: _Ending) -> Record:
        record, accounted = ending.record, ending.accounted
        if accounted is None:
            return record
        job = self._with_accounting(record.job, accounted)
        energy_j = accounted.energy_j if job.label else None
        return record._replace(job=job, energy_j=energy_j, flags=record.flags - {"end-unseen"})

    def _awaits(self, ending: _Ending, job: Job, now_s: float) -> bool:
        waited_s, measured = now_s - ending.noticed_s, ending.measured
        unseen = "end-unseen" in ending.record.flags
        if job.key.job_id.endswith("_[]") or (job.start_s is None and not unseen):
            return False
        if measured and measured.label and not unseen:
            return False
        if self._core.site.accounting and ending.accounted is None:
            behind = self._cursor.read_until_s < ending.noticed_s
            if waited_s < ACCOUNTING_WAIT_S or (behind and waited_s < self._core.config.telemetry.label_wait_s):
                return True
        if measured is None or measured.complete or waited_s >= self._core.config.telemetry.label_wait_s:
            return False
        since_s = (job.start_s or 0) - COLLECTOR_MEMORY_S
        reports = map(self._ingest.nodes.get, expand_nodes(job.node_list))
        return any(report and report.heard_s >= since_s for report in reports)

    def _final(self, ending: _Ending, record: Record) -> tuple[Record, Curve | None]:
        job, measured, flags = record.job, ending.measured, record.flags - {AWAITING}
        curve = measured and measured.curve
        if "end-unseen" in flags and measured and curve and measured.complete:
            job = job._replace(end_s=min(job.end_s or 0, curve.start_s + curve.step_s * len(curve.node_w)))
            window_s = self._core.config.telemetry.window_s
            # Its curve's last window is open at the end, so that much of it need not have been heard.
            heard = job._replace(end_s=(job.end_s or 0) - window_s)
            measured = measure(heard, ending.sums, window_s)
        elif "end-unseen" in flags:
            job = job._replace(start_s=None)  # a made-up run time would be learnt
        if measured and measured.doubt:
            flags |= {measured.doubt}
        if measured and (measured.label or measured.doubt == "mostly-held" or not job.label):
            job, record = job._replace(label=measured.label), record._replace(energy_j=measured.energy_j)
        return record._replace(job=job, flags=flags), curve

    def _finish(self, due: Sequence[tuple[_Ending, Record]], now_s: float) -> None:
        core = self._core
        # In one write, so that no sample arrives between the reading of a job's windows and their removal.
        with core.store.database.write():
            done, closed = [], []
            for ending, record in due:
                self._measure(ending, record, now_s)
                ending.closing = True
                final, curve = self._final(ending, record)
                done.append((final, curve))
                if curve:
                    closed.append((record.job.key, curve, self._span(record, now_s)))
            # What is left of an array is no run: its last task has taken its place.
            rests: list[RunKey] = [record.job.key for record, _ in done if record.job.key.job_id.endswith("_[]")]
            core.store.jobs.delete(rests)
            core.store.jobs.save(record for record, _ in done if record.job.key not in rests)
            core.store.curves.close(closed)
        with core.lock:
            for record, curve in sorted(done, key=lambda each: each[0].job.end_s or 0):
                del self._ending[record.job.key]
                core.engine.observe(record.job, now_s)
                self._on_finished(record.job, curve)
