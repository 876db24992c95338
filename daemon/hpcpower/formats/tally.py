"""What every reader of jobs shares: the account of rows left out, and the checks on a run's times and watts."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from hpcpower.domain.job import MAX_TEXT_CHARS, Job
from hpcpower.formats.cells import LAST_TIME_S

MAX_EXAMPLES = 10

NOT_STARTED = "never started"
NOT_ENDED = "has not ended"
NO_POWER = "no power or energy recorded"
IMPLAUSIBLE = "implausible watts"
BACKWARDS = "ends before it starts"
ZERO_LENGTH = "ran for no time"


class Example(NamedTuple):
    line: int  # in Parquet and JSON, the number of the record
    reason: str


class BadRowError(ValueError):
    """`reason` is counted, so it holds nothing from the file; `detail` is shown with the examples."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


class Tally:
    def __init__(self) -> None:
        self.reasons: Counter[str] = Counter()
        self.unlabelled: Counter[str] = Counter()
        self.examples: list[Example] = []
        self.notes: list[str] = []

    def skip(self, line: int, error: ValueError) -> None:
        if not isinstance(error, BadRowError):
            error = BadRowError("unreadable value", str(error))
        self.reasons[error.reason] += 1
        # The first of each kind is always shown, so that pending jobs cannot crowd out a damaged row.
        if len(self.examples) < MAX_EXAMPLES or self.reasons[error.reason] == 1:
            self.examples.append(Example(line, str(error)))


# A job, and the reason if it has no label.
Found = tuple[Job, str]


class Reader(Protocol):
    @property
    def format(self) -> str: ...

    @property
    def progress(self) -> float: ...

    def read(self, tally: Tally) -> Iterator[Found]: ...


def run_times(submit_s: int | None, start_s: int | None, end_s: int | None) -> tuple[int, int, int]:
    if start_s is None:
        raise BadRowError(NOT_STARTED)
    if end_s is None:
        raise BadRowError(NOT_ENDED)
    if end_s > LAST_TIME_S:
        raise BadRowError("ends in the far future")
    if end_s < start_s:
        raise BadRowError(BACKWARDS)
    return start_s if submit_s is None or submit_s > start_s else submit_s, start_s, end_s


def checked_id(job_id: str) -> str:
    if not job_id or len(job_id) > MAX_TEXT_CHARS or not job_id.isprintable():
        raise BadRowError("no usable job id")
    return job_id
