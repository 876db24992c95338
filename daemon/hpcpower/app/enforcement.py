"""Turns the engine's decisions into licences, withheld watts, drains and caps."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpcpower.app.allowance import domains_of, target_w
from hpcpower.app.claims import claims_of, head_of, in_order, mode_of
from hpcpower.app.core import Core
from hpcpower.app.election import Election
from hpcpower.app.policy import plugin_policy, write_policy
from hpcpower.app.watchdog import Lease, watchdog_runs, write_lease
from hpcpower.budget.controller import Decision
from hpcpower.budget.domains import Domain
from hpcpower.budget.outlook import Outlook
from hpcpower.budget.updates import Claim, plan_updates, withheld_w
from hpcpower.budget.windows import DAY_S, Stretch, drains, in_force, ramped_w, timeline
from hpcpower.domain.budget import WHOLE_MACHINE, Budget, Drain, Mode
from hpcpower.domain.job import JobState
from hpcpower.domain.queue import Holder, JobChange, QueuedJob
from hpcpower.schedulers.base import Scheduler
from hpcpower.store.database import in_parts

# Drains are compared with the scheduler's this often even when ours have not changed, since it may have lost them.
RECHECK_DRAINS_S = 300
# The drains of a ramp are those of its next round figure, or they would be replaced at every poll.
DRAIN_STEPS = 20
LASTING_REFUSALS = 5
CHANGES_PER_CHECK = 50  # of whether this daemon is still the one to act


class Plan(NamedTuple):
    budget: Budget
    domains: list[Domain]
    enforced: list[Domain]  # those whose licence the scheduler has, if any partition is enforced
    decision: Decision
    claims: list[Claim]
    stretches: list[Stretch]
    outlook: Outlook | None


class Enforcer:
    def __init__(self, core: Core, election: Election) -> None:
        self._core = core
        self._election = election
        self._allowed: dict[str, tuple[float, float]] = {}  # by domain: when, and watts
        self._drains: list[Drain] | None = None
        self._drains_s = -math.inf
        self._refused_rounds = 0
        self.plan: Plan | None = None

    def decide(self, started: Sequence[QueuedJob], waiting: Sequence[QueuedJob], now_s: float) -> Plan:
        """Call with the lock."""
        core = self._core
        budget = dataclasses.replace(core.budget, watts={}) if core.disabled else core.budget
        domains = [self.ramped(domain, now_s) for domain in domains_of(core, budget, now_s)]
        self._allowed = {domain.name: (now_s, domain.allowed_w) for domain in domains}
        head = head_of(core, waiting)
        for queued in head:
            core.engine.holds(queued.job.key, queued.licences.get(core.config.budget.licence, 0))
        decision = core.engine.tick(now_s, domains[0].usable_w if domains else None, [each.job.key for each in head])
        enforcing = any(budget.mode_of(name) is Mode.ENFORCE for name in core.site.partitions)
        lacking = [domain.licence for domain in domains if enforcing and not domain.total_w]
        core.set_problem("licence", missing_licence(lacking[0]) if lacking else None)
        enforced = [domain for domain in domains if domain.total_w] if enforcing and domains[0].total_w else []
        # Watts are lent only while something outside the daemon is there to call them back.
        reclaim = not enforced or watchdog_runs(core.folder)
        unwatched = "no watchdog runs, so jobs keep their bounds however little they draw; start hpcpower-watchdog"
        core.set_problem("watchdog", None if reclaim or not decision.measured_w else unwatched)
        claims = claims_of(core, budget, started, waiting, reclaim=reclaim)
        if not reclaim:  # what jobs keep serves as the guard band
            decision = decision._replace(guard_w=max(decision.guard_w - decision.reclaimed_w, 0.0))
        self.plan = Plan(
            budget,
            domains,
            enforced,
            decision,
            claims,
            timeline(budget.windows, now_s),
            outlook_of(core, budget, domains, now_s),
        )
        return self.plan

    def proposed(self, budget: Budget, now_s: float) -> Plan:
        """The last plan, as it would be under another budget. Call with the lock."""
        core = self._core
        domains = [self.ramped(domain, now_s) for domain in domains_of(core, budget, now_s)]
        enforcing = any(budget.mode_of(name) is Mode.ENFORCE for name in core.site.partitions)
        claims = claims_of(core, budget, *in_order(core), reclaim=not enforcing or watchdog_runs(core.folder))
        decision = self.plan.decision._replace(shed=()) if self.plan else Decision(0, 0, 0, 0, ())
        return Plan(budget, domains, [], decision, claims, [], outlook_of(core, budget, domains, now_s))

    def ramped(self, domain: Domain, now_s: float) -> Domain:
        then_s, last_w = self._allowed.get(domain.name, (now_s, None))
        w_per_s = domain.budget_w * self._core.config.budget.ramp_pct_per_min / 100 / 60
        # However long the last poll was ago, the step up is that of one poll.
        elapsed_s = min(now_s - then_s, 3 * self._core.config.scheduler.poll_interval_s)
        return domain._replace(allowed_w=ramped_w(domain.allowed_w, last_w, elapsed_s, w_per_s))

    def apply(self, scheduler: Scheduler, plan: Plan, now_s: float) -> None:
        """In an order that never opens the budget: withhold more, change the jobs, and only then withhold less."""
        core, domains, guard_w = self._core, plan.enforced, plan.decision.guard_w
        ours = [licence for licence in core.config.budget.licences if licence in core.totals]
        claims = plan.claims if domains else [claim._replace(enforced=False) for claim in plan.claims]
        updates = plan_updates(claims, domains, ours, core.site, guard_w, core.config.scheduler.updates_per_poll)
        with core.attempt("policy file"):
            write_policy(core, plugin_policy(core, plan.budget, domains))
        leased = False
        with core.attempt("lease file"):
            write_lease(core.folder, self._lease(plan, now_s))
            leased = True
        if not leased and domains:  # the watchdog could not call back what we lend
            updates = updates._replace(changes=[c for c in updates.changes if c.queued.job.state is JobState.PENDING])
            updates = updates._replace(uncovered_after_w=updates.uncovered_w)
        held = next((holder.licences for holder in core.holders if holder.running), {})
        before = {
            name: max(w, held.get(name, 0)) for name, w in withheld_w(domains, guard_w, updates.uncovered_w).items()
        }
        if not updates.changes:
            self._withhold(scheduler, withheld_w(domains, guard_w, updates.uncovered_w))
        else:
            self._withhold(scheduler, before)
            if self.change(scheduler, updates.changes):
                self._withhold(scheduler, withheld_w(domains, guard_w, updates.uncovered_after_w))
        self._drain(scheduler, plan, now_s)

    def change(self, scheduler: Scheduler, changes: Sequence[JobChange]) -> bool:
        """Says whether all were made. One refusal is a job that has just ended; a run of them is a problem."""
        refusals = []
        for part in in_parts(changes, CHANGES_PER_CHECK):
            self._election.require()
            refusals += scheduler.change(part)
        self._core.counts["job_updates"] += len(changes)
        self._core.counts["refused_updates"] += len(refusals)
        if changes:
            self._refused_rounds = self._refused_rounds + 1 if refusals else 0
            lasting = self._refused_rounds >= LASTING_REFUSALS
            self._core.set_problem("updates", f"job updates are being refused: {refusals[0]}" if lasting else None)
        return not refusals

    def _withhold(self, scheduler: Scheduler, licences: Mapping[str, int]) -> None:
        core = self._core
        self._election.require()
        with core.attempt("holder"):
            core.holders = scheduler.withhold(core.site, core.holders, licences)
        waiting = bool(licences) and not any(holder.running for holder in core.holders)
        core.set_problem("withholding", holder_waits(core.holders) if waiting else None)

    def _drain(self, scheduler: Scheduler, plan: Plan, now_s: float) -> None:
        wanted = []
        if plan.enforced:
            whole = plan.enforced[0]
            step_w = whole.budget_w / DRAIN_STEPS
            window = in_force(plan.stretches, now_s)
            settled = whole.allowed_w in (whole.budget_w, window and window.watts)
            allowed_w = whole.allowed_w if settled else math.ceil(whole.allowed_w / step_w) * step_w
            # Measured idle wanders, so the drains are in terms of the budget unless the licence is the limit.
            allowed_w = min(
                allowed_w, whole.budget_w, (whole.total_w or 0) + math.floor(whole.fixed_w / step_w) * step_w
            )
            wanted = drains(plan.stretches, now_s, allowed_w, max(allowed_w - (whole.total_w or 0), 0))
        if wanted != self._drains or (wanted and now_s - self._drains_s > RECHECK_DRAINS_S):
            self._election.require()
            with self._core.attempt("drains"):
                scheduler.drain(self._core.config.budget.licence, wanted)
                self._drains, self._drains_s = wanted, now_s

    def _lease(self, plan: Plan, now_s: float) -> Lease | None:
        if not plan.enforced:
            return None
        core = self._core
        # With no daemon to follow the windows, the deepest of the coming day holds throughout.
        lowest_w = min((each.watts for each in plan.stretches if each.start_s < now_s + DAY_S), default=math.inf)
        whole, *others = plan.enforced
        cautious = [whole._replace(allowed_w=min(whole.allowed_w, lowest_w)), *others]
        with core.lock:
            needs = {
                claim.queued.job.key.job_id: {
                    domain.licence: math.ceil(
                        max(claim.reserve_w, core.engine.active[claim.queued.job.key].bound_w) * share
                    )
                    for domain in plan.enforced
                    if (share := domain.share(claim.queued, core.site))
                }
                for claim in plan.claims
                if claim.queued.job.state is not JobState.PENDING
            }
        return Lease(now_s + core.config.budget.lease_s, withheld_w(cautious, 0.0, {}), needs)

    def caps(self, plan: Plan, now_s: float) -> dict[str, dict[str, tuple[float, float]]]:
        """By node and job: the cap, and when it lapses. Call with the lock."""
        core = self._core
        caps: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
        window = in_force(plan.stretches, now_s)
        until_s = max(now_s + core.config.budget.lease_s, window.end_s if window else 0.0)
        for shed in plan.decision.shed if core.config.budget.caps else ():
            queued = core.watched[shed.key].queued
            if mode_of(plan.budget, queued) is Mode.ENFORCE:
                for node in queued.nodes:
                    caps[node][queued.node_job_id] = (shed.target_node_w, until_s)
        return dict(caps)


def outlook_of(core: Core, budget: Budget, domains: Sequence[Domain], now_s: float) -> Outlook | None:
    return core.engine.outlook(now_s, target_w(budget, WHOLE_MACHINE, now_s) - domains[0].fixed_w) if domains else None


def missing_licence(licence: str) -> str:
    return (
        f"the scheduler has no licence {licence!r}, so its budget cannot be enforced; add Licenses={licence}:WATTS to "
        "slurm.conf and run `scontrol reconfigure` (on PBS: `hpcpowerctl setup pbs`)"
    )


def holder_waits(holders: Sequence[Holder]) -> str:
    job = f" (job {holders[0].job_id})" if holders else ""
    return f"the holder{job} is not running, so only the licence's total limits jobs; give it a partition of its own"
