"""From what each job should reserve to the few changes worth asking of the scheduler."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from hpcpower.budget.domains import Domain
from hpcpower.domain.job import JobState
from hpcpower.domain.queue import JobChange, QueuedJob
from hpcpower.domain.site import Site

# A licence this close to its target is left alone. A running job's small shortfall is withheld instead.
CLOSE_ENOUGH = 0.03


class Claim(NamedTuple):
    queued: QueuedJob
    reserve_w: float
    enforced: bool
    at_head: bool = False
    overridden: bool = False


class Updates(NamedTuple):
    changes: list[JobChange]
    backlog: int  # changes left for later
    # By licence: what running jobs reserve beyond what they hold, before the changes and after.
    uncovered_w: dict[str, float]
    uncovered_after_w: dict[str, float]


def plan_updates(
    claims: Sequence[Claim], domains: Sequence[Domain], ours: Collection[str], site: Site, guard_w: float, limit: int
) -> Updates:
    """`claims` lists waiting jobs in priority order. `ours` names every licence that is ours to set or remove."""
    needs = _needs(claims, domains, site)
    ranked: list[tuple[int, float, int, JobChange]] = []
    for order, (claim, need) in enumerate(zip(claims, needs, strict=True)):
        queued = claim.queued
        carries = claim.enforced and queued.can_carry and (site.component_licences or not queued.leader_id)
        targets = _targets(claim, need, domains, guard_w) if carries else {}
        if queued.can_carry and not queued.fixed and (urgency := _urgency(claim, targets, ours)):
            theirs = {name: count for name, count in queued.licences.items() if name not in ours}
            ranked.append((*urgency, order, JobChange(queued, theirs | targets)))
    changes = [entry[-1] for entry in sorted(ranked, key=lambda entry: entry[:3])[:limit]]
    changed = {change.queued.job.key: change.licences or {} for change in changes}
    active = [
        (c.queued, need) for c, need in zip(claims, needs, strict=True) if c.queued.job.state is not JobState.PENDING
    ]
    return Updates(
        changes,
        len(ranked) - len(changes),
        _uncovered((queued.licences, need, queued.fixed) for queued, need in active),
        _uncovered((changed.get(queued.job.key, queued.licences), need, queued.fixed) for queued, need in active),
    )


def _needs(claims: Sequence[Claim], domains: Sequence[Domain], site: Site) -> list[dict[str, float]]:
    """Each job's watts by licence. Where only a heterogeneous job's leader may hold any, it holds for all."""
    needs = [
        {d.licence: claim.reserve_w * share for d in domains if (share := d.share(claim.queued, site))}
        for claim in claims
    ]
    if not site.component_licences:
        leaders = {claim.queued.job.key.job_id: need for claim, need in zip(claims, needs, strict=True)}
        for claim, need in zip(claims, needs, strict=True):
            if claim.queued.leader_id and (leader := leaders.get(claim.queued.leader_id)) is not None:
                leader.update({licence: leader.get(licence, 0.0) + watts for licence, watts in need.items()})
                need.clear()
    return needs


def _targets(claim: Claim, need: Mapping[str, float], domains: Sequence[Domain], guard_w: float) -> dict[str, int]:
    targets = {}
    for domain in domains:
        # Even a count of 0 would wait while the licence is oversubscribed.
        if need.get(domain.licence) or (domain.licence in need and claim.queued.job.state is not JobState.PENDING):
            most_w = domain.limit_w
            if claim.overridden and claim.queued.job.state is JobState.PENDING:
                most_w = max(int(domain.limit_w - 1 - guard_w), 0)
            targets[domain.licence] = min(math.ceil(need[domain.licence]), most_w)
    return targets


def _urgency(claim: Claim, targets: Mapping[str, int], ours: Collection[str]) -> tuple[int, float] | None:
    """Lower comes first; None leaves the job alone."""
    held, waiting = claim.queued.licences, claim.queued.job.state is JobState.PENDING
    # The figure of a job that names several partitions moves a little at every poll.
    exact = waiting and claim.at_head and len(claim.queued.partitions) <= 1
    short_w = spare_w = 0
    for name in ours:
        target_w, held_w = targets.get(name, 0), held.get(name, 0)
        # A waiting job that was cut to the largest licence is kept out by that licence's last watt alone.
        cut = waiting and target_w < claim.reserve_w
        if target_w > held_w * (1 + CLOSE_ENOUGH * (not cut)):
            short_w += target_w - held_w
        elif target_w < held_w * (1 - CLOSE_ENOUGH * (not exact)):
            spare_w += held_w - target_w
    # A waiting job that holds too little can break the budget at any moment; a running one's lack is withheld.
    if short_w:
        return (0 if claim.at_head else 3, 0) if waiting else (2, -short_w)
    if any(name in held and name not in targets for name in ours):
        return 1, 0
    if spare_w and (not waiting or claim.at_head or claim.overridden):
        return 1, -spare_w
    return None


def _uncovered(active: Iterable[tuple[Mapping[str, int], Mapping[str, float], bool]]) -> dict[str, float]:
    """What a job holds too much and cannot be relieved of is made up to the others by withholding less."""
    uncovered: dict[str, float] = defaultdict(float)
    for held, need, fixed in active:
        for licence, need_w in need.items():
            lack_w = need_w - held.get(licence, 0)
            uncovered[licence] += lack_w if fixed else max(lack_w, 0.0)
    return uncovered


def withheld_w(domains: Sequence[Domain], guard_w: float, uncovered_w: Mapping[str, float]) -> dict[str, int]:
    """By licence. The first domain is the whole machine; the others bear the guard band in proportion."""
    withheld = {}
    for domain in domains:
        if domain.total_w:
            guarded_w = guard_w * min(domain.usable_w / max(domains[0].usable_w, 1), 1.0)
            amount_w = domain.total_w - domain.usable_w + guarded_w + uncovered_w.get(domain.licence, 0.0)
            withheld[domain.licence] = min(max(math.ceil(amount_w), 1), domain.total_w)
    return withheld


def first_fit(needs_w: Iterable[float], free_w: float) -> list[bool]:
    """Which of the jobs, taken in order, the free watts admit."""
    admitted = []
    for need_w in needs_w:
        admitted.append(need_w <= free_w)
        free_w -= need_w if admitted[-1] else 0.0
    return admitted
