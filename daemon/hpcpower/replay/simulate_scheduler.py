"""A scheduler on a virtual clock: priority order, then backfill. It sees requests and reservations only."""

import bisect
import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from hpcpower.budget.admission import HEAD_JOBS
from hpcpower.domain.job import RunKey
from hpcpower.replay.simulate_backfill import UNLIMITED_S, Claims, backfill
from hpcpower.replay.simulate_policies import Fixed
from hpcpower.replay.simulate_site import Site
from hpcpower.replay.simulate_workload import Floats, Run

BACKFILL_CYCLES = 3  # Slurm's bf_interval is 30 s
RETRY_S = 3600  # how often jobs that are too large for the budget are predicted again


class Scheduler:
    """A job is named by its place in `runs`, which is also its priority. Run times serve only to report ends."""

    def __init__(self, runs: Sequence[Run], site: Site, policy: Fixed) -> None:
        self._runs, self._site, self._policy = runs, site, policy
        self._nodes = np.array([run.job.request.nodes for run in runs], float)
        self._limits_s = np.array([run.job.request.time_limit_s or UNLIMITED_S for run in runs], float)
        self._starts_s = np.full(len(runs), np.nan)
        self._arrived = self._done = 0
        self._head: list[int] = []  # the jobs that the scheduler looks at
        self._head_keys: list[RunKey] = []
        self._behind: deque[int] = deque()
        self._too_large: list[int] = []
        self._ends: list[tuple[int, int, int]] = []  # a heap of end, job, start
        self._running: set[int] = set()
        self._free_nodes, self._free_w = float(site.nodes), 0.0
        self._backfill_s = self._retry_s = 0

    def run(self, progress: Callable[[float], None]) -> Floats:
        """Each job's start, or NaN if it can never run."""
        now_s, cycle_s = self._runs[0].queued_s, self._site.cycle_s
        while True:
            self._take_events(now_s)
            if self._too_large and (now_s >= self._retry_s or self._finished()):
                self._retry(now_s)
            if self._finished():
                return self._starts_s
            waiting = len(self._head)
            self._free_w = self._policy.free_w(now_s, self._head_keys)
            self._start_in_order(now_s)
            backfill_due = now_s >= self._backfill_s
            if backfill_due:
                self._backfill(now_s)
            next_s = min(
                self._ends[0][0] if self._ends else math.inf,
                self._runs[self._arrived].queued_s if self._arrived < len(self._runs) else math.inf,
                self._policy.wake_s(now_s) if self._running or self._head else math.inf,
                self._backfill_s if self._head and not backfill_due else math.inf,
                now_s if len(self._head) < waiting or not (self._ends or self._arrived < len(self._runs)) else math.inf,
            )
            now_s += cycle_s * max(math.ceil((next_s - now_s) / cycle_s), 1)
            if len(self._head) < waiting:
                progress(self._done / len(self._runs))

    def _finished(self) -> bool:
        return not self._head and not self._behind and self._arrived == len(self._runs)

    def _take_events(self, now_s: int) -> None:
        while self._ends and self._ends[0][0] <= now_s:
            _, index, start_s = heapq.heappop(self._ends)
            self._running.remove(index)
            self._free_nodes += self._nodes[index]
            self._policy.ended(index, start_s, now_s)
        while self._arrived < len(self._runs) and self._runs[self._arrived].queued_s <= now_s:
            if self._nodes[self._arrived] <= self._site.nodes:
                self._policy.queued(self._arrived, now_s)
                self._behind.append(self._arrived)
            self._arrived += 1
        while self._behind and len(self._head) < HEAD_JOBS:
            self._join_head(self._behind.popleft())

    def _join_head(self, index: int) -> None:
        place = bisect.bisect(self._head, index)
        self._head.insert(place, index)
        self._head_keys.insert(place, self._runs[index].job.key)

    def _leave_head(self, place: int) -> int:
        del self._head_keys[place]
        return self._head.pop(place)

    def _retry(self, now_s: int) -> None:
        self._retry_s = now_s + RETRY_S
        depth = len(self._too_large) if self._finished() else HEAD_JOBS
        tried, self._too_large[:depth] = self._too_large[:depth], []
        for index in tried:
            self._policy.refresh(index, now_s)
            if self._policy.claims_w[index] <= self._policy.budget_w:
                self._join_head(index)
            else:
                self._too_large.append(index)

    def _start(self, index: int, now_s: int, counted_w: float) -> bool:
        claim_w = self._policy.claims_w[index]
        if self._nodes[index] > self._free_nodes or claim_w > self._free_w or not self._policy.admits(index, now_s):
            return False
        self._free_nodes -= self._nodes[index]
        # The guard band was sized for the claim as it stood at the tick, before any new prediction.
        self._free_w -= max(claim_w, counted_w)
        self._starts_s[index] = now_s
        self._running.add(index)
        self._done += 1
        heapq.heappush(self._ends, (now_s + self._runs[index].runtime_s, index, now_s))
        self._policy.started(index, now_s)
        return True

    def _start_in_order(self, now_s: int) -> None:
        while self._head:
            index = self._head[0]
            counted_w = self._policy.claims_w[index]
            self._policy.refresh(index, now_s)
            if self._policy.claims_w[index] > self._policy.budget_w:
                self._too_large.append(index)
            elif not self._start(index, now_s, counted_w):
                return
            self._leave_head(0)

    def _backfill(self, now_s: int) -> None:
        self._backfill_s = now_s + BACKFILL_CYCLES * self._site.cycle_s
        if len(self._head) < 2 or self._free_nodes < 1 or self._free_w < 0:
            return
        claims_w, head = self._policy.claims_w, np.array(self._head)
        queue = Claims(self._nodes[head], claims_w[head], self._limits_s[head])
        # Nothing shows that a job without a limit would be gone in time.
        may_jump = queue.duration_s != UNLIMITED_S
        if not (may_jump & (queue.nodes <= self._free_nodes) & (queue.power_w <= self._free_w))[1:].any():
            return
        ids = np.fromiter(self._running, int, len(self._running))
        # A job that has outrun its limit is expected to end at once.
        left_s = np.maximum(self._starts_s[ids] + self._limits_s[ids] - now_s, 1)
        running = Claims(self._nodes[ids], claims_w[ids], left_s)
        started = 0
        for place in backfill(self._free_nodes, self._free_w, running, queue, may_jump):
            index = int(head[place])
            self._policy.refresh(index, now_s)
            # A job that now needs more than was planned for it waits for the next pass.
            if claims_w[index] <= queue.power_w[place] and self._start(index, now_s, queue.power_w[place]):
                self._leave_head(place - started)
                started += 1
