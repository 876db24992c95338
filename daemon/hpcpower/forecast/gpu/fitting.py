"""Fits the members, calibrates them, and chooses one for each target."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.domain.errors import InputError
from hpcpower.forecast.gpu.forecaster import GpuForecaster, Model, noise, spreads
from hpcpower.forecast.gpu.settings import NETWORKS, GpuSettings
from hpcpower.forecast.gpu.windows import Examples, Past
from hpcpower.learning.conformal import COVERAGE
from hpcpower.learning.forest import Array
from hpcpower.learning.leads import against_persistence, margins
from hpcpower.learning.neural import torch_installed
from hpcpower.learning.windows import Series, thinned

VALIDATION_SHARE = 0.25
FEWEST_WINDOWS = 20
FEWEST_TRACES_TO_HOLD_OUT = 12
ACTIVE_UTIL_PCT, ACTIVE_POWER_W = 1.0, 45.0


class Fitted(NamedTuple):
    best: GpuForecaster
    members: dict[str, GpuForecaster]
    cpu_s: dict[str, float]


def warm_steps(settings: GpuSettings) -> int:
    """How much of a trace is seen before its first forecast counts."""
    return settings.context // 3


def fewest_steps(settings: GpuSettings) -> int:
    """One trace with this many readings can always be fitted."""
    return warm_steps(settings) + 2 * settings.horizon + 2 * FEWEST_WINDOWS


def most_readings(traces: Iterable[Array]) -> int:
    """Of any one trace, not counting its gaps."""
    return max((int((~np.isnan(trace).all(axis=1)).sum()) for trace in traces), default=0)


def active_region(values: Array, padding: int) -> slice:
    """The longest stretch in use, by utilisation or failing that by power, with some steps on either side."""
    power_w, util_pct = values.T
    idle = np.where(np.isnan(util_pct), power_w <= ACTIVE_POWER_W, util_pct <= ACTIVE_UTIL_PCT)
    busy = np.flatnonzero(~idle & ~np.isnan(values).all(axis=1))
    if not len(busy):
        return slice(0, 0)
    # A pause between epochs does not end a stretch.
    longest = max(np.split(busy, np.flatnonzero(np.diff(busy) > padding) + 1), key=len)
    return slice(max(longest[0] - padding, 0), longest[-1] + 1 + padding)


def fit(
    traces: Sequence[Array], settings: GpuSettings, progress: Callable[[float], None] = lambda done: None
) -> Fitted:
    """Each trace is (steps, targets)."""
    series = Series(traces)
    origins = _split(series, settings)
    scale = np.array([max(np.std(each[~np.isnan(each)]), 1) if (each == each).any() else 1 for each in series.values.T])
    training, validation = (
        Examples(
            Past.of(series.past(rows, settings.context), scale, settings.horizon),
            (series.future(rows, settings.horizon) / scale).astype(np.float32),
        )
        for rows in origins
    )
    names = [name for name in settings.members if name not in NETWORKS or torch_installed()]
    names = names if settings.model == "auto" and names else [settings.model.replace("auto", settings.members[0])]
    members, cpu_s = {}, {}
    for done, name in enumerate(names):
        progress(done / len(names))
        began_s = time.process_time()
        model = Model(name, settings)
        model.fit(training, validation)
        members[name] = _calibrated(model, validation, settings, scale)
        cpu_s[name] = time.process_time() - began_s
    errors = {name: member.validation[name] for name, member in members.items()}
    power, util = (members[names[n]] for n in np.nan_to_num(list(errors.values()), nan=np.inf).argmin(axis=0))
    both = np.stack([power.margins[..., 0], util.margins[..., 1]], axis=-1)
    best = GpuForecaster(settings, scale, (power.models[0], util.models[1]), both, power.peak_margin, errors)
    return Fitted(best, members, cpu_s)


def _split(series: Series, settings: GpuSettings) -> tuple[Array, Array]:
    """Holds out whole traces where there are many with enough on each side, and otherwise the end of each."""
    origins = series.origins(warm_steps(settings), settings.horizon)
    origins = origins[~np.isnan(series.values[origins]).all(axis=1)]
    owners, rank = np.unique(series.owner[origins], return_inverse=True)
    held = rank % round(1 / VALIDATION_SHARE) == 1
    training, validation = origins[~held], origins[held]
    if len(owners) < FEWEST_TRACES_TO_HOLD_OUT or min(len(training), len(validation)) < FEWEST_WINDOWS:
        # Counted in origins, so that a gap takes nothing from either side.
        counts = np.bincount(rank)
        later = np.cumsum(counts)[rank] - 1 - np.arange(len(origins))
        spare = counts - settings.horizon - FEWEST_WINDOWS
        held_steps = np.maximum(np.minimum(counts * VALIDATION_SHARE, spare), FEWEST_WINDOWS)[rank]
        training, validation = origins[later >= held_steps + settings.horizon], origins[later < held_steps]
    if min(len(training), len(validation)) < FEWEST_WINDOWS:
        most = most_readings(np.split(series.values, series.starts[1:])) if len(series.lengths) else 0
        raise InputError(
            f"Too little to learn from: a trace needs {fewest_steps(settings)} samples, and the longest that can be "
            f"trained on has {most}. Record for longer, or lower the context and the horizon."
        )
    return thinned(training, settings.max_windows), thinned(validation, max(settings.max_windows // 3, 1))


def _calibrated(model: Model, validation: Examples, settings: GpuSettings, scale: Array) -> GpuForecaster:
    past, truth = validation
    guess = model.predict(past)
    spread = spreads(past, guess)
    excess = np.stack([guess.point - truth, truth - guess.point]) / spread
    multiples = np.maximum([margins(side.reshape(len(past), -1), COVERAGE) for side in excess], 0)
    multiples = multiples.reshape(2, *truth.shape[1:])
    top = (guess.point + spread[1] * multiples[1])[:, :, 0].max(axis=1)
    peak_margin = margins(((np.fmax.reduce(truth[:, :, 0], axis=1) - top) / noise(past))[:, None], COVERAGE)
    errors = [against_persistence(truth[..., n], guess.point[..., n], past.values[:, -1:, n]).ratio for n in (0, 1)]
    return GpuForecaster(
        settings, scale, (model, model), multiples, float(np.maximum(peak_margin[0], 0)), {model.name: errors}
    )
