"""The yardsticks beside a replay: the published models under the paper's protocol, and simple run time rules."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np

from hpcpower.domain.job import Job
from hpcpower.learning.forest import Array
from hpcpower.predict.published import NEIGHBOURS, Embedder, fit_published
from hpcpower.predict.settings import DAY_S, ModelSettings
from hpcpower.replay.history import Step, events


def published_watts(
    jobs: Sequence[Job],
    fit_times_s: Array,
    settings: ModelSettings,
    embedder: Embedder | None,
    progress: Callable[[float], None],
) -> Array:
    """Minimum, average and maximum for each job, from a fit at its own entry of `fit_times_s`; NaN where that is."""
    watts = np.full((len(jobs), 3), np.nan)
    labelled = sorted((job for job in jobs if job.label), key=lambda job: job.end_s or 0)
    ends_s = np.array([job.end_s for job in labelled])
    moments_s = np.unique(fit_times_s[np.isfinite(fit_times_s)])
    model = None
    for done, now_s in enumerate(moments_s):
        progress(done / len(moments_s))
        first, last = np.searchsorted(ends_s, [now_s - settings.window_days * DAY_S, now_s])
        if last - first >= NEIGHBOURS:
            model = fit_published(settings.name, labelled[first:last][-settings.max_jobs :], embedder)
        if model is None:
            continue
        places = np.flatnonzero(fit_times_s == now_s).tolist()
        answers = {}
        for request in {jobs[place].request for place in places}:
            avg, _, _, above, below, _ = (figure or 0.0 for figure in model.estimate(request, embedder))
            answers[request] = (math.exp(avg - below), math.exp(avg), math.exp(avg + above))
        watts[places] = [answers[jobs[place].request] for place in places]
    return watts


def last_two_runtimes_s(jobs: Sequence[Job]) -> Array:
    """The mean of the user's last two finished jobs, within the time limit (Tsafrir et al., 2007)."""
    last: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=2))
    guesses = {}
    for _, step, job in events(jobs):
        runs = last[job.request.user]
        if step is Step.SUBMIT and runs:
            guesses[job.key] = sum(runs) / len(runs)
        elif step is Step.END and job.runtime_s:
            runs.append(job.runtime_s)
    pairs = np.array([(guesses.get(job.key), job.request.time_limit_s) for job in jobs], float)
    return np.asarray(np.fmin(*pairs.T))
