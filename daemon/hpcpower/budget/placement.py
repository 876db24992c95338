"""Power classes: hot jobs prefer the nodes that suit them."""

from collections.abc import Mapping

from hpcpower.domain.job import Request
from hpcpower.domain.site import Partition


def preferred_feature(classes: Mapping[str, float], request: Request, avg_node_w: float, partition: Partition) -> str:
    """`classes` gives each node feature's threshold; the highest that the job reaches wins. Empty for none.

    Slurm rejects a job whose preferred nodes could never run it, so there must be enough of them.
    """
    reached = [
        (from_node_w, feature)
        for feature, from_node_w in classes.items()
        if avg_node_w >= from_node_w and partition.features.get(feature, 0) >= request.nodes
    ]
    return max(reached)[1] if reached else ""
