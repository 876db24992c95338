"""Fits the default model."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hpcpower.learning.forest import Array, Forest, Tree
from hpcpower.learning.growing import boosted_trees
from hpcpower.predict.boosted import BoostedModel, set_terms, term_places
from hpcpower.predict.examples import Example
from hpcpower.predict.recent import ABSENT, COLUMNS
from hpcpower.predict.traits import traits

MAX_TERMS = 48
MAX_ROWS = 12_000
_TREES = {"objective": "reg:quantileerror", "max_depth": 6, "eta": 0.15, "max_bin": 64, "min_child_weight": 5}


def fit_boosted(examples: Sequence[Example]) -> BoostedModel:
    kept = examples[-MAX_ROWS:]
    counts = Counter(term for job, _ in kept for term in traits(job.request).terms)
    terms = [term for term, _ in counts.most_common(MAX_TERMS)]
    places = term_places(terms)
    jobs = [job for job, rows in kept for _ in rows]
    inputs = np.full((len(jobs), len(COLUMNS) + len(terms)), ABSENT, np.float32)
    inputs[:, : len(COLUMNS)] = [row for _, rows in kept for row in rows]
    for row, job in zip(inputs, jobs, strict=True):
        set_terms(row, job.request, places)
    avg, low, high = np.log(np.array([job.label[:3] if job.label else [None] * 3 for job in jobs], float).clip(1)).T
    run_s = np.array([job.runtime_s for job in jobs], float)
    truths = {"avg": avg, "upper": avg, "above": high - avg, "below": avg - low, "runtime_s": run_s}
    outputs = {name: _grow(name, inputs, truth) for name, truth in truths.items() if np.isfinite(truth).sum() >= 20}
    forest = Forest.of(list(outputs.values()))
    return BoostedModel(terms, list(outputs), forest, len(examples), examples[-1].job.end_s or 0)


def _grow(name: str, inputs: Array, truth: Array) -> list[Tree]:
    known = np.isfinite(truth)
    options = {**_TREES, "quantile_alpha": 0.95 if name == "upper" else 0.5}
    return boosted_trees(inputs[known], truth[known], None, options, 40)
