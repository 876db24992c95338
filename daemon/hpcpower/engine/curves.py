"""From nodes' samples to a job's curve and label."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpcpower.domain.curve import Curve, WindowSum
from hpcpower.domain.job import Job, Label, LabelSource, Scope

# A label, and a window that may set its extremes, must have this share of its node-seconds.
ENOUGH = 0.9
# The scheduler's times are whole seconds, and a job's cgroup appears a moment after its start.
EDGE_S = 2.0


class Measured(NamedTuple):
    curve: Curve | None
    energy_j: float | None
    label: Label | None
    complete: bool  # every node has sent its last sample
    doubt: str  # why there is no label


def split(
    node_job_id: str, scope: str, end_s: float, length_s: float, power_w: float, held: bool, window_s: int
) -> Iterator[WindowSum]:
    """One node's sample, divided between the windows that it touches."""
    begin_s = end_s - length_s
    for start_s in range(int(begin_s // window_s) * window_s, math.ceil(end_s), window_s):
        part_s = min(end_s, start_s + window_s) - max(begin_s, start_s)
        amounts = (0.0, 0.0, power_w * part_s, part_s) if held else (power_w * part_s, part_s, 0.0, 0.0)
        yield WindowSum(node_job_id, start_s, scope, *amounts)


def measure(job: Job, sums: Sequence[WindowSum], window_s: int) -> Measured:
    nodes = job.request.nodes
    complete = sum(each.nodes_done for each in sums) >= nodes
    heard_s = {scope: sum(s.free_node_s + s.held_node_s for s in sums if s.scope == scope) for scope in Scope}
    scope = max(Scope, key=lambda each: heard_s[each])
    if not heard_s[scope]:
        return Measured(None, None, None, complete, "unmeasured" if sums else "")
    own = [each for each in sums if each.scope == scope]
    curve, energy_j = _curve(own, scope, window_s), sum(each.free_j + each.held_j for each in own)
    free_node_s = sum(each.free_node_s for each in own)
    if not complete or heard_s[scope] < ENOUGH * nodes * ((job.runtime_s or 0) - EDGE_S):
        return Measured(curve, energy_j, None, complete, "partial")
    if free_node_s < heard_s[scope] / 2:
        return Measured(curve, energy_j, None, complete, "mostly-held")
    avg_w = sum(each.free_j for each in own) / free_node_s
    full_w = [avg_w, *(s.free_j / s.free_node_s for s in own if s.free_node_s >= ENOUGH * nodes * window_s)]
    label = Label(avg_w, min(full_w), max(full_w), LabelSource.SENSORS, scope) if avg_w > 0 else None
    return Measured(curve, energy_j, label, complete, "" if label else "unmeasured")


def _curve(sums: Sequence[WindowSum], scope: Scope, step_s: int) -> Curve:
    start_s = min(each.start_s for each in sums)
    steps = (max(each.start_s for each in sums) - start_s) // step_s + 1
    joules, seconds = [0.0] * steps, [0.0] * steps
    for each in sums:
        at = (each.start_s - start_s) // step_s
        joules[at] += each.free_j + each.held_j
        seconds[at] += each.free_node_s + each.held_node_s
    return Curve(start_s, step_s, scope, [j / s if s else math.nan for j, s in zip(joules, seconds, strict=True)])


def coarsened(curve: Curve, step_s: int) -> Curve:
    """With steps of at least `step_s`, each the mean of those that were heard."""
    group = math.ceil(step_s / curve.step_s)
    heard = (
        [w for w in curve.node_w[at : at + group] if not math.isnan(w)] for at in range(0, len(curve.node_w), group)
    )
    return curve._replace(step_s=curve.step_s * group, node_w=[sum(w) / len(w) if w else math.nan for w in heard])
