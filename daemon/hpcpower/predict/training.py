"""A refit: fit, try the result on the newest jobs, and keep it only if it is no worse than the model in use."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpcpower.learning.forest import Array
from hpcpower.predict.boosted import BoostedModel
from hpcpower.predict.examples import Example
from hpcpower.predict.fitting import fit_boosted
from hpcpower.predict.model import Model
from hpcpower.predict.published import Embedder, fit_published
from hpcpower.predict.settings import DAY_S, DEFAULT_MODEL, ModelSettings

MIN_JOBS = 50
HOLDOUT_SHARE = 0.15
MAX_HOLDOUT_JOBS = 1000
MIN_COMPARED_JOBS = 30


class Training(NamedTuple):
    model: Model | None
    jobs: int
    reason: str
    holdout_mape: float | None = None  # in percent, on the newest jobs, before the model had seen them
    incumbent_mape: float | None = None


def in_window(examples: Sequence[Example], settings: ModelSettings) -> list[Example]:
    """`examples` are in order of their end."""
    since_s = (examples[-1].job.end_s or 0) - settings.window_days * DAY_S if examples else 0
    return [each for each in examples[-settings.max_jobs :] if (each.job.end_s or 0) >= since_s]


def refit(
    examples: Sequence[Example],
    settings: ModelSettings,
    incumbent: Model | None,
    embedder: Embedder | None = None,
    *,
    rehearse: bool = True,
) -> Training:
    """The published models are replaced on schedule whatever their error, as in the paper."""
    if settings.name != DEFAULT_MODEL:
        examples = [each for each in examples if each.job.label]
    examples = in_window(examples, settings)
    count = len(examples)
    if count < MIN_JOBS:
        return Training(None, count, f"{count} finished jobs are too few to train on; {MIN_JOBS} are needed")
    if settings.name != DEFAULT_MODEL and not rehearse:
        return Training(_fit(examples, settings, embedder), count, "trained")
    held = min(int(count * HOLDOUT_SHARE), MAX_HOLDOUT_JOBS)
    earlier = examples[:-held]
    rehearsal = _fit(earlier, settings, embedder) if rehearse else fit_boosted(earlier, for_trial=True)
    holdout = [each for each in examples[-held:] if each.job.label]
    errors = _errors(rehearsal, holdout, embedder)
    mape, incumbent_mape = _mean(errors), None
    if isinstance(incumbent, BoostedModel) and isinstance(rehearsal, BoostedModel):
        unseen = np.array([(each.job.end_s or 0) > incumbent.trained_s for each in holdout], bool)
        old_errors = _errors(incumbent, holdout, None)
        if len(errors) == len(old_errors) and unseen.sum() >= MIN_COMPARED_JOBS:
            mape, incumbent_mape = _mean(errors[unseen]), _mean(old_errors[unseen])
            if _clearly_positive((errors - old_errors)[unseen]):
                return Training(None, count, "the model in use does better on the newest jobs", mape, incumbent_mape)
    model = replace(_fit(examples, settings, embedder), rehearsal=rehearsal if rehearse else None)  # type: ignore[arg-type]
    return Training(model, count, "trained", mape, incumbent_mape)


def _fit(examples: Sequence[Example], settings: ModelSettings, embedder: Embedder | None) -> Model:
    if settings.name == DEFAULT_MODEL:
        return fit_boosted(examples)
    return fit_published(settings.name, [each.job for each in examples], embedder)


def _errors(model: Model, examples: Sequence[Example], embedder: Embedder | None) -> Array:
    """Empty for a model that has learnt only run times."""
    errors = []
    for job, rows in examples:
        if isinstance(model, BoostedModel):
            avg = model.estimate(job.request, rows[0]).avg
        else:
            avg = model.estimate(job.request, embedder).avg
        if avg is not None and job.label is not None:
            errors.append(100 * abs(math.exp(avg) / job.label.avg_node_w - 1))
    return np.array(errors)


def _mean(errors: Array) -> float | None:
    return float(errors.mean()) if len(errors) else None


def _clearly_positive(differences: Array) -> bool:
    return bool(differences.mean() > 2 * differences.std() / math.sqrt(len(differences)))
