"""How many watts each power domain has for jobs, under a budget that is in force or only proposed."""

from collections.abc import Iterable, Mapping

from hpcpower.app.core import Core
from hpcpower.app.ingest import NodeReport
from hpcpower.budget.domains import Domain, partitions_touching
from hpcpower.budget.windows import in_force, timeline
from hpcpower.domain.budget import WHOLE_MACHINE, Budget
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import JobState
from hpcpower.formats.slurm_fields import expand_nodes
from hpcpower_proto.v1.telemetry_pb2 import POWER_SCOPE_NODE


def target_w(budget: Budget, name: str, now_s: float) -> float:
    window = in_force(timeline(budget.windows, now_s), now_s) if name == WHOLE_MACHINE else None
    return min(budget.watts[name], window.watts) if window else budget.watts[name]


def domains_of(core: Core, budget: Budget, now_s: float) -> list[Domain]:
    """The whole machine first; none without a budget."""
    settings, idle_w = core.config.budget, _idle_by_node(core)
    reports = core.live.ingest.nodes.copy() if core.live else {}
    strays_w = {node: _stray_w(report, idle_w[node]) for node, report in reports.items() if node in idle_w}
    domains = []
    for name in sorted(budget.watts):
        if name == WHOLE_MACHINE:
            licence, nodes, fixed_w = settings.licence, None, settings.outside_w + sum(idle_w.values())
        elif name in settings.domains:
            licence, nodes = settings.domains[name].licence, _members(core, name)
            fixed_w = sum(idle_w.get(node, 0.0) for node in nodes)
        else:
            continue  # it has left the configuration
        partitions = partitions_touching(nodes, core.site) if nodes is not None else frozenset(core.site.partitions)
        watts, allowed_w = budget.watts[name], target_w(budget, name, now_s)
        stray_w = sum(each for node, each in strays_w.items() if nodes is None or node in nodes)
        total_w = core.totals.get(licence)
        domains.append(Domain(name, licence, nodes, partitions, watts, allowed_w, fixed_w + stray_w, total_w, stray_w))
    return domains


def _members(core: Core, name: str) -> frozenset[str]:
    domain = core.config.budget.domains[name]
    try:
        listed = expand_nodes(domain.nodes)
    except ValueError as error:
        raise InputError(f"budget.domains.{name}.nodes: {error}") from error
    return frozenset(listed).union(*(core.site.partition(each).nodes for each in domain.partitions))


def _idle_by_node(core: Core) -> dict[str, float]:
    """Of each node that is powered."""
    site, holder = core.site, core.config.budget.holder_partition
    busy = {
        node
        for w in list(core.watched.values())
        if w.queued.job.state is not JobState.PENDING
        for node in w.queued.nodes
    }
    idle_w: dict[str, float] = {}
    for name, partition in site.partitions.items():
        if name != holder or name == site.default_partition:
            node_w = core.machine.hardware(name).idle_node_w
            for node in partition.nodes:
                state = core.node_states.get(node)
                if state is None or state.powered or node in busy:
                    idle_w[node] = max(idle_w.get(node, 0.0), node_w)
    return idle_w


def _stray_w(report: NodeReport, idle_w: float) -> float:
    """Beyond the idle draw, and no job's. A silent node is taken to go on as it was last heard."""
    sample = report.sample
    if sample is None or sample.scope != POWER_SCOPE_NODE:
        return 0.0
    unallocated = max(1 - sum(job.share * job.present_s for job in sample.jobs) / (sample.interval_s or 1), 0.0)
    stray_w = sample.unattributed_w - idle_w * unallocated
    return stray_w if 0 < stray_w < float("inf") else 0.0


def measured_idle_w(nodes: Iterable[str], reports: Mapping[str, NodeReport]) -> float | None:
    """The lowest among these nodes: a job is credited with no more than any of them would draw without it."""
    samples = (report.sample for node in nodes if (report := reports.get(node)))
    known = (s.idle_w for s in samples if s and s.scope == POWER_SCOPE_NODE and s.HasField("idle_w") and s.idle_w > 0)
    return min(known, default=None)
