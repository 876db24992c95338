"""For each metric, the member that validates best, trusted as far as validation bears out."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from hpcpower.domain.errors import InputError
from hpcpower.forecast.load.cluster import Cluster, without_outliers
from hpcpower.forecast.load.examples import Examples, Member, Moments
from hpcpower.forecast.load.settings import METRICS, LoadSettings
from hpcpower.forecast.load.trees import Trees
from hpcpower.learning.archive import pack, unpack
from hpcpower.learning.forest import Array
from hpcpower.learning.neural import require_torch, torch_installed
from hpcpower.learning.windows import Series, filled, thinned

VALIDATION_SHARE = 0.25
FEWEST_WINDOWS = 20
CANDIDATES_PER_WINDOW = 6
USES = tuple((calm, gain) for calm in (True, False) for gain in (0.25, 0.5, 0.75, 1.0))
USUAL_STEPS = 6
# Jumps follow the workload, which changes, so forecasting them must save this much more of persistence's error.
JUMP_PRICE = 0.04
LEAST_SAVING = 0.01
# Nodes move together, so the evidence is counted in stretches of time, not in rows.
STRETCHES = 8
HORIZONS_PER_PERIOD = 10
STANDARD_ERRORS = 2.0
ROWS_AT_ONCE = 4000


class Choice(NamedTuple):
    member: str = "persistence"
    gain: float = 0.0  # the share of the member's change that is forecast
    calm: bool = False  # no change is larger than the node's usual step, so only noise is undone


def new_member(name: str, settings: LoadSettings) -> Member:
    if name == "trees":
        return Trees(settings)
    require_torch(name)
    from hpcpower.forecast.load.hybrid import HybridMember

    return HybridMember(settings)


@dataclasses.dataclass(frozen=True, eq=False)
class LoadForecaster:
    settings: LoadSettings
    spread: Array
    members: Mapping[str, Member]
    choices: tuple[Choice, ...] = (Choice(),) * len(METRICS)

    @classmethod
    def untrained(cls, settings: LoadSettings) -> "LoadForecaster":
        return cls(settings, np.ones(1, np.float32), {})

    def only(self, member: str) -> "LoadForecaster":
        return dataclasses.replace(self, choices=(Choice(member, 1.0),) * len(METRICS))

    def forecast(self, cluster: Cluster, origins: Array) -> Array:
        """(origins, leads, metrics); NaN for a metric that a node has never reported."""
        count = len(METRICS)
        result = np.empty((len(origins), self.settings.horizon, count), np.float32)
        used = {choice.member for choice in self.choices} & set(self.members)
        for at in range(0, len(origins), ROWS_AT_ONCE):
            moments = Moments.of(cluster, origins[at : at + ROWS_AT_ONCE], self.spread)
            last, change = moments.last[:, None, :count], np.zeros(result.shape[1:], np.float32)
            for name in used:
                gains = np.array([choice.gain * (choice.member == name) for choice in self.choices], np.float32)
                said = self.members[name].predict(moments)
                change = change + np.where([each.calm for each in self.choices], _calmed(said, moments), said) * gains
            result[at : at + ROWS_AT_ONCE] = np.maximum(last + change * moments.scale[:, None, :count], 0)
        return result

    def to_bytes(self) -> bytes:
        arrays = {"spread": self.spread}
        for name in {choice.member for choice in self.choices} & set(self.members):
            arrays |= self.members[name].arrays(f"{name}.")
        return pack({"settings": dataclasses.asdict(self.settings), "choices": self.choices}, arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> "LoadForecaster":
        header, arrays = unpack(data)
        settings = TypeAdapter(LoadSettings).validate_python(header["settings"])
        choices = tuple(Choice(*each) for each in header["choices"])
        members = {name: new_member(name, settings) for name, *_ in choices if name != "persistence"}
        for name, member in members.items():
            member.load(arrays, f"{name}.")
        return cls(settings, arrays["spread"], members, choices)


class Fitted(NamedTuple):
    forecaster: LoadForecaster
    validation: dict[str, list[float]]  # each member's error for each metric, as a share of persistence
    cpu_s: dict[str, float]


def fewest_steps(settings: LoadSettings) -> int:
    return 4 * settings.horizon + 2 * STRETCHES


def fit(cluster: Cluster, settings: LoadSettings, progress: Callable[[float], None] = lambda done: None) -> Fitted:
    screened = Series(list(without_outliers(cluster.values)))
    spread = np.array([np.nanstd(v) or 1 if (v == v).any() else 1 for v in screened.values.T], np.float32)
    origins = screened.origins()
    origins = origins[~np.isnan(screened.values[origins, : len(METRICS)]).all(axis=1)]
    origins = thinned(origins, CANDIDATES_PER_WINDOW * settings.max_windows)
    taught, held = _split(origins % cluster.steps, cluster.steps, settings.horizon)
    if cluster.steps < fewest_steps(settings) or min(len(taught), len(held)) < FEWEST_WINDOWS:
        raise InputError(
            f"Too little to learn from: training needs readings over {fewest_steps(settings)} steps or more, and has "
            f"{len(origins)} over {cluster.steps}. Record for longer, or lower the horizon."
        )
    everything = Examples.of(Moments.of(cluster, origins, spread), screened.future(origins, settings.horizon))
    training, validation = everything.take(taught), everything.take(thinned(held, settings.max_windows))
    names = [name for name in settings.members if name != "hybrid" or torch_installed()]
    names = [name for name in (names if settings.model == "auto" else [settings.model]) if name != "persistence"]
    members, errors, cpu_s = {}, {}, {}
    for done, name in enumerate(names):
        progress(done / len(names))
        began_s = time.process_time()
        member = members[name] = new_member(name, settings)
        member.fit(training, validation)
        errors[name] = _errors(member, validation)
        member.catch_up(everything)
        cpu_s[name] = time.process_time() - began_s
    forecaster = LoadForecaster(settings, spread, members, tuple(_choose(errors, n) for n in range(len(METRICS))))
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = {name: (each[-1].sum(axis=0) / each[0].sum(axis=0)).tolist() for name, each in errors.items()}
    return Fitted(forecaster if settings.model == "auto" else forecaster.only(settings.model), ratios, cpu_s)


def _split(steps: Array, count: int, horizon: int) -> tuple[Array, Array]:
    """Holds out the last quarter of each of several periods, since any one stretch may be unlike the rest.

    No reading is a target on both sides.
    """
    period = count / min(max(count // (HORIZONS_PER_PERIOD * horizon), 1), STRETCHES)
    phase, first_held = steps % period, period * (1 - VALIDATION_SHARE)
    taught = (phase + horizon < first_held) & ((phase >= horizon) | (steps < period))
    return np.flatnonzero(taught), np.flatnonzero(phase >= first_held)


def _calmed(change: Array, moments: Moments) -> Array:
    steps = np.abs(np.diff(filled(moments.cluster.carried.past(moments.origins, USUAL_STEPS + 1)), axis=1))
    usual = np.nan_to_num(np.median(steps, axis=1) / moments.scale)[:, None, : len(METRICS)]
    return np.asarray(np.clip(change, -usual, usual))


def _errors(member: Member, validation: Examples) -> Array:
    """(uses, stretches, metrics): the summed absolute error, first with no gain, which is persistence."""
    moments, truth = validation
    rows = [slice(at, at + ROWS_AT_ONCE) for at in range(0, len(truth), ROWS_AT_ONCE)]
    change = np.concatenate([member.predict(moments.take(each)) for each in rows])
    stretches = np.array_split(np.argsort(moments.origins % moments.cluster.steps, kind="stable"), STRETCHES)
    scale = moments.scale[:, : len(METRICS)]
    changes = {False: change, True: _calmed(change, moments)}
    made = [np.nansum(np.abs(truth - gain * changes[calm]), axis=1) * scale for calm, gain in ((False, 0), *USES)]
    return np.array([[each[rows].sum(axis=0, dtype=float) for rows in stretches] for each in made])


def _choose(errors: Mapping[str, Array], metric: int) -> Choice:
    """The greatest saving over persistence that is unlikely to be luck."""
    best, most = Choice(), 0.0
    for name, each in errors.items():
        for (calm, gain), saved in zip(USES, each[0, :, metric] - each[1:, :, metric], strict=True):
            worth = saved.mean() - (LEAST_SAVING + JUMP_PRICE * (not calm)) * each[0, :, metric].mean()
            if worth > most and saved.mean() > STANDARD_ERRORS * saved.std(ddof=1) / np.sqrt(len(saved)):
                best, most = Choice(name, gain, calm), worth
    return best
