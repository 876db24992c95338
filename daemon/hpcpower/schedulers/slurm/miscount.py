"""Licences that slurmctld has lost count of.

When Slurm 22.05 restarts or is reconfigured, it frees the licences of each completing job a second time. From then on
it admits that many watts too many, so the holder takes them up.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median_low

from hpcpower.domain.job import JobState
from hpcpower.domain.queue import Holder, Queue

# The counts and the queue are read a moment apart, so one poll alone may be out by a job.
POLLS = 5


class Miscount:
    def __init__(self) -> None:
        self._gaps: dict[str, deque[int]] = {}

    def _lost(self, name: str) -> int:
        return median_low(self._gaps.get(name, (0,)))

    def observe(self, used: Mapping[str, int], queue: Queue) -> None:
        withheld = [holder.licences for holder in queue.holders if holder.running]
        held = withheld + [queued.licences for queued in queue.jobs if queued.job.state is JobState.RUNNING]
        for name in used.keys() & {name for each in withheld for name in each}:
            gaps = self._gaps.setdefault(name, deque(maxlen=POLLS))
            gaps.append(max(sum(each.get(name, 0) for each in held) - used[name], 0))

    def gross(self, licences: Mapping[str, int]) -> dict[str, int]:
        """What a holder needs in order to withhold these."""
        return {name: count + self._lost(name) for name, count in licences.items()}

    def net(self, holders: Sequence[Holder]) -> list[Holder]:
        """With what they withhold in effect."""
        return [
            holder._replace(licences={name: max(n - self._lost(name), 0) for name, n in holder.licences.items()})
            for holder in holders
        ]
