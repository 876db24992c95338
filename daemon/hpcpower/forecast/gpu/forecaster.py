"""A member for each target, with calibrated bounds."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from hpcpower.forecast.gpu.members import Member, new_member
from hpcpower.forecast.gpu.settings import TARGETS, GpuSettings
from hpcpower.forecast.gpu.windows import Examples, Guess, Past
from hpcpower.learning.archive import pack, unpack
from hpcpower.learning.forest import Array

# In units of a channel's scale: even a flat line gets a band.
NOISE_FLOOR = 0.01
ROWS_AT_ONCE = 500
HIGHEST = (np.inf, 100.0)


class Forecast(NamedTuple):
    """(rows, leads, targets). NaN for a target that a window lacks, and for bounds before calibration."""

    point: Array
    lower: Array  # 5%
    upper: Array  # 95%
    peak_w: Array  # (rows,): a 95% bound on the highest power of the whole horizon


class Model:
    """One kind of member for both targets: a joint one, or one each."""

    def __init__(self, name: str, settings: GpuSettings) -> None:
        self.name = name
        groups = [(0,), (1,)] if settings.univariate else [(0, 1)]
        self.parts: list[Member] = [new_member(name, settings, channels) for channels in groups]

    def fit(self, training: Examples, validation: Examples) -> None:
        if len(self.parts) == 1:
            self.parts[0].fit(training, validation)
            return
        for channel, part in enumerate(self.parts):
            part.fit(training.alone(channel), validation.alone(channel))

    def predict(self, past: Past) -> Guess:
        if len(self.parts) == 1:
            return self.parts[0].predict(past)
        guesses = [part.predict(past.alone(channel)) for channel, part in enumerate(self.parts)]
        spreads = [guess.spread for guess in guesses if guess.spread is not None]
        return Guess(np.dstack([guess.point for guess in guesses]), np.dstack(spreads) if spreads else None)


def spreads(past: Past, guess: Guess) -> Array:
    """(2, rows, leads, channels): how far below and above the guess to expect the outcome, before calibration.

    Wide where the analogues disagree or match badly, and around an edge, which may come a step early or late.
    """
    if guess.spread is not None:
        return np.stack([guess.spread, guess.spread])
    leads = np.arange(past.horizon)
    near = [np.clip(leads + shift, 0, leads[-1]) for shift in (-1, 0, 1)]
    low, high = past.sequels.min(axis=0), past.sequels.max(axis=0)
    below = guess.point - np.minimum.reduce([low[:, each] for each in near])
    above = np.maximum.reduce([high[:, each] for each in near]) - guess.point
    return np.asarray(np.maximum(np.stack([below, above]), 0) + noise(past)[:, None, None])


def noise(past: Past) -> Array:
    return np.asarray(past.long.distances.mean(axis=1) / 2 + NOISE_FLOOR)


@dataclasses.dataclass(frozen=True, eq=False)
class GpuForecaster:
    settings: GpuSettings
    scale: Array
    models: tuple[Model, ...]  # for each target
    margins: Array  # (2, leads, targets): multiples of the spreads below and above
    peak_margin: float  # a multiple of the noise, above the highest upper bound
    validation: Mapping[str, list[float]]  # each member's error for each target, as a share of persistence

    @classmethod
    def untrained(cls, settings: GpuSettings) -> "GpuForecaster":
        model, margins = Model("analogue", settings), np.full((2, settings.horizon, 2), np.nan)
        return cls(settings, np.array([100.0, 30.0]), (model, model), margins, np.nan, {})

    @property
    def chosen(self) -> dict[str, str]:
        return {target: model.name for target, model in zip(TARGETS, self.models, strict=True)}

    def forecast(self, windows: Array) -> Forecast:
        """`windows` is (rows, context, targets), with NaN for gaps."""
        parts = [self._forecast(windows[at : at + ROWS_AT_ONCE]) for at in range(0, len(windows), ROWS_AT_ONCE)]
        return Forecast(*map(np.concatenate, zip(*parts, strict=True)))

    def _forecast(self, windows: Array) -> Forecast:
        past = Past.of(windows, self.scale, self.settings.horizon)
        bands = {}
        for model in set(self.models):
            guess = model.predict(past)
            below, above = spreads(past, guess) * self.margins[:, None]
            bands[model] = np.stack([guess.point, guess.point - below, guess.point + above])
        chosen = np.stack([bands[model][..., target] for target, model in enumerate(self.models)], axis=-1)
        present = np.where(np.isnan(windows).all(axis=1, keepdims=True), np.nan, 1)
        point, lower, upper = np.clip(chosen * self.scale * present, 0, HIGHEST).astype(np.float32)
        peak_w = upper[:, :, 0].max(axis=1) + self.peak_margin * noise(past) * self.scale[0]
        return Forecast(point, lower, upper, peak_w)

    def to_bytes(self) -> bytes:
        header = {
            "settings": dataclasses.asdict(self.settings),
            "models": [model.name for model in self.models],
            "peak_margin": self.peak_margin,
            "validation": self.validation,
        }
        arrays = {"scale": self.scale, "margins": self.margins}
        for model in set(self.models):
            for number, part in enumerate(model.parts):
                arrays |= part.arrays(f"{model.name}.{number}.")
        return pack(header, arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> "GpuForecaster":
        header, arrays = unpack(data)
        settings = TypeAdapter(GpuSettings).validate_python(header["settings"])
        models = {name: Model(name, settings) for name in set(header["models"])}
        for name, model in models.items():
            for number, part in enumerate(model.parts):
                part.load(arrays, f"{name}.{number}.")
        chosen = tuple(models[name] for name in header["models"])
        return cls(settings, arrays["scale"], chosen, arrays["margins"], header["peak_margin"], header["validation"])
