"""The machine at a glance, for `top` and for metrics. The queue is walked once a round, however often they ask."""

import contextlib
import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hpcpower.app.caller import Caller
from hpcpower.app.claims import mode_of, never_fit
from hpcpower.app.core import Core
from hpcpower.app.enforcement import Plan
from hpcpower.app.live import Live
from hpcpower.budget.domains import Domain
from hpcpower.budget.updates import Claim, first_fit
from hpcpower.domain.budget import Budget, Mode
from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W, JobState, RunKey
from hpcpower.domain.site import Site
from hpcpower_proto.v1 import usage_pb2 as pb
from hpcpower_proto.v1.telemetry_pb2 import POWER_SCOPE_COMPONENTS, POWER_SCOPE_NODE

SHOWN_JOBS = 50
# A round that is stuck with the lock must not silence the metrics that would tell of it.
LOCK_WAIT_S = 1.0

_latest: WeakKeyDictionary[Core, tuple[Plan | None, pb.OverviewReply]] = WeakKeyDictionary()
_walking = threading.Lock()


class Standing(NamedTuple):
    """The first two are by domain."""

    reserved_w: list[float]
    free_w: list[float]
    subject: list[Claim]  # pending in a partition where the budget counts
    blocked: list[Claim]  # those of them that could start, but that the free watts do not admit


def standing(
    claims: Sequence[Claim], domains: Sequence[Domain], guard_w: float, budget: Budget, site: Site
) -> Standing:
    started = [claim for claim in claims if claim.queued.job.state is not JobState.PENDING]
    pending = claims[len(started) :]
    kinds = {claim.queued.partitions: claim.queued for claim in pending}
    counted = {names for names, queued in kinds.items() if mode_of(budget, queued) is not Mode.ANNOTATE}
    found = Standing([], [], [claim for claim in pending if claim.queued.partitions in counted], [])
    ready = [claim for claim in found.subject if claim.queued.eligible]
    admitted = []
    for domain in domains:
        usable_w = domain.usable_w
        reserved_w = sum(claim.reserve_w * domain.share(claim.queued, site) for claim in started)
        found.reserved_w.append(reserved_w)
        found.free_w.append(max(usable_w - reserved_w - guard_w * usable_w / max(domains[0].usable_w, 1), 0))
        needs_w = (
            (min(c.reserve_w, usable_w) if c.overridden else c.reserve_w) * domain.share(c.queued, site) for c in ready
        )
        admitted.append(first_fit(needs_w, found.free_w[-1]))
    found.blocked.extend(claim for claim, *fits in zip(ready, *admitted, strict=True) if False in fits)
    return found


def overview(core: Core, _query: pb.OverviewQuery, caller: Caller) -> pb.OverviewReply:
    caller.require_admin()
    if core.live is None:
        raise UnavailableError("only a running daemon knows the present; start hpcpowerd")
    reply = glance(core, core.live)
    with contextlib.suppress(UnavailableError):
        reply.forecast.CopyFrom(core.live.forecasting.answer("", caller))
    return reply


def glance(core: Core, live: Live) -> pb.OverviewReply:
    partitions = {*core.site.partitions} - {core.config.budget.holder_partition}
    modes = set(map(core.budget.mode_of, partitions or [""]))
    reply = pb.OverviewReply(
        cluster=core.site.cluster,
        acting=live.acting,
        mode="disabled" if core.disabled else ", ".join(sorted(modes)),
        polled_s=live.tracker.polled_s,
        problems=core.problems.copy(),
    )
    if plan := live.enforcer.plan:
        with _walking:
            if _latest.get(core, (None,))[0] is not plan and (fresh := _of_round(core, live, plan)):
                _latest[core] = plan, fresh
            reply.MergeFrom(_latest[core][1] if core in _latest else pb.OverviewReply())
    _add_nodes(core, live, reply)
    return reply


def _of_round(core: Core, live: Live, plan: Plan) -> pb.OverviewReply | None:
    found = standing(plan.claims, plan.domains, plan.decision.guard_w, plan.budget, core.site)
    tasks: Counter[JobState] = Counter()
    for claim in plan.claims:
        tasks[claim.queued.job.state] += claim.queued.tasks
    reply = pb.OverviewReply(
        running_jobs=tasks[JobState.RUNNING],
        pending_jobs=tasks[JobState.PENDING],
        waiting_jobs=sum(claim.queued.tasks for claim in found.blocked),
        never_fit_jobs=len(never_fit(core, found.subject, plan.domains)),
        capped_jobs=len({job_id for caps in live.ingest.caps.values() for job_id in caps}),
        guard_w=plan.decision.guard_w,
    )
    for domain, reserved_w, free_w in zip(plan.domains, found.reserved_w, found.free_w, strict=True):
        amounts = {name: getattr(domain, name) for name in ("budget_w", "allowed_w", "fixed_w")}
        reply.domains.add(name=domain.name, reserved_w=reserved_w, free_w=free_w, **amounts)
    held_w = {c.queued.job.key: c.reserve_w for c in plan.claims if c.queued.job.state is JobState.RUNNING}
    if not core.lock.acquire(timeout=LOCK_WAIT_S):
        return None
    try:
        outlook = core.engine.outlook(core.clock(), float("inf"))
        largest = [job.key for job in outlook.jobs if job.key in held_w][:SHOWN_JOBS]
        reply.largest.extend(_listed(core, live, [(key, held_w[key]) for key in largest]))
        reply.waiting.extend(_listed(core, live, [(c.queued.job.key, c.reserve_w) for c in found.blocked[:SHOWN_JOBS]]))
        jobs, mape_pct, coverage = core.engine.learner.accuracy()
    finally:
        core.lock.release()
    power_w = outlook.power_w + plan.domains[0].fixed_w if plan.domains else None
    reply.MergeFrom(pb.OverviewReply(power_w=power_w, scored_jobs=jobs, mape_pct=mape_pct, bound_coverage=coverage))
    return reply


def _listed(core: Core, live: Live, reserves_w: Sequence[tuple[RunKey, float]]) -> list[pb.JobUse]:
    since_s, listed = core.clock() - core.config.control.stale_s, []
    for key, reserve_w in reserves_w:
        if watched := core.watched.get(key):
            job, reading = watched.queued.job, live.readings.get(key)
            listed.append(
                pb.JobUse(
                    job_id=key.job_id,
                    user=job.request.user,
                    name=job.request.name,
                    nodes=job.request.nodes,
                    since_s=job.start_s or key.submit_s,
                    reserve_w=reserve_w,
                    predicted_node_w=core.engine.active[key].prediction.avg_node_w,
                    now_node_w=reading.node_w if reading and reading.time_s >= since_s else None,
                    flags=sorted(watched.flags),
                )
            )
    return listed


def _add_nodes(core: Core, live: Live, reply: pb.OverviewReply) -> None:
    since_s, states = core.clock() - core.config.control.stale_s, core.node_states
    powers_w: dict[int, list[float]] = {POWER_SCOPE_NODE: [], POWER_SCOPE_COMPONENTS: []}
    reporting = silent = troubled = 0
    for name, report in live.ingest.nodes.copy().items():
        if (sample := report.sample) and report.sample_s >= since_s:
            reporting += 1
            troubled += bool(report.problems)
            if sample.scope in powers_w and 0 < sample.node_w <= MAX_PLAUSIBLE_NODE_W:
                powers_w[sample.scope].append(sample.node_w)
        # A node that is switched off, or has left the cluster, owes no word.
        elif not states or (name in states and states[name].powered):
            silent += 1
    measured_w, components_w = (sum(each) if each else None for each in powers_w.values())
    reply.reporting_nodes, reply.silent_nodes, reply.troubled_nodes = reporting, silent, troubled
    reply.MergeFrom(pb.OverviewReply(measured_w=measured_w, components_w=components_w))
