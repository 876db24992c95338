"""A job's request, its runs and their measured power. Times are seconds since the epoch."""

from enum import StrEnum
from typing import NamedTuple

MAX_TEXT_CHARS = 256
MAX_COUNT = 2**31 - 1
# No powered node draws less than the first or more than the second: such a figure is a sensor fault.
MIN_PLAUSIBLE_NODE_W = 70.0
MAX_PLAUSIBLE_NODE_W = 50_000.0


class Request(NamedTuple):
    """What a job asked for, in totals over the whole job. Build it with `normalise_request`."""

    user: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    name: str = ""
    nodes: int = 1
    cpus: int | None = None
    gpus: int = 0
    mem_mb: int | None = None
    time_limit_s: int | None = None
    exclusive: bool = False
    script_tokens: tuple[str, ...] = ()


def clean_text(text: str) -> str:
    """Bounded text without control characters, so that a name is safe in a terminal or a log."""
    text = text[:MAX_TEXT_CHARS]
    if not text.isprintable():
        text = "".join(char if char.isprintable() else " " for char in text)
    return text.strip()


def _count(value: float | None) -> int | None:
    return int(value) if value is not None and 1 <= value <= MAX_COUNT else None


def normalise_request(
    *,
    user: str = "",
    account: str = "",
    partition: str = "",
    qos: str = "",
    name: str = "",
    nodes: float | None = None,
    cpus: float | None = None,
    gpus: float | None = None,
    mem_mb: float | None = None,
    time_limit_s: float | None = None,
    exclusive: bool = False,
    script_tokens: tuple[str, ...] = (),
) -> Request:
    """The one way in for request fields, so that the plugin's and accounting's spellings agree.

    Zero, NaN and "unlimited" all mean that nothing was asked.
    """
    return Request(
        clean_text(user),
        clean_text(account),
        clean_text(partition),
        clean_text(qos),
        clean_text(name),
        _count(nodes) or 1,
        _count(cpus),
        _count(gpus) or 0,
        _count(mem_mb),
        _count(time_limit_s),
        exclusive,
        script_tokens,
    )


class RunKey(NamedTuple):
    """Job ids are recycled and jobs are requeued, so a run needs all four parts.

    `job_id` is spelt as users know it: `12`, `12_3` in an array, `12+1` in a heterogeneous job. Slurm gives a
    requeued job a new submit time, so its `attempt` is 0 unless a crashed controller has run it twice. `cluster` is
    empty where the source names none.
    """

    cluster: str
    job_id: str
    submit_s: int
    attempt: int = 0


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUSPENDED = "suspended"
    ENDED = "ended"


class Scope(StrEnum):
    """What a power figure covers. Scopes are never summed or mixed."""

    NODE = "node"
    COMPONENTS = "components"


class LabelSource(StrEnum):
    TABLE = "table"
    ACCOUNTING = "accounting"
    SENSORS = "sensors"


class Label(NamedTuple):
    """A finished run's watts per node, fit to learn from. Sources without a curve lack the extremes."""

    avg_node_w: float
    min_node_w: float | None = None
    max_node_w: float | None = None
    source: LabelSource = LabelSource.TABLE
    scope: Scope = Scope.NODE


class Job(NamedTuple):
    """One run as last reported. Once it has started, `request.nodes` is the count that it was given."""

    key: RunKey
    request: Request
    state: JobState = JobState.PENDING
    start_s: int | None = None
    end_s: int | None = None
    label: Label | None = None
    node_list: str = ""  # as the scheduler folds it: n[1-4]

    @property
    def runtime_s(self) -> int | None:
        return None if self.start_s is None or self.end_s is None else self.end_s - self.start_s


def plausible_node_w(power_w: float | None) -> bool:
    return power_w is not None and MIN_PLAUSIBLE_NODE_W <= power_w <= MAX_PLAUSIBLE_NODE_W
