"""Takes collectors' reports: into the store before they are acknowledged, and as readings for the engine."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from hpcpower.app.core import Core
from hpcpower.domain.curve import SampleBatch, WindowSum
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W, Scope, clean_text
from hpcpower.domain.reading import Reading
from hpcpower.engine.curves import split
from hpcpower_proto.v1 import telemetry_pb2 as pb

MAX_NAME_CHARS = 128
MAX_INTERVAL_S = 3600
MAX_JOB_SAMPLES = 50_000  # in one report; far more than a segment of a collector's spool holds
MAX_AGE_S = 366 * 86400
# Less than this is the network's delay, and correcting for it would only add jitter.
CLOCK_TOLERANCE_S = 2.0
IDLE_GPU_PCT = 2.0

SCOPES = {pb.POWER_SCOPE_NODE: Scope.NODE, pb.POWER_SCOPE_COMPONENTS: Scope.COMPONENTS}


class NodeReport(NamedTuple):
    """A node's latest word."""

    heard_s: float
    clock_offset_s: float = 0.0
    sample: pb.NodeSample | None = None
    sample_s: float = -math.inf
    sensors: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    caps_allowed: bool = False


@dataclass(slots=True)
class _JobHeard:
    readings: dict[str, Reading] = field(default_factory=dict)  # by node
    gpus_busy_s: float | None = None  # when its GPUs were last in use, or first seen
    heard_s: float = 0.0


@dataclass(slots=True)
class _Waiting:
    batches: Sequence[SampleBatch]
    outcome: Sequence[int] | Exception | None = None


class Ingest:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._lock = threading.Lock()
        self._committing = threading.Lock()
        self._waiting: list[_Waiting] = []
        self._jobs: dict[str, _JobHeard] = {}
        self._fresh_ids: set[str] = set()
        self._stored_ids: set[str] = set()
        self.nodes: dict[str, NodeReport] = {}
        self.recall_nodes()
        self.listeners: list[Callable[[str, pb.NodeSample, float], None]] = []  # of each fresh sample
        self.gpu_needs_w: Callable[[str, str], Mapping[str, float]] = lambda _node, _job_id: {}
        # By node: each job's cap in watts and the time at which it lapses.
        self.caps: Mapping[str, Mapping[str, tuple[float, float]]] = {}

    def recall_nodes(self) -> None:
        for node, heard_s in self._core.store.curves.heard().items():
            self.nodes.setdefault(node, NodeReport(heard_s))

    def report(self, request: pb.ReportRequest) -> pb.ReportReply:
        now_s = self._core.clock()
        [acked] = self.take([request], now_s)
        leases = [
            pb.CapLease(
                job_id=job_id,
                target_w=target_w,
                lease_s=until_s - now_s,
                gpu_need_w=self.gpu_needs_w(request.node, job_id),
            )
            for job_id, (target_w, until_s) in self.caps.get(request.node, {}).items()
            if until_s > now_s
        ]
        return pb.ReportReply(acked_sequence=acked, caps=leases)

    def take(self, requests: Sequence[pb.ReportRequest], now_s: float) -> Sequence[int]:
        """Stores them in one write, and returns the highest stored sequence of each."""
        batches = []
        for request in requests:
            self._check(request)
            shift_s = _shift_s(request, now_s)
            samples = [(s.sequence, list(self._sums(s, s.end_time + shift_s, now_s))) for s in request.samples]
            batches.append(SampleBatch(request.node, request.stream_id, now_s, samples))
        acked = self._store(batches)
        with self._lock:
            for request, batch in zip(requests, batches, strict=True):
                self._stored_ids.update(part.node_job_id for _, parts in batch.samples for part in parts)
                self._core.counts["samples"] += len(batch.samples)
                self._remember(request, now_s)
        return acked

    def _check(self, request: pb.ReportRequest) -> None:
        if not all(
            0 < len(name) <= MAX_NAME_CHARS and name.isprintable() for name in (request.node, request.stream_id)
        ):
            raise InputError(f"a report needs a node name and a stream id of at most {MAX_NAME_CHARS} characters")
        if self._core.node_states and request.node not in self._core.node_states:
            raise InputError(f"the scheduler has no node {request.node!r}; set the collector's node name")
        if sum(len(each.jobs) or 1 for each in request.samples) > MAX_JOB_SAMPLES:
            raise InputError(f"a report may have at most {MAX_JOB_SAMPLES:,} samples of jobs")
        if not math.isfinite(request.sent_at) or any(each.sequence >= 2**63 for each in request.samples):
            raise InputError("a report's time or sequence number is out of range")

    def _sums(self, sample: pb.NodeSample, end_s: float, now_s: float) -> Iterator[WindowSum]:
        """A figure that cannot be right counts as missing; refusing it would only have it sent again for ever."""
        window_s = self._core.config.telemetry.window_s
        if not now_s - MAX_AGE_S < end_s < now_s + MAX_INTERVAL_S:
            return
        for job in sample.jobs:
            if not 0 < len(job.job_id) <= MAX_NAME_CHARS or not job.job_id.isprintable():
                continue
            if _measured(sample, job):
                held = job.capped or job.frozen
                yield from split(job.job_id, SCOPES[sample.scope], end_s, job.present_s, job.power_w, held, window_s)
            if job.last:
                yield WindowSum(job.job_id, int(end_s // window_s) * window_s, "", nodes_done=1)

    def _store(self, batches: Sequence[SampleBatch]) -> Sequence[int]:
        """Whoever gets to the store first commits for all who are waiting, so they share one flush to disk."""
        mine = _Waiting(batches)
        with self._lock:
            self._waiting.append(mine)
        with self._committing:
            if mine.outcome is None:
                with self._lock:
                    taken, self._waiting = self._waiting, []
                try:
                    acked = iter(self._core.store.curves.add([batch for each in taken for batch in each.batches]))
                    for each in taken:
                        each.outcome = list(islice(acked, len(each.batches)))
                except Exception as error:
                    for each in taken:
                        each.outcome = error
        if isinstance(mine.outcome, Exception):
            raise mine.outcome
        return mine.outcome or ()

    def _remember(self, request: pb.ReportRequest, now_s: float) -> None:
        shift_s = _shift_s(request, now_s)
        problems = [f"{each.name}: {each.problem}" for each in request.sensors if not each.ok]
        problems += [f"cap on job {each.job_id}: {each.problem}" for each in request.caps if each.problem]
        if request.dropped_samples:
            problems.append(f"{request.dropped_samples} samples were dropped from a full spool")
        report = self.nodes.get(request.node, NodeReport(now_s))._replace(
            heard_s=now_s,
            clock_offset_s=now_s - request.sent_at,
            caps_allowed=request.caps_allowed,
            sensors=tuple(clean_text(each.name) for each in request.sensors if each.ok),
            problems=tuple(map(clean_text, problems)),
        )
        # Samples from a backlog, or sent again, are history.
        for sample in () if request.backlog_samples else request.samples:
            end_s = min(sample.end_time + shift_s, now_s)
            if not end_s <= report.sample_s <= now_s + CLOCK_TOLERANCE_S:  # newer, or our clock was set back
                # A copy, because a part of a message keeps the whole of it in memory.
                kept = pb.NodeSample.FromString(sample.SerializeToString()) if sample is request.samples[-1] else sample
                report = report._replace(sample=kept, sample_s=end_s)
                for listener in self.listeners:
                    listener(request.node, sample, end_s)
                for job in sample.jobs:
                    self._hear(request.node, sample, job, end_s, now_s)
        self.nodes[request.node] = report

    def _hear(self, node: str, sample: pb.NodeSample, job: pb.JobSample, end_s: float, now_s: float) -> None:
        heard = self._jobs.setdefault(job.job_id, _JobHeard())
        heard.heard_s = min(max(heard.heard_s, end_s), now_s)
        if job.HasField("gpu_util_pct") and (
            heard.gpus_busy_s is None or job.gpu_util_pct > IDLE_GPU_PCT or job.frozen
        ):
            heard.gpus_busy_s = end_s
        if _measured(sample, job) and not job.last:
            lower_bound = job.capped or job.frozen or sample.scope != pb.POWER_SCOPE_NODE
            heard.readings[node] = Reading(end_s, job.power_w, lower_bound)
            self._fresh_ids.add(job.job_id)

    def readings(self, nodes_of: Mapping[str, int], now_s: float) -> dict[str, Reading]:
        """For those of the running jobs, given with their node counts, that have been heard of since the last call."""
        stale_s = self._core.config.control.stale_s
        found = {}
        with self._lock:
            self._jobs = {job_id: each for job_id, each in self._jobs.items() if abs(now_s - each.heard_s) <= stale_s}
            self._fresh_ids.intersection_update(self._jobs)
            for job_id in self._fresh_ids.intersection(nodes_of):
                self._fresh_ids.remove(job_id)
                if fresh := [
                    each for each in self._jobs[job_id].readings.values() if abs(now_s - each.time_s) <= stale_s
                ]:
                    found[job_id] = Reading(
                        max(each.time_s for each in fresh),
                        sum(each.node_w for each in fresh) / len(fresh),
                        len(fresh) < nodes_of[job_id] or any(each.lower_bound for each in fresh),
                    )
        return found

    def gpus_idle_s(self, node_job_id: str) -> float:
        heard = self._jobs.get(node_job_id)
        return heard.heard_s - heard.gpus_busy_s if heard and heard.gpus_busy_s is not None else 0.0

    def take_stored_ids(self) -> set[str]:
        """The jobs that have had samples stored since the last call."""
        with self._lock:
            ids, self._stored_ids = self._stored_ids, set()
        return ids


def _shift_s(request: pb.ReportRequest, now_s: float) -> float:
    """From the node's clock to ours."""
    offset_s = now_s - request.sent_at
    return offset_s if abs(offset_s) > CLOCK_TOLERANCE_S else 0.0


def _measured(sample: pb.NodeSample, job: pb.JobSample) -> bool:
    plausible = 0 <= job.power_w <= MAX_PLAUSIBLE_NODE_W and 0 < job.present_s <= MAX_INTERVAL_S
    return sample.scope in SCOPES and job.HasField("power_w") and plausible
