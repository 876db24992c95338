"""An urgent job must not wait for the watts of the jobs that it will displace.

Slurm checks licences before it looks for victims, so the urgent job's licence is lowered by what they hold.
"""

from collections.abc import Iterable, Mapping, Sequence

from hpcpower.domain.queue import QueuedJob
from hpcpower.domain.site import NodeState, Site


def may_preempt(queued: QueuedJob, site: Site) -> bool:
    return queued.job.request.qos in site.qos_preempts or any(site.partition(p).preempts for p in queued.partitions)


def victims_w(
    urgent: Iterable[QueuedJob], running: Sequence[tuple[QueuedJob, float]], site: Site, nodes: Mapping[str, NodeState]
) -> dict[str, float]:
    """By job id, the watts that starting it must free. We cannot know the victims, so we take the coolest."""
    left = sorted(running, key=lambda entry: entry[1] / max(entry[0].allocated_cpus, 1))
    credits = {}
    for queued in urgent:
        request = queued.job.request
        partition = site.partition(request.partition)
        states = [nodes[name] for name in partition.nodes if name in nodes]
        if request.exclusive:
            lacking = (request.nodes - sum(1 for n in states if n.free_cpus and not n.busy_cpus)) * (
                partition.cpus or 1
            )
        else:
            lacking = (request.cpus or request.nodes) - sum(state.free_cpus for state in states)
        freed_w, spared = 0.0, []
        for victim, held_w in left:
            theirs = victim.job.request
            yields = theirs.partition in partition.preempts or theirs.qos in site.qos_preempts.get(request.qos, ())
            if lacking > 0 and yields and not partition.nodes.isdisjoint(victim.nodes):
                lacking -= _cpus_freed(victim, request.exclusive, nodes)
                freed_w += held_w
            else:
                spared.append((victim, held_w))
        if lacking <= 0 and freed_w:
            credits[queued.job.key.job_id], left = freed_w, spared
    return credits


def _cpus_freed(victim: QueuedJob, whole_nodes: bool, nodes: Mapping[str, NodeState]) -> int:
    """A job that wants whole nodes gains their free CPUs too, as the last job on each gives way."""
    states = [nodes[name] for name in victim.nodes if name in nodes]
    busy = sum(state.busy_cpus for state in states)
    if not whole_nodes or not busy:
        return victim.allocated_cpus
    return -(-victim.allocated_cpus * (busy + sum(state.free_cpus for state in states)) // busy)
