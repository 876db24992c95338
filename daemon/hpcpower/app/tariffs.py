"""The cost and carbon of energy, under the tariff in force or the caller's own."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcpower.app.caller import Caller
from hpcpower.app.core import Core
from hpcpower.app.messages import as_dict
from hpcpower.domain.errors import InputError
from hpcpower.domain.tariff import Rate, TariffSettings, check_rate
from hpcpower_proto.v1 import usage_pb2 as pb

J_PER_KWH = 3.6e6
LAST_TIME_S = 2**33

Floats = NDArray[np.float64]


class Steps:
    """One rate over time: the table's where it has one, else the fixed one, else unknown."""

    def __init__(self, rates: Sequence[tuple[int, float | None]], fixed: float | None) -> None:
        values = np.array([None, *(value for _, value in rates)], float)
        given = ~np.isnan(values)
        self.varies = bool(given.any())
        self.stated = self.varies or fixed is not None
        self.open_from_s = rates[-1][0] if given[-1] else None  # the table's last rate, if it has no end
        self.fixed = fixed
        self._edges_s = np.array([0, *(start_s for start_s, _ in rates), LAST_TIME_S], float)
        values[~given] = math.nan if fixed is None else fixed
        lengths_s = np.diff(self._edges_s)
        self._values = values
        self._unknown_s = np.cumsum([0, *(lengths_s * np.isnan(values))])
        self._lacking_s = np.cumsum([0, *(lengths_s * ~given)])

    def mean(self, from_s: Floats, to_s: Floats) -> Floats:
        """Over each span; NaN where a part of it has no rate."""
        # The sum runs over these spans' time alone, so that decades of a fixed rate do not take its precision.
        edges_s = self._edges_s.clip(from_s.min(), to_s.max())
        total = np.cumsum(np.append(0, np.diff(edges_s) * np.nan_to_num(self._values)))
        means = (np.interp(to_s, edges_s, total) - np.interp(from_s, edges_s, total)) / (to_s - from_s)
        return np.where(self._within(self._unknown_s, from_s, to_s), math.nan, means)

    def table_lacks(self, from_s: Floats, to_s: Floats) -> bool:
        """Whether the table leaves out a part of any span."""
        return self.varies and bool(self._within(self._lacking_s, from_s, to_s).any())

    def _within(self, seconds: Floats, from_s: Floats, to_s: Floats) -> NDArray[np.bool_]:
        return np.interp(to_s, self._edges_s, seconds) - np.interp(from_s, self._edges_s, seconds) > 1e-3


class Tariff(NamedTuple):
    settings: TariffSettings
    price_per_kwh: Steps
    carbon_g_per_kwh: Steps

    def charge(self, energy_kwh: Floats, from_s: Floats, to_s: Floats) -> tuple[Floats, Floats]:
        """The cost and the kilograms of each energy, drawn evenly over its span."""
        drawn_kwh = energy_kwh * self.settings.pue
        cost = drawn_kwh * self.price_per_kwh.mean(from_s, to_s)
        return cost, drawn_kwh * self.carbon_g_per_kwh.mean(from_s, to_s) / 1000


def tariff_of(configured: TariffSettings, choice: pb.TariffChoice) -> Tariff:
    chosen = {name: value for name, value in as_dict(choice).items() if value is not None}
    rates: Sequence[Rate] = [Rate(**each) for each in chosen.pop("rates")]
    try:
        settings = dataclasses.replace(configured, **chosen)
        for before_s, rate in zip([0, *(each.start_s for each in rates)], rates, strict=False):
            check_rate(*rate[1:])
            if not before_s < rate.start_s < LAST_TIME_S:
                raise ValueError("rates must be in the order of their times")
    except ValueError as error:
        raise InputError(str(error)) from error
    names = Rate._fields[1:]
    own = {name for name in names if any(getattr(rate, name) is not None for rate in rates)}
    steps = []
    for name in names:
        # A figure that the caller gives outranks the site's table too.
        table = rates if name in own else () if name in chosen else _site_rates(settings.rates_file)
        steps.append(Steps([(rate.start_s, getattr(rate, name)) for rate in table], getattr(settings, name)))
    return Tariff(settings, *steps)


def _site_rates(path: Path | None) -> Sequence[Rate]:
    if path is None:
        return ()
    try:
        found = path.stat()
    except OSError as error:
        raise InputError(f"cannot read tariff.rates_file {path}: {error.strerror}") from error
    return _read_once(path, found.st_mtime_ns, found.st_size)


@functools.lru_cache(maxsize=1)
def _read_once(path: Path, *_version: int) -> Sequence[Rate]:
    from hpcpower.app.tariffs_file import read_rates

    return read_rates(path)


def known(amount: float) -> float | None:
    return amount if math.isfinite(amount) else None


def price(core: Core, query: pb.PriceQuery, _caller: Caller) -> pb.PriceReply:
    if not (0 <= query.energy_j < math.inf and 0 <= query.runtime_s < 2**31):
        raise InputError("a price needs an energy and a run time of 0 or more")
    tariff, now_s = tariff_of(core.config.tariff, query.tariff), np.array([core.clock()])
    cost, carbon_kg = tariff.charge(np.array([query.energy_j / J_PER_KWH]), now_s, now_s + max(query.runtime_s, 1))
    return pb.PriceReply(cost=known(cost[0]), carbon_kg=known(carbon_kg[0]), currency=tariff.settings.currency)
