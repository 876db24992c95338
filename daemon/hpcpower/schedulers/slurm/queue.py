"""The whole queue, from one call of squeue."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import structlog

from hpcpower.domain.job import Job, JobState, Request, RunKey, clean_text
from hpcpower.domain.queue import Holder, Queue, QueuedJob
from hpcpower.domain.site import Site
from hpcpower.domain.submission import Ask, resolve
from hpcpower.formats.slurm_fields import duration_s, expand_nodes, gpu_count, tres
from hpcpower.schedulers.commands import Runner
from hpcpower.schedulers.slurm.text import WHOLE_NODES, number, read_licences, table, value

HOLDER_NAME = "hpcpower-holder"

_FIELDS = (
    "JobID JobArrayID ArrayTaskID HetJobID HetJobOffset State SubmitTime StartTime EndTime UserName UserID Account "
    "Partition QOS Name NumNodes MaxNodes NumCPUs NumTasks tres-alloc tres-per-node tres-per-job tres-per-task "
    "tres-per-socket TimeLimit OverSubscribe Licenses NodeList Dependency"
)
_ENDED = frozenset(
    [
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "COMPLETING",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "REVOKED",
        "STAGE_OUT",
        "TIMEOUT",
    ]
)
_WAITING = frozenset(
    ["EXPEDITING", "PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"]
)
_NOT_ELIGIBLE = ("JobHeld", "Dependency", "BeginTime", "JobArrayTaskLimit")

log = structlog.get_logger()


# The cells of a Row, then the priority and the reason: those change all the time, and so stay out of the key by which
# a parsed row is remembered.
Rows = Callable[[Site], Iterable[Sequence[str]]]


class Row(NamedTuple):
    raw_id: str
    job_id: str
    tasks: str
    het_id: str
    het_offset: str
    state: str
    submit: str
    start: str
    end: str
    user: str
    uid: str
    account: str
    partition: str
    qos: str
    name: str
    nodes: str
    max_nodes: str
    cpus: str
    task_count: str
    tres: str
    per_node: str
    per_job: str
    per_task: str
    per_socket: str
    limit: str
    sharing: str
    licences: str
    node_list: str
    dependency: str
    comment: str


def squeue_rows(run: Runner, note_field: str) -> Rows:
    fields = (*_FIELDS.split(), note_field, "PriorityLong", "Reason")
    argv, at = ["squeue", "--all", "--local", "--states=all"], fields.index("OverSubscribe")

    def rows(site: Site) -> Iterable[Sequence[str]]:
        if site.version < "26.05":
            return table(run, argv, fields)
        # From 26.05 OverSubscribe is NO for ordinary jobs too. A Row keeps the older meaning: NO is whole nodes.
        shown = table(run, argv, (*fields[:at], "Exclusive", *fields[at + 1 :]))
        return ((*cells[:at], "NO" if cells[at] in WHOLE_NODES else "OK", *cells[at + 1 :]) for cells in shown)

    return rows


class QueueReader:
    """Parses only the rows that have changed since the last call."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._site = Site()
        self._parsed: dict[str, QueuedJob] = {}

    def read(self, site: Site) -> Queue:
        before = self._parsed if site == self._site else {}
        parsed: dict[str, QueuedJob] = {}
        holders = []
        for cells in self._rows(site):
            line = "\0".join(cells[:-2])
            try:
                queued = before.get(line)
                if queued is None:
                    row = Row(*cells[:-2])
                    if row.name == HOLDER_NAME and number(row.uid) in site.admin_uids:
                        if row.state not in _ENDED:
                            holders.append(Holder(row.raw_id, row.state == "RUNNING", read_licences(row.licences)))
                        continue
                    queued = _queued(row, site)
            except (TypeError, ValueError) as error:
                log.warning("unreadable row of squeue", job=clean_text(cells[0]), error=str(error))
                continue
            parsed[line] = _ranked(queued, number(cells[-2]), cells[-1])
        self._site, self._parsed = site, parsed
        return Queue(list(parsed.values()), holders)


def _ranked(queued: QueuedJob, priority: int, reason: str) -> QueuedJob:
    reason = "" if reason == "None" else clean_text(reason)
    if (queued.priority, queued.reason) == (priority, reason):
        return queued
    eligible = priority > 0 and not reason.startswith(_NOT_ELIGIBLE)
    return queued._replace(priority=priority, reason=reason, eligible=eligible, waits_for_watts=reason == "Licenses")


def _state(row: Row) -> JobState:
    # A requeued job shows as COMPLETING under its next run's submit time.
    if row.state in _WAITING or (row.state == "COMPLETING" and not 0 < number(row.submit) <= number(row.start)):
        return JobState.PENDING
    if row.state in _ENDED:
        return JobState.ENDED
    # Any other state, also one that a later Slurm adds, may draw power.
    return JobState.SUSPENDED if row.state == "SUSPENDED" else JobState.RUNNING


def _queued(row: Row, site: Site) -> QueuedJob:
    state = _state(row)
    ran = state is not JobState.PENDING and bool(value(row.node_list))
    job_id, address, tasks = row.job_id, row.job_id, 1
    if "[" in job_id:
        array_id = job_id.partition("_")[0]
        spans, tasks = _task_spans(row.tasks)
        # Naming every waiting task updates their one record; naming fewer would split it.
        job_id, address = f"{array_id}_[]", f"{array_id}_[{spans}]"
    job = Job(
        RunKey(site.cluster, job_id, int(row.submit)),
        _request(row, site, ran),
        state,
        start_s=number(row.start) if ran else None,
        end_s=number(row.end) or int(row.submit) if state is JobState.ENDED else None,
        node_list=row.node_list if ran else "",
    )
    licences = read_licences(row.licences)
    return QueuedJob(
        job,
        node_job_id=row.raw_id,
        partitions=tuple(row.partition.split(",")),
        address=address,
        comment=value(row.comment),
        licences=licences,
        can_carry="|" not in row.licences and "(" not in value(row.licences),
        # Slurm 25.11 stops holding a waiting job to a hierarchical resource once its licences have been changed.
        fixed=state is JobState.SUSPENDED
        or (state is JobState.PENDING and not site.layers.keys().isdisjoint(licences)),
        leader_id=f"{row.het_id}+0" if number(row.het_offset) else "",
        tasks=tasks,
        allocated_cpus=number(row.cpus) if ran else 0,
        nodes=expand_nodes(job.node_list),
        priority=-1,
        after=tuple(each.replace("_*", "_[]") for each in re.findall(r":(\d+(?:_[\d*]+)?)", row.dependency)),
    )


def _task_spans(shown: str) -> tuple[str, int]:
    """squeue prints steps and a throttle, as in 5-19:2%4, but scontrol takes neither."""
    spans: list[str] = []
    count = 0
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", shown.partition("%")[0]):
        tasks = range(int(first), int(last or first) + 1, int(step or 1))
        spans += list(map(str, tasks)) if step else [f"{first}-{last}" if last else first]
        count += len(tasks)
    return ",".join(spans), count


def _request(row: Row, site: Site, ran: bool) -> Request:
    amounts, nodes = tres(row.tres), number(row.nodes) or 1
    ask = Ask(
        user=row.user,
        account=value(row.account),
        partition=row.partition,
        qos=value(row.qos),
        name=row.name.encode(errors="surrogateescape").decode(errors="replace"),
        min_nodes=nodes,
        max_nodes=nodes if ran else number(row.max_nodes),
        tasks=number(row.task_count),
        min_cpus=number(row.cpus),
        gpus_per_job=gpu_count(row.tres if ran else "") or gpu_count(row.per_job),
        gpus_per_node=gpu_count(row.per_node),
        gpus_per_task=gpu_count(row.per_task),
        gpus_per_socket=gpu_count(row.per_socket),
        mem_per_node_mb=round(amounts.get("mem", 0) / (amounts.get("node") or nodes)),
        time_limit_s=duration_s(row.limit) or 0,
        exclusive=row.sharing == "NO",
    )
    return max(resolve(ask, site), key=lambda request: (site.partition(request.partition).gpus, request.nodes))
