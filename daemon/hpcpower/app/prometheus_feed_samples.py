"""From one interval's query results to a node's samples.

Exporters know nothing of jobs. So a job is given a node's power only for an interval in which it had the whole node
throughout, and the ragged ends of its run take the watts of the whole interval beside them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W, plausible_node_w
from hpcpower_proto.v1 import telemetry_pb2 as pb

# A sample's sequence number is its interval's end times this, less its place from the back. So an interval that is
# fed twice is stored once, with no state kept here.
SEQUENCES_PER_SECOND = 10_000


@dataclass(slots=True)
class Figures:
    """A node's means over one interval. Those of GPUs are by their ids."""

    node_w: float | None = None
    cpu_w: float | None = None
    cpu_pct: float | None = None
    memory_pct: float | None = None
    gpu_w: dict[str, float] = field(default_factory=dict)
    gpu_util_pct: dict[str, float] = field(default_factory=dict)
    doubled: list[str] = field(default_factory=list)  # queries that gave it several series
    parts_missing: bool = False  # it has lately had more component sensors than these

    @property
    def parts(self) -> int:
        return (self.cpu_w is not None) + len(self.gpu_w)

    def power(self, gpus_used: bool = False) -> tuple["pb.PowerScope.ValueType", float | None]:
        if plausible_node_w(self.node_w):
            return pb.POWER_SCOPE_NODE, self.node_w
        sum_w = (self.cpu_w or 0) + sum(self.gpu_w.values())
        if self.parts_missing or (gpus_used and not self.gpu_w) or not 0 < sum_w <= MAX_PLAUSIBLE_NODE_W:
            return pb.POWER_SCOPE_UNSPECIFIED, None
        return pb.POWER_SCOPE_COMPONENTS, sum_w


class Stay(NamedTuple):
    """A run on one of its nodes. `job_id` is empty for one that only accounting told of."""

    job_id: str
    start_s: float
    end_s: float  # infinite while it runs
    share: float  # 0 where its power must not be told from the node's
    gpus_used: bool = False
    suspended: bool = False

    def within_s(self, from_s: float, to_s: float) -> float:
        return min(self.end_s, to_s) - max(self.start_s, from_s)


def node_samples(now: Figures, before: Figures, stays: Sequence[Stay], to_s: int, length_s: int) -> list[pb.NodeSample]:
    """`stays` are those that touch this interval or the one before it. The last sample is the node's own."""
    from_s = to_s - length_s
    owner, owner_before = _owner(stays, from_s, to_s), _owner(stays, from_s - length_s, from_s)
    samples = []
    if owner and from_s - length_s < owner.start_s < from_s and _alone(owner, stays, owner.start_s, from_s):
        samples.append(_edge(owner, now, owner.start_s, from_s))
    for stay in stays:
        if stay.job_id and from_s < stay.end_s < to_s:
            whole = stay is owner_before and _alone(stay, stays, from_s, stay.end_s)
            samples.append(_edge(stay, before if whole else Figures(), from_s, stay.end_s))
    samples.append(_whole(now, owner, [stay for stay in stays if stay.within_s(from_s, to_s) > 0], from_s, to_s))
    for place, sample in enumerate(reversed(samples)):
        sample.sequence = to_s * SEQUENCES_PER_SECOND - place
    return samples


def _alone(stay: Stay, stays: Sequence[Stay], from_s: float, to_s: float) -> bool:
    return not any(other is not stay and other.within_s(from_s, to_s) > 0 for other in stays)


def _owner(stays: Sequence[Stay], from_s: float, to_s: float) -> Stay | None:
    whole = (stay for stay in stays if stay.job_id and stay.share == 1 and stay.start_s <= from_s < to_s <= stay.end_s)
    return next((stay for stay in whole if _alone(stay, stays, from_s, to_s)), None)


def _job(stay: Stay, from_s: float, to_s: float, power_w: float | None = None) -> pb.JobSample:
    return pb.JobSample(
        job_id=stay.job_id,
        present_s=stay.within_s(from_s, to_s),
        power_w=power_w,
        share=stay.share,
        frozen=stay.suspended,
        last=stay.end_s == to_s,
    )


def _edge(stay: Stay, figures: Figures, from_s: float, to_s: float) -> pb.NodeSample:
    scope, power_w = figures.power(stay.gpus_used)
    job = _job(stay, from_s, to_s, power_w)
    return pb.NodeSample(end_time=to_s, interval_s=to_s - from_s, scope=scope, node_w=power_w, jobs=[job])


def _whole(figures: Figures, owner: Stay | None, present: Sequence[Stay], from_s: int, to_s: int) -> pb.NodeSample:
    use = pb.ResourceUse(cpu_pct=figures.cpu_pct, memory_pct=figures.memory_pct)
    if owner:
        sample = _edge(owner, figures, from_s, to_s)
        job, busy_pct = sample.jobs[0], figures.gpu_util_pct.values()
        job.use.CopyFrom(use)
        if owner.gpus_used and busy_pct:
            job.gpus, job.gpu_util_pct = len(busy_pct), sum(busy_pct) / len(busy_pct)
    else:
        scope, node_w = figures.power()
        # With jobs on it, none of its power is called stray: their reservations stand for it.
        sample = pb.NodeSample(
            end_time=to_s,
            interval_s=to_s - from_s,
            scope=scope,
            node_w=node_w,
            unattributed_w=None if present else node_w,
            jobs=[_job(stay, from_s, to_s) for stay in present if stay.job_id and stay.end_s >= to_s],
        )
    sample.use.CopyFrom(use)
    sample.gpus.extend(_gpus(figures, owner.job_id if owner and owner.gpus_used else ""))
    return sample


def _gpus(figures: Figures, job_id: str) -> Iterator[pb.GpuSample]:
    for uuid in sorted({*figures.gpu_w, *figures.gpu_util_pct}):
        yield pb.GpuSample(
            uuid=uuid, power_w=figures.gpu_w.get(uuid), util_pct=figures.gpu_util_pct.get(uuid), job_id=job_id
        )


def sensor_state(figures: Figures) -> pb.SensorState:
    problem = ""
    if figures.doubled:
        problem = f"{figures.doubled[0]} gives several series for this node; combine them with sum or max"
    elif figures.node_w is not None and not plausible_node_w(figures.node_w):
        problem = f"{figures.node_w:.0f} W cannot be a whole node's power"
    elif figures.power()[1] is None:
        problem = "some of its power series are missing" if figures.parts_missing else "it has no power series"
    return pb.SensorState(name="prometheus", ok=not problem, problem=problem)
