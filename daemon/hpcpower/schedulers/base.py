"""What hpcpower needs of a batch scheduler. A method that cannot reach it raises UnavailableError."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from hpcpower.domain.budget import Drain
from hpcpower.domain.queue import Accounted, Holder, JobChange, Queue
from hpcpower.domain.site import Site, Survey


class Scheduler(Protocol):
    def survey(self) -> Survey: ...

    def totals(self) -> dict[str, int]:
        """The size of each licence that this controller has now."""

    def queue(self, site: Site) -> Queue: ...

    def finished(self, since_s: int, until_s: int) -> list[Accounted]:
        """Runs that ended in the interval. Call it with intervals that advance and overlap."""

    def change(self, changes: Sequence[JobChange]) -> list[str]:
        """Returns the reasons for any refusals; a job may have ended or started meanwhile."""

    def withhold(self, site: Site, holders: Sequence[Holder], licences: Mapping[str, int]) -> list[Holder]:
        """Keeps these amounts from all jobs, and no others. They are in force if a returned holder runs."""

    def drain(self, licence: str, drains: Sequence[Drain], /) -> None:
        """Replaces the drains that were published before."""
