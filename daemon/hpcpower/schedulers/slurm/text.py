"""The shapes of text that Slurm's commands print and take."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from hpcpower.schedulers.commands import Runner

WHOLE_NODES = ("NODE", "TOPO")  # values of Exclusive, which jobs and partitions have from 26.05

_FOREIGN = ("SLURM_", "SBATCH_", "SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
_UNSET = ("(null)", "N/A")
_LICENCE = re.compile(r"([^,;|:=]+)(?:[:=](\d+))?")


def environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """Without the variables by which a user's profile changes formats, filters and requests."""
    kept = {name: value for name, value in inherited.items() if name in _KEPT or not name.startswith(_FOREIGN)}
    # UTC, because an hour of local time comes twice each autumn.
    return kept | {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "TZ": "UTC", "LC_ALL": "C"}


def new_delimiter() -> str:
    """One that no user can have put in a name or a comment."""
    return f"|{secrets.token_hex(5)}|"


def table(run: Runner, argv: Sequence[str], fields: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Rows of squeue or sinfo, whatever their cells contain."""
    mark = new_delimiter()
    text = run([*argv, "--noheader", "--Format=" + ",".join(f"{field}:{mark}" for field in fields) + "."])
    start = 0
    for end in re.finditer(re.escape(f"{mark}.\n"), text):  # a split would hold a long queue a second time
        yield tuple(text[start : end.start()].split(mark))
        start = end.end()


def value(cell: str) -> str:
    return "" if cell in _UNSET else cell


def number(cell: str) -> int:
    return int(cell) if cell.isdecimal() else 0


def records(text: str, first_key: str) -> list[dict[str, str]]:
    """`scontrol --oneliner show` of things whose values hold no spaces that we need."""
    lines = (line for line in text.splitlines() if line.startswith(f"{first_key}="))
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in lines]


def read_licences(cell: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for name, count in _LICENCE.findall(value(cell)):
        counts[name] = counts.get(name, 0) + int(count or 1)
    return counts


def write_licences(counts: Mapping[str, int]) -> str:
    return ",".join(f"{name}:{count}" for name, count in counts.items())


def utc(time_s: int) -> str:
    return f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%dT%H:%M:%S}"
