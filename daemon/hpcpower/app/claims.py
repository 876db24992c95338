"""What each queued job should hold: the engine's reservation, and what only the scheduler's view adds to it."""

from collections.abc import Iterable, Sequence

from hpcpower.app.annotate import answer, starting_w
from hpcpower.app.core import Core
from hpcpower.app.models import surroundings
from hpcpower.budget.domains import Domain
from hpcpower.budget.preemption import may_preempt, victims_w
from hpcpower.budget.updates import Claim
from hpcpower.domain.budget import Budget, Mode
from hpcpower.domain.job import JobState
from hpcpower.domain.queue import QueuedJob


def in_order(core: Core) -> tuple[list[QueuedJob], list[QueuedJob]]:
    """The jobs on the machine, and the waiting ones with the next to start first."""
    started: list[QueuedJob] = []
    waiting: list[QueuedJob] = []
    for watched in core.watched.values():
        (waiting if watched.queued.job.state is JobState.PENDING else started).append(watched.queued)
    waiting.sort(key=lambda queued: (not queued.eligible, -queued.priority, queued.job.key.submit_s))
    return started, waiting


def head_of(core: Core, waiting: Sequence[QueuedJob]) -> list[QueuedJob]:
    return [queued for queued in waiting[: core.config.scheduler.queue_head] if queued.eligible]


def mode_of(budget: Budget, queued: QueuedJob) -> Mode:
    """Of several partitions, the strictest."""
    modes = {budget.mode_of(partition) for partition in queued.partitions}
    return next((mode for mode in (Mode.ENFORCE, Mode.SHADOW) if mode in modes), Mode.ANNOTATE)


def override_w(budget: Budget, queued: QueuedJob) -> float | None:
    """One on an array or a heterogeneous job serves all its parts."""
    job_id = queued.job.key.job_id
    return budget.overrides.get(job_id, budget.overrides.get(job_id.replace("+", "_").partition("_")[0]))


def claims_of(
    core: Core, budget: Budget, started: Sequence[QueuedJob], waiting: Sequence[QueuedJob], *, reclaim: bool
) -> list[Claim]:
    """Without `reclaim`, a running job keeps at least its bound."""
    active, around = core.engine.active, surroundings(core)
    enforced = {
        names: mode_of(budget, q) is Mode.ENFORCE
        for names, q in {q.partitions: q for q in (*started, *waiting)}.items()
    }
    claims = []
    for queued in started:
        tracked = active[queued.job.key]
        reserve_w = tracked.reserve_w
        unproven = tracked.measured_w is None or tracked.throttled
        if queued.job.state is JobState.RUNNING and (not reclaim or (unproven and not around.whole_node_labels)):
            reserve_w = max(reserve_w, starting_w(tracked.job.request, tracked.prediction, around))
        claims.append(Claim(queued, reserve_w, enforced[queued.partitions]))
    head = head_of(core, waiting)
    urgent = [queued for queued in head if may_preempt(queued, core.site)]
    running = [(claim.queued, claim.reserve_w) for claim in claims if claim.queued.job.state is JobState.RUNNING]
    credits_w = victims_w(urgent, running, core.site, core.node_states) if urgent else {}
    asleep = _asleep(core)
    for place, queued in enumerate(waiting):
        tracked = active[queued.job.key]
        request = tracked.job.request
        reserve_w = tracked.bound_w if around.whole_node_labels else starting_w(request, tracked.prediction, around)
        if place < len(head) and (others := [name for name in queued.partitions if name != request.partition]):
            requests = [request._replace(partition=name) for name in others]
            reserve_w = max(reserve_w, answer(requests, core.engine.learner.predict, around, core.clock()).reserve_w)
        if asleep:
            reserve_w += tracked.hardware.idle_node_w * min(asleep.get(request.partition, 0), request.nodes)
        most_w = override_w(budget, queued) if budget.overrides else None
        reserve_w = max(max(reserve_w, 1.0) - credits_w.get(queued.job.key.job_id, 0.0), 0.0)
        reserve_w = reserve_w if most_w is None else min(reserve_w, most_w)
        claims.append(Claim(queued, reserve_w, enforced[queued.partitions], place < len(head), most_w is not None))
    return claims


def _asleep(core: Core) -> dict[str, int]:
    """By partition, the nodes that a job might wake, whose idle draw is not counted yet."""
    off = {name for name, state in core.node_states.items() if not state.powered}
    return {name: len(off & partition.nodes) for name, partition in core.site.partitions.items()} if off else {}


def never_fit(core: Core, claims: Iterable[Claim], domains: Sequence[Domain]) -> list[Claim]:
    smallest_w = min((domain.limit_w for domain in domains), default=float("inf"))
    return [
        claim
        for claim in claims
        if claim.reserve_w > smallest_w - 1
        and claim.queued.job.state is JobState.PENDING
        and not claim.overridden
        and any(claim.reserve_w * domain.share(claim.queued, core.site) > domain.limit_w - 1 for domain in domains)
    ]
