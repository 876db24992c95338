"""Jobs from the accounting logs of OpenPBS, PBS Professional and Torque."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hpcpower.domain.job import MIN_PLAUSIBLE_NODE_W, Job, JobState, Label, LabelSource, RunKey, plausible_node_w
from hpcpower.formats import pbs_fields
from hpcpower.formats.files import InputFile
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.sharing import REPEAT, STILL_RUNNING_S, Occupancy
from hpcpower.formats.tally import IMPLAUSIBLE, NO_POWER, ZERO_LENGTH, BadRowError, Found, Tally, run_times

NOTE_RESOURCE = "hpcpower_note"
J_PER_KWH = 3.6e6
# The node hook's last figure is up to a period old; a mean over less of the run than this is no label.
MIN_COVERAGE = 0.8
# A quote that is never closed costs a search to the end of the record.
MAX_QUOTED_VALUES = 100

# The stamp is local time, and is not used: the records have their own, in seconds.
_RECORD = re.compile(r"\s*\d\d?/\d\d?/\d{4} [\d:.]+;(\w);([^;]*);(.*)")
_TIMES = re.compile(r" ctime=\d+ qtime=")
_END = re.compile(r" end=\d+(?: |$)")
# Quotes inside a value are not escaped, so the one that closes it is the one before the next key.
_FIELD = re.compile(r"""(?<!\S)([\w.-]+)=(?:(["'])(.*?)\2(?= [\w.-]+=|\s*$)|(\S*))""")
_ACCOUNT = re.compile(r' account="(.*)"(?= (?:project|jobname)=)')


class LoggedRun(NamedTuple):
    job: Job  # with the label that its energy gives, whoever else was on its nodes
    energy_j: float | None
    attributed: bool  # the energy is the job's own part, from collectors, and not that of its whole nodes
    note: str
    cpus: int
    unlabelled: str


def is_pbs_log(head: str, options: ReadOptions) -> bool:
    return any(map(_RECORD.match, head.splitlines()[:20]))


def _fields(text: str) -> dict[str, str]:
    """Users choose the text of some values, so each key counts only in the part of the record where PBS writes it."""
    if text.count('="') + text.count("='") > MAX_QUOTED_VALUES:
        raise BadRowError(f"over {MAX_QUOTED_VALUES} quoted values")
    times = list(_TIMES.finditer(text))
    if len(times) != 1 or len(ends := list(_END.finditer(text))) > 1:
        raise BadRowError("damaged or ambiguous record")
    head, tail = text[: times[0].start()], text[times[0].start() :]
    fields = {}
    if account := _ACCOUNT.search(head):
        head, fields["account"] = head[: account.start()] + head[account.end() :], account[1]
    for key, _, quoted, bare in _FIELD.findall(head):
        if key in ("user", "account", "project", "jobname", "queue"):
            fields.setdefault(key, quoted or bare)
    used_from = ends[0].start() - times[0].start() if ends else len(tail)
    for found in _FIELD.finditer(tail):
        if found.start() > used_from or not found[1].startswith("resources_used."):
            fields.setdefault(found[1], found[3] or found[4] or "")
    return fields


def read_record(line: str, kinds: str = "ER") -> LoggedRun | None:
    """The run that an E or R record ends, or that an S record starts; None for other records and for whole arrays."""
    if not (record := _RECORD.match(line)):
        if line.strip():
            raise BadRowError("not an accounting record")
        return None
    kind, logged_id, text = record.groups()
    # Torque's R records are empty.
    if kind not in kinds or "[]" in logged_id or (kind == "R" and " end=" not in text):
        return None
    fields, job_id = _fields(text), pbs_fields.job_id(logged_id)
    if kind == "R" and fields.get("session") == "0" and fields.get("Exit_status") in ("-1", "-2", "-3"):
        return None  # a launch that failed, and is tried again
    start_s = pbs_fields.whole(fields.get("start", "0")) or None
    end_s = start_s if kind == "S" else pbs_fields.whole(fields.get("end", "0")) or None
    submit_s, start_s, end_s = run_times(pbs_fields.whole(fields.get("ctime", "")), start_s, end_s)
    nodes = pbs_fields.hosts(fields.get("exec_host", ""))
    user, name, account = (fields.get(key, "") for key in ("user", "jobname", "account"))
    attempt = min(max(int(fields.get("run_count") or fields.get("start_count") or 1) - 1, 0), 10**6)
    job = Job(
        RunKey(job_id.server, job_id.name, submit_s, attempt),
        pbs_fields.request(fields, user, name, account, len(nodes)),
        JobState.RUNNING if kind == "S" else JobState.ENDED,
        start_s,
        end_s,
        node_list=",".join(nodes),
    )
    return _with_energy(job, fields)


def _with_energy(job: Job, fields: dict[str, str]) -> LoggedRun:
    def used(resource: str) -> float:
        return float(fields.get(f"resources_used.{resource}") or 0)

    node_s = (job.runtime_s or 0) * job.request.nodes
    # PBS counts energy in kWh, and Torque in joules.
    energy_j, why = used("energy") * J_PER_KWH or used("energy_used"), ""
    if attributed := "resources_used.hpcpower_joules" in fields:
        measured_s = used("hpcpower_seconds")
        why = "" if measured_s >= MIN_COVERAGE * node_s else "measured for only part of its run"
        energy_j = used("hpcpower_joules") * (node_s / measured_s if measured_s and not why else 1)
    why = NO_POWER if not energy_j else ZERO_LENGTH if not node_s else why
    if not why:
        node_w = energy_j / node_s
        # A job's part of a shared node may be less than any whole node draws.
        if plausible_node_w(node_w) or (attributed and 0 < node_w < MIN_PLAUSIBLE_NODE_W):
            job = job._replace(label=Label(node_w, source=LabelSource.ACCOUNTING))
        else:
            why = IMPLAUSIBLE
    note, cpus = fields.get(f"Resource_List.{NOTE_RESOURCE}", ""), pbs_fields.slots(fields.get("exec_host", ""))
    return LoggedRun(job, None if why else energy_j, attributed, note, cpus, why)


class PbsLogReader:
    """Reads the file twice, since a run's neighbours on its nodes may end after it."""

    format = "pbs"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._options = file, options
        self._passes = 0

    @property
    def progress(self) -> float:
        return (self._passes + self._file.progress) / 2

    def _runs(self, kinds: str, tally: Tally) -> Iterator[tuple[int, LoggedRun]]:
        for number, line in enumerate(self._file.lines("replace"), 1):
            try:
                if run := read_record(line, kinds):
                    yield number, run
            except ValueError as error:
                tally.skip(number, error)

    def _verdicts(self) -> dict[str, Iterator[str]]:
        """By server, one for each ended run."""
        servers: defaultdict[str, Occupancy] = defaultdict(Occupancy)
        running: dict[tuple[str, str], LoggedRun] = {}

        def add(run: LoggedRun, end_s: int) -> None:
            key, request, start_s = run.job.key, run.job.request, run.job.start_s or 0
            # With no job numbers to go by, a log is never taken to hold every job: it lacks those that outlast it.
            servers[key.cluster].add(
                *(hash((key, start_s)), 0, (key.submit_s, start_s, end_s), run.job.node_list),
                *((request.user, request.partition), min(run.cpus, 2**31) // request.nodes, request.exclusive),
            )

        for _, run in self._runs("SER", Tally()):
            running[run.job.key[:2]] = run
            if run.job.state is JobState.ENDED:
                add(running.pop(run.job.key[:2]), run.job.end_s or 0)
        for run in running.values():
            add(run, STILL_RUNNING_S)
        return {name: iter(each.verdicts(self._options.all_jobs)) for name, each in servers.items()}

    def read(self, tally: Tally) -> Iterator[Found]:
        self._passes = 0
        verdicts = self._verdicts()
        self._passes = 1
        for number, run in self._runs("ER", tally):
            # Today's log may have grown since the first pass.
            job, sharing = run.job, next(verdicts.get(run.job.key.cluster, iter(())), None)
            if sharing is None:
                break
            if sharing == REPEAT:
                tally.skip(number, BadRowError(REPEAT))
                continue
            why = run.unlabelled or ("" if run.attributed else sharing)
            key = job.key._replace(cluster=self._options.cluster or job.key.cluster)
            yield job._replace(key=key, label=None if why else job.label), why
