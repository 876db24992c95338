"""Turns sensor snapshots and jobs into the samples that are reported."""

from collections import deque
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from hpcpower_collector.attribution import Claim, Idle, assumed_idle, attribute
from hpcpower_collector.caps.plan import Holding
from hpcpower_collector.config import Config
from hpcpower_collector.folding import Folded, Frame, fold
from hpcpower_collector.jobs.allocation import Cpus, gpu_holders, sole_gpus
from hpcpower_collector.jobs.tracker import Job, Tracker
from hpcpower_collector.jobs.usage import NodeUsage, Usage
from hpcpower_collector.sensors.base import Gpu
from hpcpower_collector.sensors.polling import Snapshot
from hpcpower_proto.v1 import telemetry_pb2 as pb

_IDLE_INTERVALS = 31
_COOLING_S = 60.0  # after a job, fans still run and a BMC's average lags


class Closed(NamedTuple):
    samples: list[pb.NodeSample]  # with end_time as uptime
    jobs_changed: bool
    holdings: dict[str, Holding]


class _CpuUse(NamedTuple):
    shares: dict[str, float]
    job_cores: dict[str, float]
    system_cores: float


class Sampler:
    def __init__(self, config: Config, tracker: Tracker, node_usage: NodeUsage, now_s: float) -> None:
        self._config = config
        self._tracker = tracker
        self._node_usage = node_usage
        self._cpus = Cpus(config)
        self._frames: list[Frame] = []
        self._last_s = self._cool_at_s = now_s
        self._capped: set[str] = set()
        self._gpus: dict[str, Gpu] = {}
        self._idle: dict[bool, deque[Idle]] = {scope: deque(maxlen=_IDLE_INTERVALS) for scope in (False, True)}
        tracker.scan(now_s)
        tracker.measure(now_s)
        node_usage.read(now_s)

    def add(
        self, now_s: float, snapshot: Snapshot, capped: Set[str] = frozenset(), flush: bool = False
    ) -> Closed | None:
        self._frames.append(Frame(self._last_s, now_s, snapshot))
        self._last_s = now_s
        self._capped |= capped
        changed = self._tracker.scan(now_s)
        due = now_s - self._frames[0].start_s >= self._config.interval_s - self._config.sample_s / 2
        return self._close(changed) if changed or due or flush else None

    def _close(self, changed: bool) -> Closed:
        frames, self._frames = self._frames, []
        start_s, end_s = frames[0].start_s, frames[-1].end_s
        # The frame in which a job came or went stands alone, so that the time before it is not charged to that job.
        groups = [frames[:-1], frames[-1:]] if changed and len(frames) > 1 else [frames]
        parts = [fold(group, self._config.rest_of_node_w) for group in groups]
        self._tracker.measure(end_s)
        # Jobs keep their GPUs while the sensor is silent.
        self._gpus = parts[-1].gpus or dict.fromkeys(self._gpus, Gpu())
        for uuid, gpu in self._gpus.items():
            self._tracker.note_gpu_users(uuid, gpu.pids)
        jobs = list(self._tracker.jobs.values())
        usage = self._node_usage.read(end_s)
        use = self._cpu_use(jobs, usage, start_s, end_s)
        samples = [self._sample(part, jobs, usage, use, last=part is parts[-1]) for part in parts]
        self._capped = set()
        return Closed(samples, changed, self._holdings(parts[-1], samples[-1]) if self._config.allow_caps else {})

    def _cpu_use(self, jobs: Sequence[Job], usage: Usage, start_s: float, end_s: float) -> _CpuUse:
        """Jobs without a counter, as when their cgroup has gone, divide the node's unexplained CPU time."""
        shares = self._cpus.shares(jobs)
        presence = {job.id: job.present_s(start_s, end_s) / (end_s - start_s) for job in jobs}
        count = self._cpus.count
        cores = {job.id: min(job.usage.cpu_cores, count) for job in jobs if job.usage.cpu_cores is not None}
        spare = max(0.0, (usage.cpu_cores or 0) - sum(used * presence[job_id] for job_id, used in cores.items()))
        unknown = [job.id for job in jobs if job.id not in cores]
        room = sum(shares[job_id] * count * presence[job_id] for job_id in unknown)
        load = min(1.0, spare / room) if room else 0.0
        cores |= {job_id: shares[job_id] * count * load for job_id in unknown}
        return _CpuUse(shares, cores, max(0.0, spare - room * load))

    def _sample(self, folded: Folded, jobs: Sequence[Job], usage: Usage, use: _CpuUse, last: bool) -> pb.NodeSample:
        span_s = folded.end_s - folded.start_s
        jobs = [job for job in jobs if job.present_s(folded.start_s, folded.end_s) > 0]
        gpus = folded.gpus or dict.fromkeys(self._gpus, Gpu())
        holders = gpu_holders(jobs, gpus)
        sample = pb.NodeSample(end_time=folded.end_s, interval_s=span_s)
        self._fill_use(sample.use, usage, self._cpus.count)
        for uuid, gpu in gpus.items():
            job_id = next(iter(holders[uuid])) if len(holders[uuid]) == 1 else ""
            trace = folded.gpu_readings.get(uuid, []) if job_id else []
            sample.gpus.add(
                uuid=uuid,
                power_w=folded.device_w.get(uuid),
                util_pct=gpu.util_pct,
                limit_w=gpu.limit_w,
                min_limit_w=gpu.min_limit_w,
                max_limit_w=gpu.max_limit_w,
                throttled=gpu.throttled,
                job_id=job_id,
                trace_power_w=[_whole(each.power_w) for each in trace],
                trace_util_pct=[_whole(each.gpu and each.gpu.util_pct) for each in trace],
            )
        claims = []
        for job in jobs:
            held = {uuid: parts[job.id] for uuid, parts in holders.items() if job.id in parts}
            present_s, cpu_share = job.present_s(folded.start_s, folded.end_s), use.shares[job.id]
            share = (cpu_share + sum(held.values()) / len(gpus)) / 2 if gpus else cpu_share
            claims.append(Claim(present_s / span_s, cpu_share, share, use.job_cores[job.id], held))
            entry = sample.jobs.add(
                job_id=job.id,
                present_s=present_s,
                share=share,
                gpus=sum(held.values()),
                gpu_util_pct=_mean_util_pct(held, gpus),
                capped=job.id in self._capped or any(gpus[uuid].throttled for uuid in held),
                frozen=job.frozen,
                last=last and job.end_s is not None,
            )
            self._fill_use(entry.use, job.usage, cpu_share * self._cpus.count)
        if jobs:
            self._cool_at_s = folded.end_s + _COOLING_S
        self._fill_power(sample, folded, claims, use.system_cores)
        return sample

    def _fill_power(self, sample: pb.NodeSample, folded: Folded, claims: list[Claim], system_cores: float) -> None:
        if (power := folded.power) is None:
            return
        seen = self._idle[folded.whole_node]
        if not claims and folded.start_s >= self._cool_at_s:
            seen.append(Idle(power.node_w, power.cpu_w, power.rest_w))
        if seen:
            # The lower median, since whatever disturbs an idle node adds power.
            idle = sorted(seen)[(len(seen) - 1) // 2]
            sample.idle_w = idle.node_w
        else:
            busy_cores = system_cores + sum(claim.cpu_cores * claim.presence for claim in claims)
            idle = assumed_idle(power, busy_cores / self._cpus.count)
        jobs_w, sample.unattributed_w = attribute(power, idle, claims, system_cores)
        sample.node_w = power.node_w
        sample.scope = pb.POWER_SCOPE_NODE if folded.whole_node else pb.POWER_SCOPE_COMPONENTS
        for entry, job_w in zip(sample.jobs, jobs_w, strict=True):
            entry.power_w = job_w

    def _fill_use(self, message: pb.ResourceUse, usage: Usage, cpus: float) -> None:
        if usage.cpu_cores is not None:
            message.cpu_cores = usage.cpu_cores
            if cpus:
                message.cpu_pct = min(100.0, 100 * usage.cpu_cores / cpus)
        if usage.memory_bytes is not None:
            message.memory_mb = usage.memory_bytes >> 20
            message.memory_pct = 100 * usage.memory_bytes / self._node_usage.memory_bytes
        for name in ("read_bytes_per_s", "write_bytes_per_s", "network_bytes_per_s"):
            if (rate := getattr(usage, name)) is not None:
                setattr(message, name, rate)

    def _holdings(self, folded: Folded, sample: pb.NodeSample) -> dict[str, Holding]:
        jobs = [job for job in self._tracker.jobs.values() if job.end_s is None]
        gpus = sole_gpus(jobs, self._gpus)
        packages = self._cpus.sole_packages(jobs, {name for name in folded.device_w if name.startswith("package-")})
        return {
            entry.job_id: Holding(
                entry.power_w if entry.HasField("power_w") else None,
                {uuid: folded.device_w[uuid] for uuid in gpus[entry.job_id] if uuid in folded.device_w},
                {name: folded.device_w[name] for name in packages[entry.job_id]},
            )
            for entry in sample.jobs
            if not entry.last
        }


def _whole(value: float | None) -> int:
    return -1 if value is None else round(value)


def _mean_util_pct(held: Mapping[str, float], gpus: Mapping[str, Gpu]) -> float | None:
    values = [util_pct for uuid in held if (util_pct := gpus[uuid].util_pct) is not None]
    return sum(values) / len(values) if values else None
