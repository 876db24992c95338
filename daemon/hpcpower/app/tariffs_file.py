"""A table of rates over time, and the times that people type."""

from collections.abc import Mapping
from datetime import tzinfo
from itertools import pairwise
from pathlib import Path
from typing import Any

from hpcpower.domain.errors import InputError
from hpcpower.domain.tariff import Rate, check_rate
from hpcpower.formats import cells
from hpcpower.formats.files import MAX_SCHEDULE_BYTES
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.table import Column, read_table

MAX_RATES = 200_000  # five years of quarter hours

_CARBON = ("carbon", "g_per_kwh", "carbon_intensity", "gco2_per_kwh", "gco2/kwh", "gco2eq/kwh", "co2_g_per_kwh")
_COLUMNS = {
    "start": Column("time", ("time", "from", "start_time", "timestamp", "datetime", "date", "valid_from")),
    "end": Column("time", ("to", "until", "end_time", "valid_to"), required=False),
    "price_per_kwh": Column("number", ("price", "price/kwh"), required=False),
    "price_per_mwh": Column("number", ("price/mwh",), required=False),
    "carbon_g_per_kwh": Column("number", _CARBON, required=False),
}


def read_rates(path: Path, timezone: str = "local", day_first: bool | None = None) -> list[Rate]:
    """Oldest first. A row without an end holds until the next one starts."""
    rows: dict[int, tuple[Rate, int | None, int]] = {}
    for line, row in read_table(
        path, _COLUMNS, ReadOptions(timezone=timezone, day_first=day_first), MAX_SCHEDULE_BYTES
    ):
        try:
            rate = _rate(row)
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from error
        if rows.setdefault(rate.start_s, (rate, row["end"], line))[:2] != (rate, row["end"]):
            raise InputError(
                f"{path}, line {line}: line {rows[rate.start_s][2]} has the same time and other rates. Where the "
                "clocks change, write times with their offset, as in 2026-10-25 02:00+01:00."
            )
        if len(rows) > MAX_RATES:
            raise InputError(f"{path} has over {MAX_RATES:,} rates. Keep those of the period.")
    if not any(each is not None for rate, _, _ in rows.values() for each in rate[1:]):
        raise InputError(f"{path} has no rate. Name its columns price_per_kwh or price_per_mwh, and carbon_g_per_kwh.")
    rates = []
    for start_s, next_s in pairwise([*sorted(rows), cells.LAST_TIME_S]):
        rate, end_s, line = rows[start_s]
        rates.append(rate)
        if end_s is not None and not start_s < end_s <= next_s:
            raise InputError(f"{path}, line {line}: a rate must end after its start, and by the next one's start")
        if end_s is not None and end_s < next_s:
            rates.append(Rate(end_s, None, None))
    return rates


def _rate(row: Mapping[str, Any]) -> Rate:
    price = row["price_per_kwh"]
    if row["price_per_mwh"] is not None:
        if price is not None:
            raise ValueError("give the price either per kWh or per MWh")
        price = row["price_per_mwh"] / 1000
    check_rate(price, row["carbon_g_per_kwh"])
    return Rate(row["start"], price, row["carbon_g_per_kwh"])


def typed_time_s(text: str, timezone: str, day_first: bool | None) -> int:
    try:
        if (time_s := cells.Times(cells.zone(timezone), day_first).time_s(text)) is not None:
            return time_s
    except ValueError:
        pass
    raise InputError(f"{text[:40]!r} is not a date or a time; write it as 2026-03-01 or '2026-03-01 08:00'")


def zone_of(timezone: str) -> tzinfo | None:
    """None stands for this machine's."""
    return cells.zone(timezone)
