"""What energy costs, in money and in carbon."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

MAX_CURRENCY_CHARS = 8


class Rate(NamedTuple):
    """Holds until the next one starts. Where a figure is None, the fixed one applies."""

    start_s: int
    price_per_kwh: float | None
    carbon_g_per_kwh: float | None


@dataclass(frozen=True)
class TariffSettings:
    """The [tariff] section of the configuration."""

    price_per_kwh: float | None = None
    carbon_g_per_kwh: float | None = None
    currency: str = ""
    pue: float = 1.0  # the facility's energy for each unit that the nodes use
    rates_file: Path | None = None

    def __post_init__(self) -> None:
        check_rate(self.price_per_kwh, self.carbon_g_per_kwh)
        if not 1 <= self.pue <= 10:
            raise ValueError(f"pue is the facility's energy over the nodes', from 1 to 10, not {self.pue}")
        if len(self.currency) > MAX_CURRENCY_CHARS or not self.currency.isprintable():
            raise ValueError(f"currency is a code or a sign of at most {MAX_CURRENCY_CHARS} characters, such as EUR")


def check_rate(price_per_kwh: float | None, carbon_g_per_kwh: float | None) -> None:
    """A market price can be below zero."""
    if price_per_kwh is not None and not abs(price_per_kwh) < 1e9:
        raise ValueError(f"price_per_kwh must be an amount of money, not {price_per_kwh}")
    if carbon_g_per_kwh is not None and not (math.isfinite(carbon_g_per_kwh) and 0 <= carbon_g_per_kwh <= 5000):
        raise ValueError(f"carbon_g_per_kwh must be from 0 to 5,000, not {carbon_g_per_kwh}")
