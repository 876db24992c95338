"""Keeps the store's size bounded."""

from hpcpower.app.core import Core
from hpcpower.engine.curves import coarsened

DAY_S = 86400
SUBMISSION_DAYS = 7
STREAM_DAYS = 90
UNCLAIMED_DAYS = 7


def tidy(core: Core) -> None:
    now_s, settings, store = core.clock(), core.config.telemetry, core.store
    with core.lock:
        guard = core.engine.guard_state()
        tokens = {watched.token for watched in core.watched.values()}
        oldest_s = min((tracked.job.start_s or now_s for tracked in core.engine.active.values()), default=now_s)
    store.documents.put("guard", guard)
    if core.live and core.live.tracker.polled_s is None and core.config.scheduler.kind != "none":
        return  # what is still in use is not known yet
    store.submissions.forget(now_s - SUBMISSION_DAYS * DAY_S, tokens)
    store.curves.coarsen(now_s - settings.fine_days * DAY_S, settings.coarse_step_s, coarsened)
    store.curves.forget(
        curves_before_s=now_s - settings.keep_days * DAY_S,
        streams_before_s=now_s - STREAM_DAYS * DAY_S,
        unclaimed_before_s=oldest_s - UNCLAIMED_DAYS * DAY_S,
    )
