"""Marks running jobs that an administrator may want to look at. A mark stays with the job."""

from collections.abc import Iterator, Mapping

import structlog

from hpcpower.app.claims import mode_of
from hpcpower.app.core import Core
from hpcpower.app.enforcement import Plan
from hpcpower.app.ingest import Ingest
from hpcpower.domain.budget import Mode
from hpcpower.domain.job import JobState, RunKey
from hpcpower.domain.prediction import Basis, Prediction
from hpcpower.domain.reading import Reading

FAR_ABOVE = 1.2  # times the bound on its maximum
FAR_BELOW = 0.5  # times its minimum
WOULD_WAIT = "would-have-waited"

log = structlog.get_logger()


def flag_jobs(core: Core, plan: Plan, readings: Mapping[RunKey, Reading], ingest: Ingest) -> list[RunKey]:
    """Returns the jobs that got a new mark. Call with the lock."""
    marked = []
    for key, flag in (*_by_power(core, readings, ingest), *_in_shadow(core, plan)):
        watched = core.watched[key]
        if flag not in watched.flags:
            watched.flags |= {flag}
            marked.append(key)
            log.info("job flagged", job=key.job_id, flag=flag)
    return marked


def _by_power(core: Core, readings: Mapping[RunKey, Reading], ingest: Ingest) -> Iterator[tuple[RunKey, str]]:
    for key, watched in core.watched.items():
        job = watched.queued.job
        if job.state is not JobState.RUNNING:
            continue
        if ingest.gpus_idle_s(watched.queued.node_job_id) >= core.config.telemetry.idle_gpu_s:
            yield key, "idle-gpus"
        if reading := readings.get(key):
            settled = reading.time_s - (job.start_s or 0) >= core.config.control.settle_s
            if flag := _outside(core.engine.active[key].prediction, reading, settled):
                yield key, flag


def _outside(prediction: Prediction, reading: Reading, settled: bool) -> str:
    if reading.node_w > FAR_ABOVE * prediction.upper_max_node_w:
        return "far-above"
    sound = settled and not reading.lower_bound and prediction.basis is not Basis.GUESS
    return "far-below" if sound and reading.node_w < FAR_BELOW * prediction.min_node_w else ""


def _in_shadow(core: Core, plan: Plan) -> Iterator[tuple[RunKey, str]]:
    """The latest starters among the jobs that together pass the budget."""
    running = [claim for claim in plan.claims if claim.queued.job.state is JobState.RUNNING]
    running.sort(key=lambda claim: (claim.queued.job.start_s, claim.queued.job.key.submit_s, claim.queued.node_job_id))
    recently_s = core.clock() - 3 * core.config.scheduler.poll_interval_s - 1
    for domain in plan.domains:
        free_w = float(domain.usable_w)
        for claim in running:
            need_w, job = claim.reserve_w * domain.share(claim.queued, core.site), claim.queued.job
            if (
                need_w > max(free_w, 0)
                and (job.start_s or 0) >= recently_s
                and mode_of(plan.budget, claim.queued) is Mode.SHADOW
            ):
                yield job.key, WOULD_WAIT
            elif WOULD_WAIT not in core.watched[job.key].flags:
                free_w -= need_w
