"""Finished runs from the server's accounting logs, one file a day, each line read once."""

import re
from datetime import UTC, datetime
from pathlib import Path

import structlog

from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.queue import Accounted
from hpcpower.formats.pbs_log import read_record

DAY_S = 86400

log = structlog.get_logger()


class LogFollower:
    """Nothing is saved: after a restart, the caller's interval says where to read again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._since_s = 0
        self._read: dict[str, tuple[int, int]] = {}  # by file: its inode, and the bytes taken
        self._runs: list[Accounted] = []

    def read(self, since_s: int, until_s: int) -> list[Accounted]:
        if since_s < self._since_s:
            self._read, self._runs = {}, []
        self._since_s = since_s
        # Files are named for the server's local date, which is within a day of UTC's.
        first, last = (f"{datetime.fromtimestamp(at_s, UTC):%Y%m%d}" for at_s in (since_s - DAY_S, until_s + DAY_S))
        try:
            names = sorted(path.name for path in self._folder.iterdir() if first <= path.name <= last)
            self._read = {name: self._read.get(name, (0, 0)) for name in names if re.fullmatch(r"\d{8}", name)}
            for name in self._read:
                self._follow(self._folder / name)
        except OSError as error:
            raise UnavailableError(
                f"cannot read {error.filename}: {error.strerror}; give the daemon's user access, as in docs/pbs.md"
            ) from error
        recent = {run.job.key: run for run in self._runs if (run.job.end_s or 0) >= since_s}
        self._runs = list(recent.values())
        return [run for run in self._runs if (run.job.end_s or 0) <= until_s]

    def _follow(self, path: Path) -> None:
        status, (inode, taken) = path.stat(), self._read[path.name]
        if status.st_ino != inode or status.st_size < taken:
            taken = 0
        with path.open("rb") as file:
            file.seek(taken)
            for line in file:
                if not line.endswith(b"\n"):  # still being written
                    break
                taken += len(line)
                self._take(line.decode(errors="replace"), path)
        self._read[path.name] = status.st_ino, taken

    def _take(self, line: str, path: Path) -> None:
        try:
            run = read_record(line)
        except ValueError as error:
            log.warning("unreadable accounting record", file=str(path), error=str(error))
            return
        if run and (run.job.end_s or 0) >= self._since_s:
            self._runs.append(Accounted(run.job, run.energy_j, run.note, may_have_shared=not run.attributed))
