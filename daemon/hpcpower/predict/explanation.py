"""Why a job got its figure."""

import heapq
from collections.abc import Mapping, Reversible
from typing import NamedTuple

from hpcpower.domain.job import Job, Request, RunKey
from hpcpower.domain.prediction import Prediction
from hpcpower.predict.traits import traits

SHOWN_JOBS = 5
LEAST_WEIGHT = 0.01


class SimilarJob(NamedTuple):
    key: RunKey
    user: str
    name: str
    nodes: int
    avg_node_w: float
    similarity: float  # the share of tokens and fields in common


class Explanation(NamedTuple):
    """Weights are shares of 1, largest first. `fields` divides up the source called "model"."""

    prediction: Prediction
    similar: tuple[SimilarJob, ...]
    sources: tuple[tuple[str, float], ...]
    fields: tuple[tuple[str, float], ...]


def ranked(weights: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    total = sum(weights.values())
    shares = ((name, weight / total) for name, weight in weights.items() if weight > LEAST_WEIGHT * total)
    return tuple(sorted(shares, key=lambda share: -share[1]))


def similar_jobs(request: Request, jobs: Reversible[Job]) -> tuple[SimilarJob, ...]:
    marks = set(traits(request).marks)
    found = []
    for job in reversed(jobs):
        key, other, label = job.key, job.request, job.label
        if label is not None:
            theirs = traits(other).marks
            similarity = len(marks.intersection(theirs)) / len(marks.union(theirs))
            found.append(SimilarJob(key, other.user, other.name, other.nodes, label.avg_node_w, similarity))
    return tuple(heapq.nlargest(SHOWN_JOBS, found, key=lambda job: job.similarity))
