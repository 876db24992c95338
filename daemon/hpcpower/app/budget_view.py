"""The state of the budget in force, or of one that is only proposed."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from hpcpower.app.allowance import domains_of
from hpcpower.app.caller import Caller
from hpcpower.app.claims import never_fit
from hpcpower.app.core import Core
from hpcpower.app.enforcement import Plan
from hpcpower.app.flags import WOULD_WAIT
from hpcpower.app.live import Live
from hpcpower.app.metrics_overview import standing
from hpcpower.budget.domains import Domain
from hpcpower.budget.outlook import Outlook
from hpcpower.budget.updates import Claim
from hpcpower.domain.budget import WHOLE_MACHINE, Budget, Mode
from hpcpower.domain.job import Job, JobState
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
    live = core.live if core.live and core.live.acting else None
    plan = live.enforcer.plan if live else None
    # A finished plan does not change, so the budget in force is shown without waiting for a round.
    if live and (plan is None or plan.budget != budget):
        with core.lock:
            plan = live.enforcer.proposed(budget, now_s)
    domains = plan.domains if plan else domains_of(core, budget, now_s)
    reply.domains.extend(_domain_state(domain) for domain in domains)
    if live and plan and plan.outlook:
        _add_jobs(core, live, plan, plan.outlook, reply)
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


def _listed(job: Job, watts: float, note: str = "") -> pb.JobWatts:
    return pb.JobWatts(job_id=job.key.job_id, user=job.request.user, name=job.request.name, watts=watts, note=note)


def _first(claims: Iterable[Claim]) -> Iterator[pb.JobWatts]:
    return (_listed(claim.queued.job, claim.reserve_w) for claim in islice(claims, SHOWN_JOBS))


def _add_jobs(core: Core, live: Live, plan: Plan, outlook: Outlook, reply: pb.BudgetReply) -> None:
    reply.guard_w = plan.decision.guard_w
    found = standing(plan.claims, plan.domains, reply.guard_w, plan.budget, core.site)
    for state, reserved_w, free_w in zip(reply.domains, found.reserved_w, found.free_w, strict=True):
        state.reserved_w, state.free_w = reserved_w, free_w
    reply.blocked_count = len(found.blocked)
    reply.blocked.extend(_first(found.blocked))
    reply.never_fit.extend(_first(never_fit(core, found.subject, plan.domains)))
    started = {
        c.queued.job.key: c for c in takewhile(lambda c: c.queued.job.state is not JobState.PENDING, plan.claims)
    }
    flags = {key: watched.flags for key in started if (watched := core.watched.get(key))}
    reply.would_have_waited.extend(_first(claim for key, claim in started.items() if WOULD_WAIT in flags.get(key, ())))
    for shed in plan.decision.shed if live.ingest.caps else ():
        note = f"to {shed.target_node_w:.0f} W a node; risk to its time limit: {shed.time_limit_risk}"
        reply.capped.append(_listed(started[shed.key].queued.job, shed.shed_w, note))
    fixed_w = plan.domains[0].fixed_w
    reply.outlook.CopyFrom(
        pb.Outlook(
            power_w=outlook.power_w + fixed_w,
            shortfall_w=outlook.shortfall_w,
            capped_w=outlook.capped_w + fixed_w,
            expected_s=outlook.expected_s,
            latest_s=outlook.latest_s,
            jobs=[
                _listed(started[each.key].queued.job, each.power_w, "measured" if each.measured else "reserved")
                for each in outlook.jobs[:SHOWN_JOBS]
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
