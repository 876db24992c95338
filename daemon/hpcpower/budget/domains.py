"""Power domains: sets of nodes with a budget and a licence each. The whole machine is one of them."""

from collections.abc import Iterable
from typing import NamedTuple

from hpcpower.domain.job import JobState
from hpcpower.domain.queue import QueuedJob
from hpcpower.domain.site import Site


class Domain(NamedTuple):
    name: str
    licence: str
    nodes: frozenset[str] | None  # None: all of them
    partitions: frozenset[str]  # those that have any of its nodes
    budget_w: float
    allowed_w: float  # now: lower in a window, and on the way back from one
    fixed_w: float  # what is drawn with no job running
    total_w: int | None  # of the licence; None where the scheduler has none
    stray_w: float = 0.0  # the part of `fixed_w` that nodes draw beyond idle, which comes and goes

    def _for_jobs(self, watts: float) -> int:
        watts = max(watts - self.fixed_w, 0.0)
        return int(watts if self.total_w is None else min(watts, self.total_w))

    @property
    def limit_w(self) -> int:
        """The largest licence that a job is given. One watt is always withheld, so such a job waits.

        Stray watts do not lower it, or a job cut to it would start on too little once they had gone.
        """
        return max(self._for_jobs(self.budget_w + self.stray_w), 1)

    @property
    def usable_w(self) -> int:
        return max(self._for_jobs(self.allowed_w) - 1, 0)

    def share(self, queued: QueuedJob, site: Site) -> float:
        """The part of the job that is inside; while it waits, the most that could be."""
        if self.nodes is None:
            return 1.0
        if queued.job.state is not JobState.PENDING and queued.nodes:
            return len(self.nodes.intersection(queued.nodes)) / len(queued.nodes)
        if self.partitions.isdisjoint(queued.partitions or [site.default_partition]):
            return 0.0
        return min(len(self.nodes) / queued.job.request.nodes, 1.0)


def partitions_touching(nodes: Iterable[str], site: Site) -> frozenset[str]:
    members = frozenset(nodes)
    return frozenset(name for name, partition in site.partitions.items() if not members.isdisjoint(partition.nodes))
