"""Synthetic jobs with phases: each kind is cool, then hot, then cool, at ages of its own."""

import numpy as np

from hpcpower.domain.job import Job, JobState, Label, Request, RunKey

START_S = 1_700_000_100
STEP_S = 300
KINDS = {"mesh": (4, 9, 12), "solve": (7, 12, 16), "fold": (2, 6, 14)}


def phased_jobs(count, every_s=600, seed=0):
    """Finished jobs, and their curves by job id."""
    random = np.random.default_rng(seed)
    jobs, curves = [], {}
    for number in range(count):
        name = list(KINDS)[random.integers(len(KINDS))]
        rise, fall, steps = KINDS[name]
        start_s, ages = START_S + number * every_s, np.arange(steps)
        node_w = np.where((ages >= rise) & (ages < fall), 400.0, 200.0) + random.normal(0, 2, steps)
        request = Request(user=f"user-{name}", name=name, nodes=2)
        key = RunKey("", str(number), start_s - 900)
        jobs.append(Job(key, request, JobState.ENDED, start_s, start_s + steps * STEP_S, Label(node_w.mean())))
        curves[key.job_id] = (start_s + (ages + 1) * STEP_S, node_w)
    return jobs, curves
