"""The whole queue, from one call of qstat."""

import re
from collections.abc import Collection, Mapping

import structlog

from hpcpower.domain.job import Job, JobState, Request, RunKey, clean_text
from hpcpower.domain.queue import QueuedJob
from hpcpower.domain.site import Site
from hpcpower.domain.submission import Ask, resolve
from hpcpower.formats import pbs_fields
from hpcpower.formats.pbs_log import NOTE_RESOURCE
from hpcpower.schedulers.commands import Runner
from hpcpower.schedulers.pbs.text import fields, is_reservation, records, time_s

# B is an array that has begun. Any state not listed, also one that a later PBS adds, may draw power.
_STATES = dict.fromkeys("QHWTB", JobState.PENDING) | dict.fromkeys("SU", JobState.SUSPENDED)
_GONE = ("F", "X", "M")
_SUBJOB = re.compile(r"\d+\[\d")
_IDLE_SUBJOB = frozenset(f"job_state={state}" for state in "QHWTXF")
_CHANGING = ("resources_used.", "mtime=", "eligible_time=", "estimated.", "Variable_List=")

log = structlog.get_logger()


class QueueReader:
    """Parses only the records that have changed since the last call."""

    def __init__(self, run: Runner, licences: Collection[str]) -> None:
        self._run, self._licences = run, licences
        self._site = Site()
        self._parsed: dict[int, QueuedJob | None] = {}

    def read(self, site: Site, funded: Collection[str]) -> list[QueuedJob]:
        """`funded` are the queues of the reservations that have watts of their own."""
        before = self._parsed if site == self._site else {}
        parsed: dict[int, QueuedJob | None] = {}
        for address, cells in records(self._run, ["qstat", "-f", "-t"], "Job Id: "):
            # A subjob that has yet to start is part of its array's record.
            if _SUBJOB.match(address) and not _IDLE_SUBJOB.isdisjoint(cells):
                continue
            steady = [cell for cell in cells if not cell.startswith(_CHANGING)]
            key = hash((address, *steady, *funded))
            try:
                parsed[key] = before[key] if key in before else self._queued(address, fields(steady), site, funded)
            except (KeyError, ValueError) as error:
                log.warning("unreadable record of qstat", job=clean_text(address), error=repr(error))
        self._site, self._parsed = site, parsed
        return [queued for queued in parsed.values() if queued]

    def _queued(self, address: str, shown: Mapping[str, str], site: Site, funded: Collection[str]) -> QueuedJob | None:
        job_id, letter, queue = pbs_fields.job_id(address), shown["job_state"], shown["queue"]
        tasks = _waiting_tasks(shown) if job_id.name.endswith("_[]") else 1
        if letter in _GONE or not tasks:
            return None
        state = _STATES.get(letter, JobState.RUNNING)
        waits, runs = state is JobState.PENDING, int(shown.get("run_count", 0))
        nodes = () if waits else pbs_fields.hosts(shown.get("exec_host", ""))
        submit_s = time_s(shown["ctime"])
        job = Job(
            RunKey(job_id.server, job_id.name, submit_s, runs if waits else max(runs - 1, 0)),
            _request(shown, len(nodes), site),
            state,
            start_s=None if waits else time_s(shown.get("stime") or shown["qtime"]),
            node_list=",".join(nodes),
        )
        # The server counts neither a suspended job, nor one in a reservation that asked for no watts.
        counted = state is not JobState.SUSPENDED and (not is_reservation(queue) or queue in funded)
        held = {name: int(shown.get(f"Resource_List.{name}", 0)) for name in self._licences if counted}
        reason = clean_text(shown.get("comment", "")) if waits else ""
        return QueuedJob(
            job,
            node_job_id=f"{job_id.name}-{job.key.attempt + 1}",
            partitions=(queue,),
            address=address,
            comment=shown.get(f"Resource_List.{NOTE_RESOURCE}", ""),
            licences={name: watts for name, watts in held.items() if watts},
            can_carry=counted or not waits,
            fixed=not waits,
            tasks=tasks,
            allocated_cpus=0 if waits else job.request.cpus or 0,
            nodes=nodes,
            priority=int(shown.get("Priority", 0)),
            reason=reason,
            waits_for_watts=any(re.search(rf"resource: {re.escape(name)}\b", reason) for name in self._licences),
            eligible=letter not in "HWT",
            after=_after(shown.get("depend", "")),
        )


def _waiting_tasks(shown: Mapping[str, str]) -> int:
    spans = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", shown.get("array_indices_remaining", ""))
    return sum(len(range(int(first), int(last or first) + 1, int(step or 1))) for first, last, step in spans)


def _after(depend: str) -> tuple[str, ...]:
    kinds = (each.split(":") for each in depend.split(",") if each.startswith("after"))
    return tuple(
        found[0].replace("[]", "_[]") for _, *ids in kinds for i in ids if (found := re.match(r"\d+(\[\])?", i))
    )


def _request(shown: Mapping[str, str], nodes: int, site: Site) -> Request:
    user = shown.get("euser") or shown["Job_Owner"].partition("@")[0]
    name, account = (shown.get(key, "").replace("\\\\", "\\") for key in ("Job_Name", "Account_Name"))
    request, place = pbs_fields.request(shown, user, name, account, nodes), shown.get("Resource_List.place", "")
    if not nodes and request.nodes > 1 and "scatter" not in place:
        # Chunks share nodes. This is what the daemon makes of the hook's request.
        ask = Ask(partition=request.partition, min_cpus=request.cpus or 0, gpus_per_job=request.gpus)
        request = request._replace(nodes=1 if "pack" in place else resolve(ask, site)[0].nodes)
    return request._replace(exclusive=request.exclusive or site.partition(request.partition).exclusive)
