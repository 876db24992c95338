"""Fits the default model."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.learning.forest import Array, Forest, Tree
from hpcpower.learning.growing import boosted_trees
from hpcpower.predict.boosted import BoostedModel, set_terms, term_places
from hpcpower.predict.examples import Example
from hpcpower.predict.recent import ABSENT, COLUMNS, POWER_COLUMNS
from hpcpower.predict.traits import BATCH_S, GROUPS, SAME_NAME, SIZE, USER_AND_SIZE, traits

MAX_TERMS = 48
SAMPLED_JOBS = 4000
MIN_ROWS = 20
MIN_LEAF_ROWS = 25
RUNTIME_LEAF_ROWS = 80  # run times are far noisier than watts
BINS = 64
SHORT_JOB_S = 600
# Above the 95% that is promised, since trees miss more often on new jobs than on those that they learnt from.
UPPER_QUANTILE = 0.96
# A batch of n jobs counts as n to this power: its jobs are far from independent.
BATCH_POWER = 0.6
# All node-hours together count this many times as much as all jobs.
NODE_HOURS_WEIGHT = 3.0

_TREES = {
    "objective": "reg:quantileerror",
    "max_depth": 5,
    "max_bin": BINS,
    "colsample_bynode": 0.4,
}


def _columns(groups: Sequence[str], without: Sequence[str] = ()) -> list[int]:
    chosen = (source in groups or source not in GROUPS for source, _ in COLUMNS)
    return [place for place, wanted in enumerate(chosen) if wanted and COLUMNS[place][1] not in without]


_RUNTIME_ONLY = ("runs", "before_s", "usual_s", "median_s", "lasting_s")
# A broad group's figures change with time alone, and trees that see them learn the calendar by heart.
_POWER = _columns(GROUPS[:SAME_NAME], ("above", "below", "tokens above", "tokens below", *_RUNTIME_ONLY))
_REQUEST = _columns((), ("tokens", "tokens above", "tokens below", "wait"))
_EXTREMES = _columns(GROUPS[: SAME_NAME + 1], _RUNTIME_ONLY)
_RUNTIME = _columns(GROUPS[:SIZE], (*POWER_COLUMNS, "tokens", "tokens above", "tokens below"))
_USUAL_RUNTIME = [COLUMNS.index((GROUPS[USER_AND_SIZE], figure)) for figure in ("usual_s", "elapsed")]


class _Sample(NamedTuple):
    """A job has a row for its submission and, if it waited, one for its start."""

    inputs: Array
    watts: Array  # logarithms of the average, the minimum and the maximum
    runtime_s: Array
    by_job: Array
    by_node_hours: Array
    waited: Array


def fit_boosted(examples: Sequence[Example], *, for_trial: bool = False) -> BoostedModel:
    """A trial compares averages alone, so a model that is only for one gives nothing else."""
    step = len(examples) // SAMPLED_JOBS + 1
    counts = Counter(term for job, _ in examples[::step] for term in traits(job.request).terms)
    terms = [term for term, _ in counts.most_common(MAX_TERMS)]
    outputs: dict[str, list[Tree]] = {}
    labelled = [each for each in examples if each.job.label]
    if len(labelled) >= MIN_ROWS:
        sample = _sample(labelled, terms)
        avg, low, high = sample.watts.T
        # Dividing by the truth turns absolute error into percentage error. Once a job starts, its watts are
        # what a budget rests on, so there the node-hours count for more, and in watts.
        relative = np.exp(avg.mean() - avg)
        heavy = NODE_HOURS_WEIGHT * sample.by_node_hours
        weights = sample.by_job * relative + heavy * np.where(sample.waited, 1.5, relative)
        outputs["avg"] = _grow(sample, _POWER, avg, weights, 60)
        if for_trial:
            return _model(terms, outputs, examples)
        outputs["sustained"] = _grow(sample, _REQUEST, avg, sample.by_node_hours + 0.1 * sample.by_job, 25)
        outputs["upper"] = _grow(sample, _POWER, avg, sample.by_job + 0.3 * sample.by_node_hours, 30, UPPER_QUANTILE)
        for name, gap in (("above", high - avg), ("below", avg - low)):
            if np.isfinite(gap).sum() >= MIN_ROWS:
                outputs[name] = _grow(sample, _EXTREMES, gap, weights, 20)
    if len(labelled) < max(len(examples), MIN_ROWS):
        sample = _sample(examples, terms)
    # The minutes of error are in the long jobs. Weights from the outcome itself would bias the answer upwards.
    expected_s = sample.inputs[:, _USUAL_RUNTIME].max(axis=1).clip(SHORT_JOB_S)
    weights = sample.by_job * expected_s**0.3
    outputs["runtime"] = _grow(sample, _RUNTIME, np.log1p(sample.runtime_s), weights, 40, leaf_rows=RUNTIME_LEAF_ROWS)
    return _model(terms, outputs, examples)


def _model(terms: Sequence[str], outputs: dict[str, list[Tree]], examples: Sequence[Example]) -> BoostedModel:
    forest = Forest.of(list(outputs.values()))
    return BoostedModel(terms, list(outputs), forest, len(examples), examples[-1].job.end_s or 0)


def _sample(examples: Sequence[Example], terms: Sequence[str]) -> _Sample:
    """Draws jobs in proportion to their weight, so that a fit takes the same time however long the history is."""
    batches = [(job.key.submit_s // BATCH_S, job.request.user, job.request.nodes) for job, _ in examples]
    sizes = Counter(batches)
    by_job = np.array([sizes[batch] for batch in batches]) ** (BATCH_POWER - 1)
    by_node_hours = by_job * np.array([max(job.runtime_s or 0, 1) * job.request.nodes for job, _ in examples]) ** 0.9
    by_job, by_node_hours = by_job / by_job.sum(), by_node_hours / by_node_hours.sum()
    chances = np.ones(len(examples))
    if len(examples) > SAMPLED_JOBS:
        chances = np.minimum(SAMPLED_JOBS * (by_job + by_node_hours) / 2, 1)
    drawn = np.flatnonzero(np.random.default_rng(0).random(len(examples)) < chances).tolist()
    owners = np.repeat(drawn, [len(examples[index].rows) for index in drawn])
    jobs = [examples[index].job for index in owners.tolist()]
    inputs = np.full((len(jobs), len(COLUMNS) + len(terms)), ABSENT, np.float32)
    inputs[:, : len(COLUMNS)] = [row for index in drawn for row in examples[index].rows]
    places = term_places(terms)
    for row, job in zip(inputs, jobs, strict=True):
        set_terms(row, job.request, places)
    return _Sample(
        inputs,
        np.log(np.array([job.label[:3] if job.label else [None] * 3 for job in jobs], float).clip(1)),
        np.array([job.runtime_s for job in jobs], float),
        (by_job / chances)[owners],
        (by_node_hours / chances)[owners],
        np.diff(owners, prepend=-1) == 0,
    )


def _grow(
    sample: _Sample,
    columns: list[int],
    truth: Array,
    weights: Array,
    rounds: int,
    quantile: float = 0.5,
    *,
    leaf_rows: int = MIN_LEAF_ROWS,
) -> list[Tree]:
    known = np.isfinite(truth)
    inputs, weights = sample.inputs[known], weights[known]
    # Constant and repeated columns would crowd the others out of each split's sample.
    offered = [*columns, *range(len(COLUMNS), inputs.shape[1])]
    distinct = {inputs[:, place].tobytes(): place for place in reversed(offered) if np.ptp(inputs[:, place])}
    used = np.array(sorted(distinct.values()) or [0])
    options = {
        **_TREES,
        "quantile_alpha": quantile,
        "eta": 5 / rounds,
        "min_child_weight": min(leaf_rows, len(inputs) // 30),
    }
    edges = np.array([_edges(inputs[:, place]) for place in used])
    bins = np.column_stack(
        [np.searchsorted(own, inputs[:, place], "right") for own, place in zip(edges, used, strict=True)]
    )
    trees = []
    for tree in boosted_trees(bins, truth[known], weights / weights.mean(), options, rounds):
        column = tree.feature.astype(int)
        threshold = edges[column, np.clip(np.ceil(tree.threshold).astype(int) - 1, 0, BINS - 2)]
        trees.append(tree._replace(feature=used[column], threshold=threshold))
    return trees


def _edges(values: Array) -> Array:
    """Where a column may be split. XGBoost would split at a value that it saw, and take any lower one for ABSENT."""
    present = np.sort(values[values != ABSENT])
    distinct = np.unique(present)
    ranked = distinct if len(distinct) < BINS else present
    above = np.searchsorted(distinct, ranked[np.linspace(0, len(ranked) - 1, BINS - 1).astype(int)])
    return np.sort(np.where(above > 0, (distinct[above - 1] + distinct[above]) / 2, ABSENT / 2)).astype(np.float32)
