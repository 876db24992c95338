"""Jobs from `sacct --json` or slurmrestd, from Slurm 22.05 on, decoded one job at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import normalise_request
from hpcpower.formats import slurm_fields
from hpcpower.formats.accounting import AccountingReader, Run, asks_exclusive, measured_j, times_in_state, with_step
from hpcpower.formats.cells import LAST_TIME_S
from hpcpower.formats.files import InputFile
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.tally import BadRowError, Tally

CHUNK_CHARS = 1 << 20
MAX_RECORD_CHARS = 1 << 27
_NO_VAL = 2**32 - 2
_TOKEN = re.compile(r"[^\s,:]")
_ADVICE = "Make it with: sacct -a -D -S now-90days --json"


def is_sacct_json(head: str, options: ReadOptions) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', head))


def json_reader(file: InputFile, options: ReadOptions) -> AccountingReader:
    def runs(tally: Tally) -> Iterator[Run]:
        with file.text("replace") as text:
            try:
                for number, record in enumerate(_Stream(text).jobs(), 1):
                    if isinstance(record, dict) and "job_state" in record:
                        raise InputError(f"{file.path} is from squeue, which has no history. {_ADVICE}")
                    try:
                        yield _run(number, record)
                    except ValueError as error:
                        tally.skip(number, error)
                    except (KeyError, TypeError, AttributeError, IndexError, OverflowError) as error:
                        tally.skip(number, BadRowError("not a job record of sacct", f"{error!r}"[:80]))
            except (ValueError, RecursionError) as error:
                reason = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise InputError(f"{file.path} is not sacct's JSON, or is cut short: {reason}. {_ADVICE}") from error

    return AccountingReader("sacct-json", file, options, runs)


class _Stream:
    """A year's dump is gigabytes, and the standard decoder takes only whole values."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._buffer, self._at = text, "", 0
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def jobs(self) -> Iterator[Any]:
        """From one or more documents laid end to end, or from a bare list."""
        while token := self._peek():
            if token == "[":
                yield from self._items()
                continue
            self._take("{")
            found = False
            while self._peek() != "}":
                if self._value() == "jobs":
                    found = True
                    yield from self._items()
                else:
                    self._value()
            self._take("}")
            if not found:
                raise ValueError('it has no "jobs" list')

    def _items(self) -> Iterator[Any]:
        self._take("[")
        while self._peek() != "]":
            yield self._value()
        self._take("]")

    def _take(self, token: str) -> None:
        if self._peek() != token:
            raise ValueError(f"expected {token}")
        self._at += 1

    def _peek(self) -> str:
        while not (found := _TOKEN.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._refill():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._at = self._decode(self._buffer, self._at)
            except json.JSONDecodeError:
                if len(self._buffer) - self._at >= MAX_RECORD_CHARS:
                    raise ValueError(f"a record is damaged or has over {MAX_RECORD_CHARS:,} characters") from None
                if not self._refill():
                    raise
            else:
                return value

    def _refill(self) -> bool:
        held = len(self._buffer) - self._at
        more = self._text.read(max(CHUNK_CHARS, min(held, MAX_RECORD_CHARS - held)))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _number(value: Any) -> int | None:
    """A plain number in 22.05, {set, infinite, number} later."""
    if isinstance(value, dict):
        value = value["number"] if value.get("set") and not value.get("infinite") else None
    return None if value is None or not 0 <= int(value) < 2**64 or int(value) in (_NO_VAL, _NO_VAL + 1) else int(value)


def _time_s(value: Any) -> int | None:
    time_s = _number(value)
    return time_s if time_s and time_s < LAST_TIME_S else None


def _tres(entries: Any) -> dict[str, int]:
    named = (("/".join(filter(None, (entry["type"], entry.get("name")))), entry["count"]) for entry in entries or ())
    return {name: _number(count) or 0 for name, count in named}


def _gpus(tres: dict[str, int]) -> int:
    return slurm_fields.gpu_count(",".join(f"{name}={count}" for name, count in tres.items() if "gpu" in name))


def _job_id(job: dict[str, Any]) -> str:
    array, het = job.get("array") or {}, job.get("het") or {}
    if (parent := _number(array.get("job_id"))) and (task := _number(array.get("task_id"))) is not None:
        return f"{parent}_{task}"
    if leader := _number(het.get("job_id")):
        return f"{leader}+{_number(het.get('job_offset')) or 0}"
    return str(int(job["job_id"]))


def _run(number: int, job: dict[str, Any]) -> Run:
    def text(name: str) -> str:
        # JSON can spell half a surrogate pair, which no store accepts.
        return str(job.get(name) or "").encode(errors="replace").decode()

    time, tres, state = job["time"], job.get("tres") or {}, job["state"]["current"]
    asked, given = _tres(tres.get("requested")), _tres(tres.get("allocated"))
    request = normalise_request(
        user=text("user"),
        account=text("account"),
        partition=text("partition"),
        qos=text("qos"),
        name=text("name"),
        nodes=given.get("node") or _number(job.get("allocation_nodes")),
        cpus=asked.get("cpu") or given.get("cpu"),
        gpus=_gpus(asked) or _gpus(given),
        mem_mb=asked.get("mem") or given.get("mem"),
        time_limit_s=60 * (_number(time.get("limit")) or 0),
        exclusive=asks_exclusive(text("submit_line")),
    )
    start_s = None if text("nodes") == "None assigned" else _time_s(time["start"])
    # From 23.02 the state is a list, with flags after it; a requeued run is PENDING with the flag REQUEUED.
    states = [state] if isinstance(state, str) else state
    start_s, end_s = times_in_state("REQUEUED" if "REQUEUED" in states else states[0], start_s, _time_s(time["end"]))
    run = Run(
        *(number, text("cluster"), _job_id(job), _time_s(time["submission"]), start_s, end_s, tuple(request)),
        *(text("nodes"), measured_j(given.get("energy")), _number(time.get("elapsed")), _number(time.get("suspended"))),
        *(int(job["job_id"]) % 2**32, given.get("cpu", 0), ()),
    )
    for step in job.get("steps") or ():
        if not run.energy_j:
            energy_j = measured_j(_number(step.get("statistics", {}).get("energy", {}).get("consumed")))
            run = with_step(run, _number(step["nodes"]["count"]), _number(step["time"]["elapsed"]), energy_j)
    return run
