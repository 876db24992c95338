"""PBS's spellings of ids, hosts and resources, which qstat and the accounting log share."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hpcpower.domain.job import Request, normalise_request

# 12.server, 12[3].server and 12[].server; Torque 2 wrote 12-3.server.
_JOB_ID = re.compile(r"(\d{1,18})(?:\[(\d{0,18})\]|-(\d{1,18}))?(?:\.([\w-]{1,64})[\w.@:-]*)?", re.ASCII)
_SIZE = re.compile(r"(\d{1,20})([kmgtp]?)([bw]?)")
_DURATION = re.compile(r"(\d{1,10}(?::\d{1,10}){0,3})(?:\.\d*)?")
_HOST = re.compile(r"[\w-]{1,255}", re.ASCII)
_NO_PROJECT = "_pbs_project_default"


class JobId(NamedTuple):
    server: str
    name: str  # as in a RunKey: 12, 12_3, or 12_[] for an array as a whole


def job_id(text: str) -> JobId:
    if not (found := _JOB_ID.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a PBS job id")
    number, index, old_index, server = found.groups()
    index = old_index if index is None else index or "[]"
    return JobId(server or "", f"{number}_{index}" if index else number)


def whole(text: str) -> int:
    if len(text) > 18 or not text.isdecimal():
        raise ValueError(f"{text[:40]!r} is not a whole number of at most 18 digits")
    return int(text)


def megabytes(text: str) -> float:
    if not (found := _SIZE.fullmatch(text.lower() or "0")):
        raise ValueError(f"{text[:40]!r} is not an amount of memory")
    return int(found[1]) * 1024.0 ** (" kmgtp".index(found[2] or " ") - 2) * (8 if found[3] == "w" else 1)


def duration_s(text: str) -> int:
    """`[[[days:]hours:]minutes:]seconds`."""
    if not (found := _DURATION.fullmatch(text or "0")):
        raise ValueError(f"{text[:40]!r} is not a duration")
    return sum(int(part) * unit for part, unit in zip(found[1].split(":")[::-1], (1, 60, 3600, 86400), strict=False))


def hosts(exec_host: str) -> tuple[str, ...]:
    """The short names in `n1/0*2+n1/1*2+n2.example.org/0-3`, each once."""
    return tuple(dict.fromkeys(found[0] for part in exec_host.split("+") if (found := _HOST.match(part))))


def slots(exec_host: str) -> int:
    """The CPUs in an exec_host: `n1/0*2` in PBS, `n1/0-1,4` in Torque."""
    spans = (span for part in exec_host.split("+") for span in part.partition("/")[2].split(","))
    found = (re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})|\*(\d{1,9}))?", span) for span in spans)
    return sum(int(each[3] or int(each[2] or each[1]) - int(each[1]) + 1) for each in found if each)


def _chunks(text: str) -> list[tuple[int, dict[str, str]]]:
    chunks = [chunk.split(":") for chunk in text.partition("#")[0].split("+") if chunk]
    return [
        (whole(words[0]) if words[0].isdecimal() else 1, dict(word.split("=", 1) for word in words if "=" in word))
        for words in chunks
    ]


def request(fields: Mapping[str, str], user: str, name: str, account: str, nodes: int) -> Request:
    """With `nodes` 0, the job has none yet and each chunk counts as one."""

    def asked(resource: str) -> str:
        return fields.get(f"Resource_List.{resource}", "")

    def total(resource: str, default: str = "0") -> int:
        return sum(count * whole(each.get(resource) or default) for count, each in chunks)

    chunks = _chunks(asked("select") or asked("nodes"))
    if asked("select"):
        cpus = whole(asked("ncpus")) if asked("ncpus") else total("ncpus", "1")
        gpus = whole(asked("ngpus")) if asked("ngpus") else total("ngpus")
    else:  # Torque
        cpus = total("ppn", "1") or whole(asked("procs") or asked("ncpus") or "0") or slots(fields.get("exec_host", ""))
        gpus = total("gpus") or whole(asked("gpus") or asked("ngpus") or "0")
    project = fields.get("project", _NO_PROJECT)
    return normalise_request(
        user=user,
        account=account or ("" if project == _NO_PROJECT else project),
        partition=fields.get("queue", ""),
        name=name,
        nodes=nodes or sum(count for count, _ in chunks),
        cpus=cpus,
        gpus=gpus,
        mem_mb=round(megabytes(asked("mem")) or megabytes(asked("pmem")) * cpus),
        time_limit_s=duration_s(asked("walltime")),
        exclusive="excl" in asked("place")
        or "#excl" in asked("nodes")
        or asked("naccesspolicy").lower() == "singlejob",
    )
