"""The shapes of text that PBS's commands print. Their JSON changes values, and before 2026 is often invalid."""

import re
import secrets
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from hpcpower.domain.errors import UnavailableError
from hpcpower.schedulers.commands import Runner

DEFAULT_CONF = Path("/etc/pbs.conf")
_RESERVATION_QUEUE = re.compile(r"[RSM]\d+")


def read_conf(path: Path) -> dict[str, str]:
    try:
        conf = dict(re.findall(r"""^\s*(\w+)=["']?([^\s"']*)""", path.read_text(errors="replace"), re.MULTILINE))
    except OSError as error:
        raise UnavailableError(f"cannot read {path}: {error.strerror}; set scheduler.pbs_conf") from error
    if missing := [key for key in ("PBS_EXEC", "PBS_HOME") if not conf.get(key)]:
        raise UnavailableError(f"{path} does not set {missing[0]}; set scheduler.pbs_conf to the server's pbs.conf")
    return conf


def records(run: Runner, argv: Sequence[str], opening: str) -> Iterator[tuple[str, list[str]]]:
    """The name and the `key=value` cells of each record, split at a mark that no user can have typed."""
    mark = f"<{secrets.token_hex(5)}>"
    for line in run([*argv, "-Fdsv", f"-D{mark}"]).split("\n"):
        if line.startswith(opening):
            name, *cells = line.removeprefix(opening).split(mark)
            yield name, cells


def fields(cells: Sequence[str]) -> dict[str, str]:
    return {key: value for key, _, value in (cell.partition("=") for cell in cells)}


def time_s(text: str) -> int:
    """The commands are run in UTC."""
    return int(datetime.strptime(text, "%a %b %d %H:%M:%S %Y").replace(tzinfo=UTC).timestamp())


def is_reservation(queue: str) -> bool:
    return bool(_RESERVATION_QUEUE.fullmatch(queue))
