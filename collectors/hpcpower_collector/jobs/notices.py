"""What prolog and epilog, or the PBS hook, leave: ID.start while a job is here, and ID.end when it has gone."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from hpcpower_collector.errors import CollectorError
from hpcpower_collector.system import names_in, text_or_empty

_NAME = re.compile(r"([0-9]{1,12}(?:_[0-9]{1,10})?(?:-[0-9]{1,10})?)\.(start|end)")  # PBS adds an index and a run


class Notice(NamedTuple):
    started_s: float | None = None  # uptime
    ended_s: float | None = None
    cpus: int | None = None
    gpus: tuple[str, ...] = ()  # UUIDs, or Slurm's numbers for this node's GPUs
    cgroup: str = ""  # its name, where that is not the job's id


def parse_notice(text: str) -> Notice:
    values = {key: value for key, _, value in (line.partition("=") for line in text.splitlines())}
    started_s, ended_s = (
        float(values[key]) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", values.get(key, "")) else None
        for key in ("started", "ended")
    )
    # "4(x2),8" covers all the job's nodes, so it tells about this one only where they are alike.
    counts = set(re.findall(r"(?:^|,)([1-9][0-9]{0,5})", values.get("cpus", "")))
    # Numbers in CUDA_VISIBLE_DEVICES may count from the job's first GPU; only UUIDs there can be trusted.
    uuids = re.findall(r"(?:GPU|MIG)-[^,]+", values.get("visible", ""))
    gpus = tuple(uuids or filter(None, values.get("gpus", "").split(",")))
    cpus = int(counts.pop()) if len(counts) == 1 else None
    return Notice(started_s, ended_s, cpus, gpus, values.get("sluid") or values.get("cgroup", ""))


class Notices:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: set[str] = set()
        self.started: dict[str, Notice] = {}

    def refresh(self) -> dict[str, Notice]:
        """Updates `started`, and returns the jobs that have ended since the last call."""
        names = set(names_in(self._folder))
        if names == self._names:
            return {}
        known, ended = self.started, {}
        self.started = {}
        # Ends come first: a start notice beside one belongs to the job's next run.
        for match in sorted(filter(None, map(_NAME.fullmatch, names)), key=lambda match: match[2]):
            job_id, path = match[1], self._folder / match[0]
            if match[2] == "end":
                ended[job_id] = parse_notice(text_or_empty(path))
                known.pop(job_id, None)
                path.unlink(missing_ok=True)
                names.remove(match[0])
            else:
                self.started[job_id] = known.get(job_id) or parse_notice(text_or_empty(path))
        self._names = names
        return ended


def private_folder(parent: Path, node: str) -> Path:
    """Makes parent/node, and makes sure that no other user could have put anything in it."""
    folder = parent / node
    for path in (parent, folder):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
            raise CollectorError(f"other users can write to {path}; give it to root, with mode 700")
    return folder
