"""The state of the budget in force, or of one that is only proposed."""

import dataclasses

from hpcpower.app.allowance import domains_of, target_w
from hpcpower.app.caller import Caller
from hpcpower.app.claims import claims_of, in_order, mode_of, never_fit
from hpcpower.app.core import Core
from hpcpower.app.flags import WOULD_WAIT
from hpcpower.app.live import Live
from hpcpower.app.metrics_overview import standing
from hpcpower.app.watchdog import watchdog_runs
from hpcpower.budget.domains import Domain
from hpcpower.domain.budget import WHOLE_MACHINE, Budget, Mode
from hpcpower.domain.job import JobState, RunKey
from hpcpower_proto.v1 import admin_pb2 as pb

SHOWN_JOBS = 200
BUDGET_PROBLEMS = ("scheduler", "licence", "holder", "withholding", "watchdog", "drains", "budget", "policy file")


def get_budget(core: Core, _query: pb.BudgetQuery, caller: Caller) -> pb.BudgetReply:
    caller.require_admin()
    return describe(core, core.budget)


def list_audit(core: Core, query: pb.AuditQuery, caller: Caller) -> pb.AuditList:
    caller.require_admin()
    return pb.AuditList(
        entries=[pb.AuditEntry(**each._asdict()) for each in core.store.documents.audit(query.limit or 50)]
    )


def describe(core: Core, budget: Budget) -> pb.BudgetReply:
    now_s = core.clock()
    reply = pb.BudgetReply(
        budget_w=budget.watts.get(WHOLE_MACHINE),
        mode=budget.mode or Mode.ANNOTATE,
        partition_modes=budget.partition_modes,
        windows=[pb.Window(**dataclasses.asdict(each)) for each in budget.windows if each.daily or each.end_s > now_s],
        overrides=budget.overrides,
    )
    with core.lock:
        domains = domains_of(core, budget, now_s)
        if core.live:
            domains = [core.live.enforcer.ramped(domain, now_s) for domain in domains]
        reply.domains.extend(_domain_state(domain) for domain in domains)
        if core.live and core.live.acting and domains:
            _add_jobs(core, core.live, budget, domains, reply)
    reply.warnings.extend(_warnings(core, budget, domains))
    return reply


def _domain_state(domain: Domain) -> pb.DomainState:
    return pb.DomainState(
        name=domain.name,
        licence=domain.licence,
        budget_w=domain.budget_w,
        allowed_w=domain.allowed_w,
        fixed_w=domain.fixed_w,
        licence_total_w=domain.total_w,
        free_w=domain.usable_w,
    )


def _add_jobs(core: Core, live: Live, budget: Budget, domains: list[Domain], reply: pb.BudgetReply) -> None:
    def listed(key: RunKey, watts: float, note: str = "") -> pb.JobWatts:
        request = core.engine.active[key].job.request
        return pb.JobWatts(job_id=key.job_id, user=request.user, name=request.name, watts=watts, note=note)

    plan = live.enforcer.plan
    reply.guard_w = plan.decision.guard_w if plan else 0.0
    started, waiting = in_order(core)
    reclaim = watchdog_runs(core.folder) or not any(budget.mode_of(p) is Mode.ENFORCE for p in core.site.partitions)
    claims = claims_of(core, budget, started, waiting, reclaim=reclaim)
    running = claims[: len(started)]
    found = standing(claims, domains, reply.guard_w, budget, core.site)
    for state, reserved_w, free_w in zip(reply.domains, found.reserved_w, found.free_w, strict=True):
        state.reserved_w, state.free_w = reserved_w, free_w
    reply.blocked_count = len(found.blocked)
    reply.blocked.extend(listed(claim.queued.job.key, claim.reserve_w) for claim in found.blocked[:SHOWN_JOBS])
    too_large = [c for c in never_fit(core, claims, domains) if mode_of(budget, c.queued) is not Mode.ANNOTATE]
    reply.never_fit.extend(listed(claim.queued.job.key, claim.reserve_w) for claim in too_large[:SHOWN_JOBS])
    flagged = [claim for claim in running if WOULD_WAIT in core.watched[claim.queued.job.key].flags]
    reply.would_have_waited.extend(listed(claim.queued.job.key, claim.reserve_w) for claim in flagged[:SHOWN_JOBS])
    for shed in plan.decision.shed if plan and live.ingest.caps else ():
        if shed.key in core.watched and core.watched[shed.key].queued.job.state is JobState.RUNNING:
            note = f"to {shed.target_node_w:.0f} W a node; risk to its time limit: {shed.time_limit_risk}"
            reply.capped.append(listed(shed.key, shed.shed_w, note))

    fixed_w, now_s = domains[0].fixed_w, core.clock()
    outlook = core.engine.outlook(now_s, target_w(budget, WHOLE_MACHINE, now_s) - fixed_w)
    reply.outlook.CopyFrom(
        pb.Outlook(
            power_w=outlook.power_w + fixed_w,
            shortfall_w=outlook.shortfall_w,
            capped_w=outlook.capped_w + fixed_w,
            expected_s=outlook.expected_s,
            latest_s=outlook.latest_s,
            jobs=[
                listed(j.key, j.power_w, "measured" if j.measured else "reserved") for j in outlook.jobs[:SHOWN_JOBS]
            ],
        )
    )


def _warnings(core: Core, budget: Budget, domains: list[Domain]) -> list[str]:
    warnings = [core.problems[subject] for subject in BUDGET_PROBLEMS if subject in core.problems]
    if core.disabled:
        warnings.append("hpcpower is disabled, so no budget is held; see `hpcpowerctl enable`")
    if domains and not core.live:
        warnings.append("the daemon is not running; this takes effect when it starts")
    for domain in domains:
        for_jobs_w = domain.budget_w - domain.fixed_w
        if domain.total_w and domain.total_w < int(for_jobs_w):
            warnings.append(
                f"the licence {domain.licence} has a total of {domain.total_w:,} W, which holds jobs below the "
                f"{for_jobs_w:,.0f} W left to them; raise it in slurm.conf and run `scontrol reconfigure`"
            )
    holder = core.config.budget.holder_partition
    if (
        core.site.partitions
        and holder not in core.site.partitions
        and Mode.ENFORCE in map(budget.mode_of, core.site.partitions)
    ):
        warnings.append(
            f"there is no partition {holder!r}, so the holder takes a CPU in {core.site.default_partition}, and keeps "
            "whole-node jobs off that node; see budget.holder_partition"
        )
    return warnings
