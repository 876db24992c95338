"""Brings the predictions in jobs' comments up to date."""

from collections.abc import Iterable

from hpcpower.app.core import Core
from hpcpower.budget.updates import Claim
from hpcpower.domain.job import JobState
from hpcpower.domain.note import new_token, read_note, with_note, write_note
from hpcpower.domain.queue import JobChange

WORTH_REWRITING = 0.1
MAX_COMMENT_BYTES = 1024  # Slurm refuses a longer one


def stale_notes(core: Core, claims: Iterable[Claim]) -> list[JobChange]:
    """For jobs that slipped in without a note, and for those running or about to whose figure has moved."""
    changes: list[JobChange] = []
    for claim in claims:
        queued = claim.queued
        if len(changes) >= core.config.scheduler.updates_per_poll:
            break
        if queued.fixed:
            continue
        if "hpcpower[" in queued.comment and not claim.at_head and queued.job.state is JobState.PENDING:
            continue
        note, prediction = read_note(queued.comment), core.engine.active[queued.job.key].prediction
        if note is None or abs(note.avg_node_w - prediction.avg_node_w) > WORTH_REWRITING * note.avg_node_w + 1:
            text = write_note(prediction, note.token if note else new_token())
            if len((comment := with_note(queued.comment, text)).encode(errors="replace")) <= MAX_COMMENT_BYTES:
                changes.append(JobChange(queued, comment=comment))
    return changes
