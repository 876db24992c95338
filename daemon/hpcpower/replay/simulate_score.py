"""What a schedule drew and achieved, from the true watts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.replay.simulate_site import Site
from hpcpower.replay.simulate_workload import Floats, Run, highest_between

FILLING_S = 3600
J_PER_KWH = 3.6e6


class Trace(NamedTuple):
    """A quantity that holds `values[i]` from `times_s[i]` to the next time."""

    times_s: Floats
    values: Floats

    def integrals(self, until_s: Floats) -> Floats:
        area = np.append(0, (self.values[:-1] * np.diff(self.times_s)).cumsum())
        return np.asarray(np.interp(until_s, self.times_s, area))

    def highest(self, edges_s: Floats) -> Floats:
        """The maximum between each edge and the next."""
        return highest_between(self.times_s[1:], self.values, edges_s)

    def mean(self, from_s: float, to_s: float) -> float:
        return float(np.diff(self.integrals(np.array([from_s, to_s])))[0] / (to_s - from_s)) if to_s > from_s else 0.0


class Score(NamedTuple):
    jobs: int  # those that started
    never_started: int
    mean_busy_nodes: float
    budget_used: float
    time_over_budget_pct: float
    peak_over_budget: float
    energy_kwh: float
    energy_over_budget_kwh: float
    mean_wait_s: float
    p95_wait_s: float
    max_wait_s: float
    makespan_s: float


def _summed(times_s: Floats, changes: Floats, base: float = 0.0) -> Trace:
    distinct_s, step = np.unique(times_s, return_inverse=True)
    return Trace(distinct_s, base + np.bincount(step, changes).cumsum())


def power_trace(runs: Sequence[Run], starts_s: Floats, site: Site) -> Trace:
    """The machine's watts, idle nodes included."""
    times_s, changes_w = [np.array([runs[0].queued_s], float)], [np.zeros(1)]
    flat = []
    for run, start_s in zip(runs, starts_s.tolist(), strict=True):
        if start_s != start_s:
            continue
        if run.curve is None:
            flat.append((start_s, start_s + run.runtime_s, site.above_idle_w(run.job.request, run.avg_node_w)))
            continue
        ends_s, node_w = run.steps()
        times_s.append(start_s + np.append(0, ends_s))
        job_w = run.job.request.nodes * np.maximum(node_w - site.idle_node_w, 0)
        changes_w.append(np.diff(job_w, prepend=0, append=0))
    begins_s, finishes_s, flat_w = np.array(flat, float).reshape(-1, 3).T
    return _summed(
        np.concatenate([*times_s, begins_s, finishes_s]),
        np.concatenate([*changes_w, flat_w, -flat_w]),
        site.nodes * site.idle_node_w,
    )


def score(runs: Sequence[Run], starts_s: Floats, site: Site, power: Trace) -> Score:
    """Means leave out the first hour and all after the last start, when the machine fills and drains."""
    ran = ~np.isnan(starts_s)
    if not ran.any():
        return Score(0, len(runs), *[0.0] * 10)
    table = np.array([(run.job.request.nodes, run.runtime_s, run.queued_s) for run in runs], float)
    nodes, runtimes_s, queued_s = table[ran].T
    starts_s = starts_s[ran]
    busy = _summed(np.append(starts_s, starts_s + runtimes_s), np.append(nodes, -nodes))
    first_s, last_start_s, end_s = starts_s.min(), starts_s.max(), power.times_s[-1]
    window_s = (first_s + FILLING_S, last_start_s) if last_start_s > first_s + 2 * FILLING_S else (first_s, end_s)
    lengths_s = np.diff(power.times_s)
    excess_w = np.maximum(power.values[:-1] - site.budget_w, 0)
    over = excess_w > 1e-3
    contested_s = power.times_s[1:][over].max(initial=window_s[1]) - first_s
    waits_s = starts_s - queued_s
    return Score(
        jobs=int(ran.sum()),
        never_started=int((~ran).sum()),
        mean_busy_nodes=busy.mean(*window_s),
        budget_used=power.mean(*window_s) / site.budget_w,
        time_over_budget_pct=float(100 * lengths_s[over].sum() / max(contested_s, 1)),
        peak_over_budget=float(power.values.max() / site.budget_w),
        energy_kwh=float(power.values[:-1] @ lengths_s / J_PER_KWH),
        energy_over_budget_kwh=float(excess_w[over] @ lengths_s[over] / J_PER_KWH),
        mean_wait_s=float(waits_s.mean()),
        p95_wait_s=float(np.percentile(waits_s, 95)),
        max_wait_s=float(waits_s.max()),
        makespan_s=float(end_s - first_s),
    )
