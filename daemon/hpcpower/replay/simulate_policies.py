"""What a job reserves under each policy. Jobs are named by their place in the workload; watts are above idle."""

import heapq
import math
from collections.abc import Callable, Sequence

import numpy as np

from hpcpower.domain.job import Job, JobState, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine, Tracked
from hpcpower.replay.simulate_site import Site
from hpcpower.replay.simulate_workload import Floats, Run, highest_between

# A waiting job is predicted again only if its prediction is older than this.
REPREDICT_S = 300
# With nothing to report, the engine still gets a tick this often.
IDLE_TICK_S = 60
# Rounding must not keep a job that takes the whole budget waiting.
ROUNDING_W = 1e-4


class Fixed:
    """Each job holds one figure, known from the outset. The other policies build on this."""

    def __init__(self, claims_w: Floats, budget_w: float) -> None:
        self.claims_w = claims_w
        self.budget_w = budget_w
        self._held_w = 0.0

    def queued(self, index: int, now_s: int) -> None:
        pass

    def refresh(self, index: int, now_s: int) -> None:
        """The job is at the head of the queue, and about to be judged."""

    def admits(self, index: int, now_s: int) -> bool:
        return True

    def started(self, index: int, now_s: int) -> None:
        self._held_w += self.claims_w[index]

    def ended(self, index: int, start_s: int, now_s: int) -> None:
        self._held_w -= self.claims_w[index]

    def free_w(self, now_s: int, head: Sequence[RunKey]) -> float:
        return self.budget_w - self._held_w + ROUNDING_W

    def wake_s(self, now_s: int) -> float:
        """When the free watts may next change without a job's start or end."""
        return math.inf


class Perfect(Fixed):
    """Knows every job's draw in advance, and starts a job only if the sum will never pass the budget."""

    def __init__(self, runs: Sequence[Run], site: Site) -> None:
        averages_w = [site.above_idle_w(run.job.request, run.avg_node_w) for run in runs]
        peaks_w = [
            average_w if run.curve is None else site.above_idle_w(run.job.request, run.curve.node_w.max())
            for run, average_w in zip(runs, averages_w, strict=True)
        ]
        fit = np.array(peaks_w) <= site.jobs_budget_w
        super().__init__(np.where(fit, averages_w, peaks_w), site.jobs_budget_w)
        self._runs, self._site = runs, site
        self._varies = any(run.curve is not None for run in runs)
        self._origin_s, self._future_w = 0, np.zeros(0)  # the highest total in each cycle from the origin
        self._refused_s = -1

    def _ahead_w(self, index: int, now_s: int) -> tuple[Floats, Floats]:
        """For each cycle of the job's life, what running jobs will draw, and the most that it would."""
        run, cycle_s = self._runs[index], self._site.cycle_s
        most_w = highest_between(*run.steps(), np.arange(0.0, max(run.runtime_s, 1) + cycle_s, cycle_s))
        offset = (now_s - self._origin_s) // cycle_s
        if offset + len(most_w) > len(self._future_w):
            self._future_w = np.append(self._future_w[offset:], np.zeros(2 * len(most_w)))
            self._origin_s, offset = now_s, 0
        own_w = run.job.request.nodes * np.maximum(most_w - self._site.idle_node_w, 0)
        return self._future_w[offset : offset + len(most_w)], own_w

    def admits(self, index: int, now_s: int) -> bool:
        if self._varies and np.add(*self._ahead_w(index, now_s)).max() > self.budget_w + ROUNDING_W:
            self._refused_s = now_s
            return False
        return True

    def started(self, index: int, now_s: int) -> None:
        super().started(index, now_s)
        if self._varies:
            total_w, own_w = self._ahead_w(index, now_s)
            total_w += own_w

    def wake_s(self, now_s: int) -> float:
        return now_s + 1 if self._refused_s == now_s else math.inf


class PredictedPeak(Fixed):
    """Each job holds its predicted maximum to its end. The predictor learns from finished jobs."""

    def __init__(self, runs: Sequence[Run], site: Site, engine: Engine, refit: Callable[[float], None]) -> None:
        super().__init__(np.zeros(len(runs)), site.jobs_budget_w)
        self._runs, self._site, self._engine, self._refit = runs, site, engine, refit
        self._predicted_s: dict[int, int] = {}

    def _claim_w(self, tracked: Tracked) -> float:
        return tracked.hardware.above_idle_w(tracked.job.request, tracked.prediction.max_node_w)

    def _tell(self, job: Job, now_s: int) -> Tracked:
        self._engine.observe(job, now_s)
        return self._engine.active[job.key]

    def queued(self, index: int, now_s: int) -> None:
        self.claims_w[index] = self._claim_w(self._tell(self._runs[index].job, now_s))
        self._predicted_s[index] = now_s

    def refresh(self, index: int, now_s: int) -> None:
        if now_s - self._predicted_s[index] >= REPREDICT_S:
            self._predicted_s[index] = now_s
            key = self._runs[index].job.key
            if self._engine.reconsider(key, now_s):
                self.claims_w[index] = self._claim_w(self._engine.active[key])

    def started(self, index: int, now_s: int) -> None:
        super().started(index, now_s)
        job = self._runs[index].job
        self._tell(Job(job.key, job.request, JobState.RUNNING, now_s), now_s)
        del self._predicted_s[index]

    def ended(self, index: int, start_s: int, now_s: int) -> None:
        super().ended(index, start_s, now_s)
        run = self._runs[index]
        ended = Job(run.job.key, run.job.request, JobState.ENDED, start_s, start_s + run.runtime_s, run.label)
        self._engine.observe(ended, now_s)
        self._refit(now_s)


class Closed(PredictedPeak):
    """The shipped controller, fed with the readings that collectors would send."""

    def __init__(self, runs: Sequence[Run], site: Site, engine: Engine, refit: Callable[[float], None]) -> None:
        super().__init__(runs, site, engine, refit)
        self._due: list[tuple[float, int, int, int]] = []  # a heap of arrival time, job, its start, sample number

    def _claim_w(self, tracked: Tracked) -> float:
        return tracked.reserve_w

    def _expect(self, index: int, start_s: int, sample: int) -> None:
        run = self._runs[index]
        if run.curve is None:
            age_s = (sample + 1) * self._site.sample_s
        elif sample < len(run.curve.ends_s):
            age_s = run.curve.ends_s.item(sample)
        else:
            return
        heapq.heappush(self._due, (start_s + age_s + self._site.delay_s, index, start_s, sample))

    def started(self, index: int, now_s: int) -> None:
        super().started(index, now_s)
        self.claims_w[index] = self._engine.active[self._runs[index].job.key].reserve_w
        self._expect(index, now_s, 0)

    def free_w(self, now_s: int, head: Sequence[RunKey]) -> float:
        engine, due = self._engine, self._due
        while due and due[0][0] <= now_s:
            arrival_s, index, start_s, sample = heapq.heappop(due)
            run = self._runs[index]
            if (tracked := engine.active.get(run.job.key)) is None:
                continue
            node_w = run.avg_node_w if run.curve is None else run.curve.node_w.item(sample)
            engine.measure(run.job.key, Reading(arrival_s - self._site.delay_s, node_w))
            self.claims_w[index] = tracked.reserve_w
            # Once a steady job's reservation has reached its reading, more of the same would change nothing.
            if run.curve is not None or tracked.reserve_w != tracked.measured_w:
                self._expect(index, start_s, sample + 1)
        decision = engine.tick(now_s, self.budget_w, head)
        return self.budget_w - decision.reserved_w - decision.guard_w + ROUNDING_W

    def wake_s(self, now_s: int) -> float:
        return min(self._due[0][0] if self._due else math.inf, now_s + IDLE_TICK_S)
