"""What a partition's nodes have, and what they can draw."""

from collections.abc import Mapping
from typing import NamedTuple

from hpcpower.domain.job import Request

# Generous ratings for a node whose site has stated none: board, memory and fans; a CPU as Slurm counts them; a GPU.
BASE_NODE_W = 200.0
CPU_W = 6.0
GPU_W = 700.0
UNKNOWN_NODE_CPUS = 64


class Hardware(NamedTuple):
    """A partition's node. `idle_node_w` is 0 until the site states it, so that no watt goes uncounted."""

    cpus: int | None = None
    gpus: int = 0
    idle_node_w: float = 0.0
    rated_node_w: float | None = None

    def peak_node_w(self, request: Request) -> float:
        """The whole node flat out. A request for more than we know of reveals a larger node."""
        if self.rated_node_w is not None:
            return self.rated_node_w
        cpus = max(self.cpus or UNKNOWN_NODE_CPUS, (request.cpus or 0) / request.nodes)
        gpus = max(self.gpus, request.gpus / request.nodes)
        return max(BASE_NODE_W + CPU_W * cpus + GPU_W * gpus, self.idle_node_w)

    def share(self, request: Request) -> float:
        """The part of each node that the job holds; all of it where that cannot be told."""
        if request.exclusive or not self.cpus or not request.cpus:
            return 1.0
        gpu_share = request.gpus / self.gpus if self.gpus else 0.0
        return min(1.0, max(request.cpus / self.cpus, gpu_share) / request.nodes)

    def above_idle_w(self, request: Request, node_w: float) -> float:
        """The whole job's watts beyond its share of the idle draw, which the budget counts once per node."""
        return request.nodes * max(node_w - self.idle_node_w * self.share(request), 0.0)


class Machine(NamedTuple):
    """The hardware of each partition."""

    partitions: Mapping[str, Hardware] = {}
    other: Hardware = Hardware()
    default_partition: str = ""

    def hardware(self, partition: str) -> Hardware:
        return self.partitions.get(partition or self.default_partition, self.other)
