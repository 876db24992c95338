"""Keeps the engine and the store in step with the scheduler's queue."""

from collections.abc import Sequence

from hpcpower.app.core import Core, Watched
from hpcpower.app.outcomes import Outcomes
from hpcpower.domain.job import Job, JobState, Request, RunKey
from hpcpower.domain.note import read_note
from hpcpower.domain.queue import Queue, QueuedJob
from hpcpower.store.database import in_parts
from hpcpower.store.jobs import Record

# Between these, other threads get the engine.
JOBS_PER_TURN = 500
# A job that has left the queue is taken to have ended now, unless we last looked longer ago than this.
MAX_END_ERROR_S = 300


class Tracker:
    def __init__(self, core: Core, outcomes: Outcomes) -> None:
        self._core = core
        self._outcomes = outcomes
        self._shown: dict[RunKey, QueuedJob] = {}
        # Those that were waiting or running when the daemon stopped.
        self._earlier = {record.job.key: record for record in core.store.jobs.unfinished()}
        self._unsaved: dict[RunKey, Record] = {}
        self._revived: list[RunKey] = []  # measured and closed, and then in the queue again
        self.polled_s: float | None = None

    def update(self, queue: Queue, now_s: float) -> None:
        core = self._core
        shown = {queued.job.key: queued for queued in queue.jobs}
        # Ends first, so that a job is predicted knowing of those that ended before it was seen.
        changed = [queued for key, queued in shown.items() if self._shown.get(key) is not queued]
        changed.sort(key=lambda queued: queued.job.state is not JobState.ENDED)
        for part in in_parts(changed, JOBS_PER_TURN):
            asked, stored = self._recall([queued for queued in part if queued.job.key not in core.watched])
            with core.lock:
                for queued in part:
                    self._take(queued, asked, stored.get(queued.job.key), now_s)
                    self._shown[queued.job.key] = queued
        with core.lock:
            for key in [key for key in (*core.watched, *self._earlier) if key not in shown]:
                self._vanished(key, now_s)
            core.holders = queue.holders
        self._shown, self._earlier, self.polled_s = shown, {}, now_s

    def flush(self) -> None:
        """Apart from `update`, so that a store that cannot be written does not stop the budget from being held."""
        store = self._core.store
        while self._revived:
            store.jobs.set_aside(self._revived[-1])
            self._revived.pop()
        store.jobs.save(record for key, record in self._unsaved.items() if key in self._core.watched)
        self._unsaved.clear()

    def changed(self, key: RunKey) -> None:
        """Call with the lock, after a change to the job's prediction or flags."""
        watched, tracked = self._core.watched[key], self._core.engine.active[key]
        record = Record(tracked.job, watched.queued.node_job_id, tracked.prediction, None, watched.flags)
        self._unsaved[key] = record

    def _recall(self, new: Sequence[QueuedJob]) -> tuple[dict[str, Request], dict[RunKey, Record]]:
        store = self._core.store
        tokens = {note.token for queued in new if (note := read_note(queued.comment))}
        return store.submissions.requests(tokens), store.jobs.get([queued.job.key for queued in new])

    def _take(self, queued: QueuedJob, asked: dict[str, Request], stored: Record | None, now_s: float) -> None:
        core, key = self._core, queued.job.key
        watched = core.watched.get(key)
        if watched is None:
            if queued.job.state is JobState.ENDED and self._ended_before(key, stored):
                return
            self._outcomes.withdraw(key)
            if stored and stored.energy_j is not None:  # a controller that crashes forgets its last seconds
                self._revived.append(key)
            watched = core.watched[key] = self._joined(queued, asked)
        elif watched.queued.job is queued.job:  # only its priority or reason has changed
            watched.queued = queued
            return
        watched.queued = queued
        job = queued.job._replace(request=as_asked(queued.job, watched.asked))
        if job.state is JobState.PENDING:
            watched.asked = job.request
        if job.state is JobState.ENDED:
            self._end(job, now_s)
        else:
            before = core.engine.active.get(key)
            unchanged = before is not None and before.job == job
            core.engine.observe(job, now_s)
            if not unchanged:
                self.changed(key)

    def _ended_before(self, key: RunKey, stored: Record | None) -> bool:
        known = self._shown[key].job if key in self._shown else stored and stored.job
        return known is not None and known.state is JobState.ENDED

    def _joined(self, queued: QueuedJob, asked: dict[str, Request]) -> Watched:
        note, earlier = read_note(queued.comment), self._earlier.get(queued.job.key)
        watched = Watched(queued, note.token if note else "")
        if earlier:
            watched.asked, watched.flags = earlier.job.request, earlier.flags
        # A comment can be copied, but another user's submission is not this job's.
        elif (request := asked.get(watched.token)) and request.user == queued.job.request.user:
            watched.asked = request
        return watched

    def _end(self, job: Job, now_s: float) -> None:
        core = self._core
        watched, earlier = core.watched.pop(job.key), self._earlier.get(job.key)
        if job.key not in core.engine.active and job.start_s is not None and not earlier:
            # It came and went between two looks. Its prediction is still worth scoring.
            core.engine.observe(job._replace(state=JobState.PENDING, start_s=None, end_s=None), now_s)
        tracked = core.engine.active.get(job.key)
        prediction = tracked.prediction if tracked else earlier and earlier.prediction
        core.engine.release(job.key, now_s)
        self._outcomes.ended(Record(job, watched.queued.node_job_id, prediction, None, watched.flags))

    def _vanished(self, key: RunKey, now_s: float) -> None:
        core = self._core
        if key in core.watched:
            self.changed(key)
            del core.watched[key]
            record = self._unsaved.pop(key)
        else:
            record = self._earlier[key]
        job = record.job._replace(state=JobState.ENDED, end_s=int(now_s))
        if self.polled_s is None or now_s - self.polled_s > MAX_END_ERROR_S:
            record = record._replace(flags=record.flags | {"end-unseen"})
        core.engine.release(key, now_s)
        self._outcomes.ended(record._replace(job=job))


def as_asked(job: Job, asked: Request | None) -> Request:
    """Learning must see a job as the plugin will see the next one: by what was asked, not by what was granted."""
    shown = job.request
    if asked is None:
        return shown
    if job.start_s is None and (shown.nodes, shown.cpus) != (asked.nodes, asked.cpus):
        return shown._replace(script_tokens=asked.script_tokens)  # it has been resized
    return shown._replace(
        cpus=asked.cpus,
        gpus=max(shown.gpus, asked.gpus),
        mem_mb=asked.mem_mb,
        script_tokens=asked.script_tokens,
    )
