"""The cluster as its scheduler describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Partition:
    """Sizes are those of the partition's largest node, except `fewest_cpus`."""

    nodes: frozenset[str] = frozenset()
    cpus: int | None = None
    fewest_cpus: int | None = None
    gpus: int = 0
    sockets: int = 1
    mem_mb: int | None = None
    default_time_s: int | None = None
    default_mem_per_cpu_mb: int | None = None
    default_mem_per_node_mb: int | None = None
    exclusive: bool = False
    # By node feature: how many of its largest nodes have it.
    features: Mapping[str, int] = field(default_factory=dict)
    preempts: frozenset[str] = frozenset()  # partitions whose jobs give way to this one's


@dataclass(frozen=True)
class Site:
    cluster: str = ""
    version: str = ""
    partitions: Mapping[str, Partition] = field(default_factory=dict)
    default_partition: str = ""
    accounting: bool = False
    counts_gpus: bool = False  # among each job's tracked resources
    admin_uids: frozenset[int] = frozenset({0})
    qos_preempts: Mapping[str, frozenset[str]] = field(default_factory=dict)
    switches: Mapping[str, str] = field(default_factory=dict)  # by node: the leaf switch that it hangs on
    # By hierarchical resource: the total and the node count of each kind of layer.
    layers: Mapping[str, tuple[tuple[int, int], ...]] = field(default_factory=dict)
    # Whether every component of a heterogeneous job may hold a licence, or only its leader.
    component_licences: bool = True

    @property
    def preempts(self) -> bool:
        return bool(self.qos_preempts) or any(partition.preempts for partition in self.partitions.values())

    def named(self, partitions: str) -> list[str]:
        """The partitions that a request such as `a,b` or an empty one could run in."""
        return partitions.split(",") if partitions else [self.default_partition]

    def partition(self, name: str) -> Partition:
        return self.partitions.get(name) or _UNKNOWN


_UNKNOWN = Partition()


class NodeState(NamedTuple):
    powered: bool
    free_cpus: int
    busy_cpus: int


class Survey(NamedTuple):
    site: Site
    nodes: Mapping[str, NodeState]
