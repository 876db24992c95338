"""The Standard Workload Format of the Parallel Workloads Archive: 18 numbers a job, -1 for unknown, no power."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

from hpcpower.domain.job import Job, JobState, Request, RunKey, normalise_request
from hpcpower.formats.files import InputFile
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.tally import NO_POWER, NOT_STARTED, BadRowError, Found, Tally, checked_id, run_times

FIELD_COUNT = 18
_CANCELLED = "5"
# Pieces of a preempted job, which also has a line for the whole.
_PARTS = {"2", "3", "4"}


def is_swf(head: str) -> bool:
    first = next((line for line in head.splitlines() if line.strip() and not line.lstrip().startswith(";")), "")
    return len(first.split()) == FIELD_COUNT and not re.search(r"[^\d\s.\-]", first)


class SwfReader:
    format = "swf"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file = file
        self._cluster = options.cluster or ""
        header = {name.lower(): int(n) for name, n in re.findall(r"(?m)^ *; *(\w+): *(\d{1,10})\b", file.head())}
        self._origin_s = header.get("unixstarttime", 0)
        processors, nodes = header.get("maxprocs"), header.get("maxnodes")
        self._cpus_per_node = max(processors / nodes, 1) if processors and nodes else 1
        self._request = lru_cache(maxsize=8192)(self._parse_request)

    @property
    def progress(self) -> float:
        return self._file.progress

    def read(self, tally: Tally) -> Iterator[Found]:
        for line, text in enumerate(self._file.lines("replace"), 1):
            fields = text.split()
            if not fields or fields[0].startswith(";"):
                continue
            try:
                if len(fields) != FIELD_COUNT:
                    raise BadRowError("wrong number of columns", f"{len(fields)} for {FIELD_COUNT}")
                if fields[10] not in _PARTS:
                    yield self._job(fields), NO_POWER
            except (ValueError, OverflowError) as error:
                tally.skip(line, error if isinstance(error, ValueError) else ValueError(error))

    def _job(self, fields: list[str]) -> Job:
        submit_s, wait_s, runtime_s = (int(float(field)) for field in fields[1:4])
        if submit_s < 0 or runtime_s < 0 or (fields[10] == _CANCELLED and runtime_s == 0):
            raise BadRowError(NOT_STARTED)
        submit_s += self._origin_s
        start_s = submit_s + max(wait_s, 0)
        submit_s, start_s, end_s = run_times(submit_s, start_s, start_s + runtime_s)
        request = self._request(fields[4], *fields[7:10], *fields[11:16])
        return Job(RunKey(self._cluster, checked_id(fields[0]), submit_s), request, JobState.ENDED, start_s, end_s)

    def _parse_request(self, *fields: str) -> Request:
        given, asked, limit_s, kb_per_cpu = map(float, fields[:4])
        user, group, program, queue, partition = ("" if field == "-1" else field for field in fields[4:])
        cpus = asked if asked > 0 else max(given, 0)
        return normalise_request(
            user=user,
            account=group,
            partition=partition,
            qos=queue,
            name=program,
            nodes=math.ceil((given if given > 0 else cpus) / self._cpus_per_node),
            cpus=cpus,
            mem_mb=kb_per_cpu * cpus / 1024,
            time_limit_s=limit_s,
        )
