"""What similar jobs did, as known at one moment. Nothing here expires by the clock, so an old log stays useful."""

import math
from collections import deque
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

from hpcpower.domain.job import Job, LabelSource, Request
from hpcpower.learning.linear import OnlineLinear
from hpcpower.predict.traits import (
    GROUPS,
    NUMBERS,
    SAME_NAME,
    SIMILAR_NAME,
    SIZE,
    USER,
    USER_AND_SIZE,
    GroupKey,
    group_keys,
    traits,
)

MAX_ENTRIES = 150_000
REMEMBERED_JOBS = 3000
ABSENT = -1.0
NEWCOMER_JOBS = 10
POOLED_JOBS = 30  # a noisy group of this many counts as much as the broader one
WIDE_SPREAD = 0.1  # of log watts; assumed of a group until its jobs show less
FAST, SLOW, LASTING = 0.3, 0.05, 0.001  # how far one job moves an average
FEW_RUNS, MANY_RUNS = 15, 100


class Power(NamedTuple):
    """A group's labels. Watts are logarithms; `above` and `below` lead from the average to the extremes."""

    jobs: float = 0
    recent: float = ABSENT
    usual: float = ABSENT
    lasting: float = ABSENT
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
    median_s: float = ABSENT  # of the last FEW_RUNS
    lasting_s: float = ABSENT  # the median of the last MANY_RUNS
    end_s: float = 0


_NO_POWER, _NO_RUNTIME, _NO_LOAD = Power(), Runtime(), (0, 0, 0)
# Failed jobs and a few long ones drag a mean about. The groups of one batch are too short-lived to need a median.
_WITH_MEDIANS = (SAME_NAME, USER_AND_SIZE, USER)
POWER_COLUMNS = Power._fields[:8]
GROUP_COLUMNS = (*POWER_COLUMNS, *Runtime._fields[:-1], "age", "waiting", "running", "elapsed")
# Each column of a row, as (the field or group that it comes from, the figure).
COLUMNS = (
    *((field, "asked") for field in NUMBERS),
    ("time in the queue", "wait"),
    ("name and request tokens", "tokens"),
    ("name and request tokens", "tokens above"),
    ("name and request tokens", "tokens below"),
    *((group, column) for group in GROUPS for column in GROUP_COLUMNS),
)
WAIT, TOKENS, TOKENS_ABOVE, TOKENS_BELOW, FIRST_GROUP = range(len(NUMBERS), len(NUMBERS) + 5)


class Recent:
    def __init__(self) -> None:
        self.runtime: dict[GroupKey, Runtime] = {}
        self._runs_s: dict[GroupKey, tuple[int, ...]] = {}
        self.load: dict[GroupKey, tuple[int, int, int]] = {}  # jobs waiting, jobs running, the sum of their starts
        self._newest_s = 0.0
        self.forget_power()

    def forget_power(self) -> None:
        self.power: dict[GroupKey, Power] = {}
        self.draw: dict[GroupKey, float] = {}  # log watts of the group's running jobs
        self.jobs: deque[Job] = deque(maxlen=REMEMBERED_JOBS)
        self.highest_node_w = 0.0
        self.has_min = self.has_max = False
        self._label_source = LabelSource.TABLE
        self._partitions: set[str] = set()
        self._most_node_gpus = self._most_node_cpus = -1.0
        self._by_tokens = (OnlineLinear(), OnlineLinear(), OnlineLinear())  # average, maximum, minimum

    def knows_hardware(self, request: Request) -> bool:
        """Jobs with fewer GPUs say little about this one."""
        return request.gpus / request.nodes <= self._most_node_gpus

    def knows_partition(self, request: Request) -> bool:
        """A log without partitions speaks for all of them; a request without one is for the default."""
        partitions = self._partitions
        return "" in partitions or not request.partition or partitions.issuperset(request.partition.split(","))

    @property
    def labels_are_shares(self) -> bool:
        """Collectors give a job its own share of the node."""
        return self._label_source is LabelSource.SENSORS

    def knows_share(self, request: Request) -> bool:
        """Narrower jobs set no limit for this one."""
        return not self.labels_are_shares or _node_cpus(request) <= self._most_node_cpus

    def is_newcomer(self, keys: tuple[GroupKey, ...]) -> bool:
        """Its name or its size has run, but too seldom for the trees to know it, and labels are the jobs' own.

        A table may give a shared node's whole draw, which says more of the job's neighbours than of the job.
        """
        power = self.power
        if self._label_source is LabelSource.TABLE or power.get(keys[SIMILAR_NAME], _NO_POWER).jobs > NEWCOMER_JOBS:
            return False
        return keys[SAME_NAME] in power or 0 < power.get(keys[SIZE], _NO_POWER).jobs <= NEWCOMER_JOBS

    def row(self, request: Request, keys: tuple[GroupKey, ...], submit_s: float, now_s: float) -> list[float]:
        numbers, _, _, slots, _ = traits(request)
        avg, high, low = (each.predict(slots) or ABSENT for each in self._by_tokens)
        above, below = high - avg if self.has_max else 0, avg - low if self.has_min else 0
        row = [*numbers, max(now_s - submit_s, 0), avg, above, below]
        powers, runtimes, loads, newest_s = self.power.get, self.runtime.get, self.load.get, self._newest_s
        for key in keys:
            runtime = runtimes(key, _NO_RUNTIME)
            waiting, running, starts_s = loads(key, _NO_LOAD)
            row += powers(key, _NO_POWER)[:8]
            row += runtime
            row[-1] = newest_s - runtime[-1] if runtime[0] else ABSENT
            row += (waiting, running, now_s - starts_s / running if running else ABSENT)
        return row

    def pooled(self, keys: tuple[GroupKey, ...]) -> tuple[float, float, float, float]:
        """The latest and the lasting average, `above` and `below`: each group corrects the broader one before it."""
        latest = lasting = ABSENT
        above = below = 0.0
        for group in filter(None, map(self.power.get, reversed(keys))):
            jobs = group[0]
            # A group whose jobs agree with each other needs fewer of them to be believed.
            pooled = POOLED_JOBS * min(group.spread / WIDE_SPREAD + 1 / jobs, 1) ** 2
            quick, slow = (1, 1) if latest == ABSENT else (jobs / (jobs + 0.5), jobs / (jobs + pooled))
            latest += (group.recent - latest) * quick
            lasting += (group.lasting - lasting) * slow
            above += (group.above - above) * slow
            below += (group.below - below) * slow
        return latest, lasting, above, below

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
        for key in group_keys(request, submit_s)[: SAME_NAME + 1]:
            old = self.draw.get(key, power)
            self.draw[key] = old + FAST * (power - old)

    def finish(self, job: Job) -> None:
        keys = group_keys(job.request, job.key.submit_s)
        run_s, end_s = job.runtime_s or 0, job.end_s or 0
        self._newest_s = max(self._newest_s, end_s)
        runtimes = self.runtime
        for group, key in enumerate(keys):
            runs, last_s, _, recent_s, usual_s, median_s, lasting_s, _ = runtimes.pop(key, _NO_RUNTIME)
            runs += 1
            share = 1 / runs
            recent_s += (run_s - recent_s) * (share if share > FAST else FAST)
            usual_s += (run_s - usual_s) * (share if share > SLOW else SLOW)
            if group in _WITH_MEDIANS:
                runs_s = self._runs_s[key] = (*self._runs_s.pop(key, ())[1 - MANY_RUNS :], run_s)
                median_s, lasting_s = median(runs_s[-FEW_RUNS:]), median(runs_s)
            runtimes[key] = _new(Runtime, (runs, run_s, last_s, recent_s, usual_s, median_s, lasting_s, end_s))
        _trim(runtimes)
        _trim(self._runs_s)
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
            jobs, recent, usual, lasting, spread, heavy, above, below, node_s, _ = powers.pop(key, _NO_POWER)
            jobs += 1
            share = 1 / jobs
            slow = share if share > SLOW else SLOW
            spread += ((abs(power - recent) if jobs > 1 else 0) - spread) * slow
            recent += (power - recent) * (share if share > FAST else FAST)
            usual += (power - usual) * slow
            long = share if share > LASTING else LASTING
            lasting += (power - lasting) * long
            node_s = node_s * (1 - LASTING) + job_node_s
            heavy += (power - heavy) * job_node_s / node_s
            above += (rise - above) * long
            below += (fall - below) * long
            powers[key] = _new(Power, (jobs, recent, usual, lasting, spread, heavy, above, below, node_s, end_s))
        _trim(powers)
        slots = traits(request).slots
        by_avg, by_max, by_min = self._by_tokens
        by_avg.learn(slots, power)
        if label.max_node_w is not None:
            by_max.learn(slots, power + rise)
        if label.min_node_w is not None:
            by_min.learn(slots, power - fall)
        self.jobs.append(job)
        self._label_source = label.source
        self.highest_node_w = max(self.highest_node_w, label.avg_node_w)
        self.has_min |= label.min_node_w is not None
        self.has_max |= label.max_node_w is not None
        self._partitions.add(request.partition)
        self._most_node_gpus = max(self._most_node_gpus, request.gpus / request.nodes)
        self._most_node_cpus = max(self._most_node_cpus, _node_cpus(request))


def _node_cpus(request: Request) -> float:
    return math.inf if request.exclusive else (request.cpus or 0) / request.nodes


_new = tuple.__new__  # a third of the time that a named tuple's own constructor takes


def _trim(entries: dict[Any, Any]) -> None:
    """Entries are put back on every change, so the first are the stalest."""
    if len(entries) > MAX_ENTRIES:
        for key in list(islice(entries, len(entries) - MAX_ENTRIES * 99 // 100)):
            del entries[key]
