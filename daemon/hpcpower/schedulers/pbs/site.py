"""PBS's queues and hosts."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from hpcpower.domain.site import NodeState, Partition, Site, Survey
from hpcpower.formats.pbs_fields import duration_s
from hpcpower.schedulers.pbs.text import is_reservation

Fields = Mapping[str, str]


@dataclass
class _Host:
    """The sum of its vnodes."""

    cpus: int = 0
    gpus: int = 0
    busy_cpus: int = 0
    vnodes: list[Fields] = field(default_factory=list)


def _count(text: str | None) -> int:
    """A vnode that shares another's resource shows `@name`."""
    return int(text) if text and text.isdecimal() else 0


def survey_of(name: str, server: Fields, queues: Mapping[str, Fields], vnodes: Mapping[str, Fields]) -> Survey:
    hosts: dict[str, _Host] = defaultdict(_Host)
    for vnode_name, vnode in vnodes.items():
        host = hosts[vnode.get("resources_available.host", vnode_name).partition(".")[0]]
        host.cpus += _count(vnode.get("resources_available.ncpus"))
        host.gpus += _count(vnode.get("resources_available.ngpus"))
        host.busy_cpus += _count(vnode.get("resources_assigned.ncpus"))
        host.vnodes.append(vnode)
    site = Site(
        cluster=name.partition(".")[0],
        version=server.get("pbs_version", ""),
        partitions={
            queue_name: _partition(queue_name, {**server, **queue}, hosts)
            for queue_name, queue in queues.items()
            if queue.get("queue_type", "").lower() == "execution"
        },
        default_partition=server.get("default_queue", ""),
        accounting=True,
        switches={
            host_name: switch.partition(",")[0]
            for host_name, host in hosts.items()
            if (switch := host.vnodes[0].get("resources_available.switch"))
        },
    )
    return Survey(site, {host_name: _state(host) for host_name, host in hosts.items()})


def _state(host: _Host) -> NodeState:
    states = {state for vnode in host.vnodes for state in vnode.get("state", "").split(",")}
    usable = states.isdisjoint(("down", "offline", "sleep", "state-unknown"))
    return NodeState("sleep" not in states, max(host.cpus - host.busy_cpus, 0) if usable else 0, host.busy_cpus)


def _partition(name: str, queue: Fields, hosts: Mapping[str, _Host]) -> Partition:
    """A queue has the vnodes that name it, or else the unclaimed ones that offer what its chunks ask for by default."""
    wanted = {
        key.replace("default_chunk", "resources_available"): value
        for key, value in queue.items()
        if key.startswith("default_chunk.") and not value[:1].isdigit() and value != "False"
    }

    def offers(vnode: Fields) -> bool:
        return "queue" not in vnode and all(value in vnode.get(key, "").split(",") for key, value in wanted.items())

    members = {n: host for n, host in hosts.items() if any(vnode.get("queue") == name for vnode in host.vnodes)}
    members = members or {n: host for n, host in hosts.items() if is_reservation(name) or any(map(offers, host.vnodes))}
    cpus = [host.cpus for host in members.values() if host.cpus]
    limit = queue.get("resources_default.walltime") or queue.get("resources_max.walltime", "")
    return Partition(
        nodes=frozenset(members),
        cpus=max(cpus, default=None),
        fewest_cpus=min(cpus, default=None),
        gpus=max((host.gpus for host in members.values()), default=0),
        default_time_s=duration_s(limit) or None,
        exclusive=bool(members)
        and all(any(v.get("sharing", "").startswith("force_excl") for v in h.vnodes) for h in members.values()),
    )
