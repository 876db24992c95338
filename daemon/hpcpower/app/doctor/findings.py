"""What the checks are given, and what they find."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from ClusterShell.NodeSet import NodeSet, NodeSetParseError

from hpcpower.app.config import Config
from hpcpower.domain.site import Site

MAX_NAMES_CHARS = 120

Reply = Mapping[str, Any]


class Level(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAULT = "fault"


class Finding(NamedTuple):
    level: Level
    message: str
    fix: str = ""


class Facts(NamedTuple):
    """A part that did not answer is None."""

    config: Config
    now_s: float
    site: Site | None = None
    totals: Mapping[str, int] = {}
    status: Reply | None = None
    budget: Reply | None = None
    nodes: Sequence[Reply] = ()

    @property
    def enforcing(self) -> bool:
        return bool(self.status and self.status["budget_w"] and "enforce" in self.status["mode"])

    @property
    def may_enforce(self) -> bool:
        return self.enforcing or self.config.budget.licence in self.totals


Check = Callable[[Facts], Iterable[Finding]]


def ok(message: str) -> Finding:
    return Finding(Level.OK, message)


def skipped(message: str) -> Finding:
    return Finding(Level.SKIPPED, message)


def warning(message: str, fix: str) -> Finding:
    return Finding(Level.WARNING, message, fix)


def fault(message: str, fix: str) -> Finding:
    return Finding(Level.FAULT, message, fix)


def named(nodes: Iterable[str]) -> str:
    names = sorted(nodes)
    try:
        text = str(NodeSet.fromlist(names))
    except NodeSetParseError:
        text = ",".join(names)
    return text if len(text) <= MAX_NAMES_CHARS else f"{len(names):,} nodes ({text[:MAX_NAMES_CHARS]}...)"
