"""What similar jobs did, as known at one moment. Nothing here expires by the clock, so an old log stays useful."""

import math
from collections import deque
from itertools import islice
from typing import Any, NamedTuple

from hpcpower.domain.job import Job, Request
from hpcpower.predict.traits import BATCH, GROUPS, NUMBERS, GroupKey, group_keys, traits

MAX_ENTRIES = 150_000
REMEMBERED_JOBS = 3000
ABSENT = -1.0
FAST, SLOW = 0.3, 0.05  # how far one job moves an average
TOKEN_STEP = 0.3


class Power(NamedTuple):
    """A group's labels. Watts are logarithms; `above` and `below` lead from the average to the extremes."""

    jobs: float = 0
    recent: float = ABSENT
    usual: float = ABSENT
    spread: float = ABSENT
    by_node_hours: float = ABSENT
    above: float = ABSENT
    below: float = ABSENT
    node_s: float = 0
    end_s: float = 0


class Runtime(NamedTuple):
    runs: float = 0
    last_s: float = ABSENT
    before_s: float = ABSENT
    recent_s: float = ABSENT
    usual_s: float = ABSENT
    end_s: float = 0


_NO_POWER, _NO_RUNTIME, _NO_LOAD = Power(), Runtime(), (0, 0, 0)
POWER_COLUMNS = Power._fields[:7]
GROUP_COLUMNS = (*POWER_COLUMNS, *Runtime._fields[:5], "age", "waiting", "running", "elapsed")
# Each column of a row, as (the field or group that it comes from, the figure).
COLUMNS = (
    *((field, "asked") for field in NUMBERS),
    ("time in the queue", "asked"),
    ("name and request tokens", "tokens"),
    *((group, column) for group in GROUPS for column in GROUP_COLUMNS),
)
WAIT, TOKENS, FIRST_GROUP = range(len(NUMBERS), len(NUMBERS) + 3)


class Recent:
    def __init__(self) -> None:
        self.runtime: dict[GroupKey, Runtime] = {}
        self.load: dict[GroupKey, tuple[int, int, int]] = {}  # jobs waiting, jobs running, the sum of their starts
        self._newest_s = 0.0
        self.forget_power()

    def forget_power(self) -> None:
        self.power: dict[GroupKey, Power] = {}
        self.draw: dict[GroupKey, float] = {}  # log watts of the group's running jobs
        self.jobs: deque[Job] = deque(maxlen=REMEMBERED_JOBS)
        self.highest_node_w = 0.0
        self.has_min = self.has_max = False
        self._partitions: set[str] = set()
        self._most_node_gpus = -1.0
        self._token_weights: dict[str, float] = {}
        self._level = 0.0

    def knows_hardware(self, request: Request) -> bool:
        """Jobs with fewer GPUs say little about this one."""
        return request.gpus / request.nodes <= self._most_node_gpus

    def knows_partition(self, request: Request) -> bool:
        """A log without partitions speaks for all of them; a request without one is for the default."""
        partitions = self._partitions
        return "" in partitions or not request.partition or partitions.issuperset(request.partition.split(","))

    def row(self, request: Request, keys: tuple[GroupKey, ...], submit_s: float, now_s: float) -> list[float]:
        numbers, _, marks, _ = traits(request)
        row = [*numbers, max(now_s - submit_s, 0), self._by_tokens(marks) if self.jobs else ABSENT]
        powers, runtimes, loads, newest_s = self.power.get, self.runtime.get, self.load.get, self._newest_s
        for key in keys:
            runtime = runtimes(key, _NO_RUNTIME)
            waiting, running, starts_s = loads(key, _NO_LOAD)
            row += powers(key, _NO_POWER)[:7]
            row += runtime
            row[-1] = newest_s - runtime[5] if runtime[0] else ABSENT
            row += (waiting, running, now_s - starts_s / running if running else ABSENT)
        return row

    def move(self, request: Request, submit_s: int, waiting: int, running: int, start_s: int) -> None:
        """Adds to the counts of waiting and running jobs."""
        load = self.load
        for key in group_keys(request, submit_s):
            old = load.get(key, _NO_LOAD)
            new = load[key] = (old[0] + waiting, old[1] + running, old[2] + running * start_s)
            if not new[1]:
                self.draw.pop(key, None)
                if not new[0]:
                    del load[key]

    def measure(self, request: Request, submit_s: int, node_w: float) -> None:
        power = math.log(node_w)
        for key in group_keys(request, submit_s)[: BATCH + 2]:
            old = self.draw.get(key, power)
            self.draw[key] = old + FAST * (power - old)

    def finish(self, job: Job) -> None:
        keys = group_keys(job.request, job.key.submit_s)
        run_s, end_s = job.runtime_s or 0, job.end_s or 0
        self._newest_s = max(self._newest_s, end_s)
        runtimes = self.runtime
        for key in keys:
            runs, last_s, _, recent_s, usual_s, _ = runtimes.pop(key, _NO_RUNTIME)
            runs += 1
            share = 1 / runs
            recent_s += (run_s - recent_s) * (share if share > FAST else FAST)
            usual_s += (run_s - usual_s) * (share if share > SLOW else SLOW)
            runtimes[key] = _new(Runtime, (runs, run_s, last_s, recent_s, usual_s, end_s))
        _trim(runtimes)
        if job.label is not None:
            self._learn_power(job, keys, max(run_s, 1) * job.request.nodes, end_s)

    def _learn_power(self, job: Job, keys: tuple[GroupKey, ...], job_node_s: float, end_s: float) -> None:
        label, request = job.label, job.request
        assert label is not None
        power = math.log(label.avg_node_w)
        rise = math.log(max((label.max_node_w or 0) / label.avg_node_w, 1))
        fall = math.log(max(label.avg_node_w / max(label.min_node_w, 1), 1)) if label.min_node_w is not None else 0
        powers = self.power
        for key in keys:
            jobs, recent, usual, spread, heavy, above, below, node_s, _ = powers.pop(key, _NO_POWER)
            jobs += 1
            share = 1 / jobs
            slow = share if share > SLOW else SLOW
            spread += ((abs(power - recent) if jobs > 1 else 0) - spread) * slow
            recent += (power - recent) * (share if share > FAST else FAST)
            usual += (power - usual) * slow
            node_s = node_s * 0.99 + job_node_s
            heavy += (power - heavy) * job_node_s / node_s
            above += (rise - above) * slow
            below += (fall - below) * slow
            powers[key] = _new(Power, (jobs, recent, usual, spread, heavy, above, below, node_s, end_s))
        _trim(powers)
        self._learn_tokens(traits(request).marks, power)
        self.jobs.append(job)
        self.highest_node_w = max(self.highest_node_w, label.avg_node_w)
        self.has_min |= label.min_node_w is not None
        self.has_max |= label.max_node_w is not None
        self._partitions.add(request.partition)
        self._most_node_gpus = max(self._most_node_gpus, request.gpus / request.nodes)

    def _by_tokens(self, marks: tuple[str, ...]) -> float:
        return self._level + sum(filter(None, map(self._token_weights.get, marks)))

    def _learn_tokens(self, marks: tuple[str, ...], power: float) -> None:
        """One step of a linear model, which knows a new word after a single job."""
        if not self.jobs:
            self._level = power
        weights = self._token_weights
        step = TOKEN_STEP * (power - self._by_tokens(marks)) / len(marks)
        for mark in marks:
            weights[mark] = weights.pop(mark, 0.0) + step
        _trim(weights)


_new = tuple.__new__  # a third of the time that a named tuple's own constructor takes


def _trim(entries: dict[Any, Any]) -> None:
    """Entries are put back on every change, so the first are the stalest."""
    if len(entries) > MAX_ENTRIES:
        for key in list(islice(entries, MAX_ENTRIES // 100)):
            del entries[key]
