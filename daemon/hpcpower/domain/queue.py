"""What a scheduler shows of its queue, and the changes that hpcpower asks of it."""

from collections.abc import Mapping
from typing import NamedTuple

from hpcpower.domain.job import Job


class QueuedJob(NamedTuple):
    """A job, or the tasks of an array that have yet to start, whose id ends in `_[]`."""

    job: Job
    node_job_id: str = ""  # the id by which its nodes know it
    partitions: tuple[str, ...] = ()  # while it waits it may name several
    address: str = ""  # names this record and no other in an update
    comment: str = ""  # the field that holds our note
    licences: Mapping[str, int] = {}  # ours and others'
    can_carry: bool = True  # an `a|b` request admits no further licence
    fixed: bool = False  # the scheduler lets nobody change its licences in its present state
    leader_id: str = ""  # of a heterogeneous job, in its other components
    after: tuple[str, ...] = ()  # the ids of the jobs that it depends on
    tasks: int = 1
    allocated_cpus: int = 0
    nodes: tuple[str, ...] = ()
    priority: float = 0
    reason: str = ""
    waits_for_watts: bool = False
    eligible: bool = True  # not held, and waiting on no other job or date

    @property
    def is_array_rest(self) -> bool:
        return self.job.key.job_id.endswith("_[]")


class Holder(NamedTuple):
    """What withholds watts from the other jobs."""

    job_id: str
    running: bool
    licences: Mapping[str, int]


class Queue(NamedTuple):
    """Jobs that ended a moment ago are still listed."""

    jobs: list[QueuedJob]
    holders: list[Holder]


class JobChange(NamedTuple):
    queued: QueuedJob
    licences: Mapping[str, int] | None = None  # the whole new set
    comment: str | None = None


class Accounted(NamedTuple):
    """A finished run in the scheduler's accounting."""

    job: Job
    energy_j: float | None = None
    comment: str = ""
    # It began before the runs that we know of, so its label holds only if it asked for whole nodes.
    may_have_shared: bool = False
