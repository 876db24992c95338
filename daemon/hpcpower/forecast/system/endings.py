"""The chance that a running job ends soon, from how long similar jobs that reached its age went on."""

from collections.abc import Sequence

import numpy as np

from hpcpower.domain.job import Job
from hpcpower.learning.forest import Array
from hpcpower.predict.traits import BATCH, NODE_KIND, SAME_NAME, SIZE, USER_AND_SIZE, group_keys

RUNS = 50_000
LEVELS = (NODE_KIND, SIZE, USER_AND_SIZE, SAME_NAME, BATCH)
# What the wider group's figure counts for, in jobs.
PRIOR_JOBS = 3.0
# A group and a time share one integer, so that one sorted array serves all groups.
_TIME_BITS = 26
_LONGEST_S = 2**_TIME_BITS - 1


def groups_of(job: Job) -> list[int]:
    keys = group_keys(job.request, job.key.submit_s)
    return [(hash(keys[level]) % 2**36) << _TIME_BITS for level in LEVELS]


class Endings:
    def __init__(self) -> None:
        self._runs = np.zeros((len(LEVELS), RUNS), np.int64)
        self._count = 0

    def finished(self, job: Job) -> None:
        if job.runtime_s is not None and job.runtime_s >= 0:
            self._runs[:, self._count % RUNS] = [group + min(job.runtime_s, _LONGEST_S) for group in groups_of(job)]
            self._count += 1

    def chances(self, groups: Sequence[Sequence[int]], ages_s: Array, limits_s: Array, within_s: Array) -> Array:
        """(jobs, len(within_s)), for all running jobs at once: those older than a job show that it may last."""
        ages = np.clip(ages_s, 0, _LONGEST_S).astype(np.int64)[:, None]
        later = np.minimum(ages + within_s.astype(np.int64), _LONGEST_S)
        # With no history, a job is taken to be anywhere in its life.
        chance = within_s / (ages + within_s + within_s[-1])
        for level, group in enumerate(np.array(groups, np.int64).reshape(-1, len(LEVELS)).T[..., None]):
            runs, running = np.sort(self._runs[level, : self._count]), np.sort((group + ages).ravel())
            passed = np.searchsorted(runs, group + ages)
            ended = np.searchsorted(runs, group + later) - passed
            reached = np.searchsorted(runs, group + _LONGEST_S) - passed
            older = np.searchsorted(running, group + _LONGEST_S) - np.searchsorted(running, group + later)
            chance = (ended + PRIOR_JOBS * chance) / (reached + older + PRIOR_JOBS)
        return np.where(later >= limits_s[:, None], 1.0, np.maximum.accumulate(chance, axis=1))
