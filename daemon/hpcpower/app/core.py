"""What the use cases share: the store, the engine and the last that the scheduler said."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import structlog

from hpcpower.app.config import Config
from hpcpower.app.log import keep_off_standard_output
from hpcpower.app.machine import describe_machine
from hpcpower.domain.budget import Budget
from hpcpower.domain.errors import HpcpowerError
from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Request, RunKey
from hpcpower.domain.queue import Holder, QueuedJob
from hpcpower.domain.site import NodeState, Site
from hpcpower.store.folder import StateFolder
from hpcpower.store.store import Store

if TYPE_CHECKING:
    from hpcpower.app.live import Live
    from hpcpower.engine.engine import Engine

log = structlog.get_logger()


@dataclass(slots=True)
class Watched:
    """A job in the scheduler's queue, or one whose label is still on its way."""

    queued: QueuedJob
    token: str = ""
    asked: Request | None = None  # as it was submitted
    flags: frozenset[str] = frozenset()


@dataclass(frozen=True)
class MeasuredIdle:
    node_w: Mapping[str, float] = field(default_factory=dict)  # by partition


def open_store(config: Config) -> Store:
    return Store(StateFolder(config.state_dir), config.store_url.get_secret_value() if config.store_url else None)


class Core:
    """Hold `lock` to use the engine or the queue, and never while waiting for the scheduler."""

    def __init__(self, config: Config, clock: Callable[[], float] = time.time) -> None:
        keep_off_standard_output()
        self.config = config
        self.clock = clock
        self.folder = StateFolder(config.state_dir)
        self.store = open_store(config)
        self.lock = threading.RLock()
        self.live: Live | None = None  # only in the daemon
        self.read_documents()
        self.node_states: Mapping[str, NodeState] = {}
        self.totals: Mapping[str, int] = {}
        self.watched: dict[RunKey, Watched] = {}
        self.holders: list[Holder] = []
        self.counts: Counter[str] = Counter()  # since the start, for metrics
        self.problems: dict[str, str] = {}

    @functools.cached_property
    def engine(self) -> "Engine":
        """Built on first use, since most commands need no model."""
        from hpcpower.app.models import restore_engine

        return restore_engine(self)

    def read_documents(self) -> None:
        documents = self.store.documents
        self.site = documents.get("site", Site) or Site()
        self.budget = documents.get("budget", Budget) or Budget()
        self._disabled_elsewhere = documents.get("disabled", bool) or False
        self.measured_idle = documents.get("idle", MeasuredIdle) or MeasuredIdle()
        self.machine = self.describe_machine()

    @property
    def disabled(self) -> bool:
        return self._disabled_elsewhere or self.folder.disabled.exists()

    def describe_machine(self) -> Machine:
        return describe_machine(self.config, self.site, self.measured_idle.node_w)

    def set_problem(self, subject: str, text: str | None) -> None:
        """For `status`. Logged when it comes and when it goes, not each time that it is seen."""
        if text is None:
            if self.problems.pop(subject, None):
                log.info("resolved", subject=subject)
        elif self.problems.get(subject) != text:
            self.problems[subject] = text
            log.warning("problem", subject=subject, detail=text)

    @contextmanager
    def attempt(self, subject: str) -> Iterator[None]:
        """Background work: a failure is a problem to show, and the next round tries again."""
        try:
            yield
        except HpcpowerError as error:
            self.set_problem(subject, f"{subject}: {error}")
        except Exception as error:
            text = f"{subject}: a bug in hpcpower ({type(error).__name__}); see the daemon's log"
            if self.problems.get(subject) != text:
                log.exception("unexpected error", subject=subject)
            self.set_problem(subject, text)
        else:
            self.set_problem(subject, None)
