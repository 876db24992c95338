"""Numbers, durations and dates as people and spreadsheets write them.

An empty cell gives None and an unreadable one ValueError. A spelling with two meanings is settled by the rest of
the file, or else raises AmbiguousError: it is never guessed.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cached_property
from itertools import islice
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from hpcpower.domain.errors import InputError
from hpcpower.formats import slurm_fields

# Text, or whatever type a Parquet column has.
Cell = Any
# Starts another pass over the cells that are of one kind.
Survey = Callable[[], Iterable[Cell]]

MISSING = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "(null)", "\\n", "none"}  # noqa: RUF001
MISSING |= {"unknown", "unlimited", "infinite", "partition_limit"}
LAST_TIME_S = 7_258_118_400  # the year 2200
MAX_DURATION_CHARS = 100

_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_MARK = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?"),
}
_DAYS_AND_CLOCK = re.compile(r"(\d+) days?,? (\d+:\d\d:\d\d(?:\.\d+)?)")
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)? ?")
_UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_CLOCK = re.compile(
    r"(?:t|\b)(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?\s*(?:([ap])\.?m\.?)?\s*(z|utc|gmt)?\s*(?:([+-])(\d\d?):?(\d\d)?)?"
)
_NUMERIC_DATE = re.compile(r"(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})\.?")
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bat\b|(?<=\d)(st|nd|rd|th)\b")
_NAMED_DATES = [f"{order} {year}" for year in ("%Y", "%y") for order in ("%d %b", "%b %d", "%d %B", "%B %d")]
# Spreadsheets count days from the end of 1899; these are the years 1970 to 2100.
SERIAL_DAYS = (25569, 73051)


class AmbiguousError(InputError):
    pass


def is_missing(cell: Cell) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and cell.strip().lower() in MISSING)


def text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def flag(cell: Cell) -> bool:
    spelling = text(cell).lower()
    if spelling in {"1", "1.0", "true", "t", "yes", "y", "x", "on", "node", "exclusive"}:
        return True
    if spelling in {"0", "0.0", "false", "f", "no", "n", "off", "user", "mcs", "topo"} or spelling in MISSING:
        return False
    raise ValueError(f"{spelling[:40]!r} is neither yes nor no")


def zone(name: str | None, default: tzinfo | None = UTC) -> tzinfo | None:
    """None stands for this machine's zone."""
    if not name:
        return default
    if name.lower() == "local":
        return None
    try:
        if name[0] in "+-":
            return datetime.strptime(name, "%z").tzinfo
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(f"Unknown time zone {name!r}. Give one such as Europe/Rome, UTC, +09:00 or local.") from error


def _bare(cell: str) -> str:
    return _GROUPING.sub(
        "", unicodedata.normalize("NFKC", cell).strip().lower().removeprefix("'").replace("\u2212", "-")
    )


class Numbers:
    """1.234 and 1,234 are read as the file's other numbers show, or else by `point`.

    "always": the point marks decimals, as in any comma-separated file. "likely": it does so failing other evidence.
    """

    def __init__(self, survey: Survey = tuple, point: Literal["always", "likely", "unknown"] = "always") -> None:
        self._survey = survey
        self._point = point

    def number(self, cell: Cell, whole: bool = False) -> float | None:
        try:
            value = float(cell)
            if type(cell) is not str or cell[-4:-3] != "." or (self._point == "always" and not whole):
                return value if math.isfinite(value) else None
        except (TypeError, ValueError):
            pass
        if is_missing(cell):
            return None
        spelling = _bare(str(cell))
        marks = [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(spelling)]
        if not marks or not any(map(str.isdigit, spelling)):
            raise ValueError(f"{str(cell)[:40]!r} is not a number")
        mark = self._settle(spelling, whole) if _EITHER_MARK.fullmatch(spelling) else marks[0]
        value = float(spelling.replace("," if mark == "." else ".", "").replace(",", "."))
        return value if math.isfinite(value) else None

    def count(self, cell: Cell) -> float | None:
        if type(cell) is str and cell[-1:] in ("K", "k", "M"):
            return slurm_fields.amount(cell.replace(",", "."))
        return self.number(cell, whole=True)

    def duration_s(self, cell: Cell, unit_s: float = 1) -> float | None:
        """`unit_s` is what a bare number counts."""
        if type(cell) is str and cell.isdecimal() and len(cell) < 20:
            return int(cell) * unit_s
        if isinstance(cell, timedelta):
            return cell.total_seconds()
        if isinstance(cell, str):
            spelling = cell.strip().lower()
            if len(spelling) > MAX_DURATION_CHARS:
                raise ValueError(f"{cell[:40]!r} is over {MAX_DURATION_CHARS} characters, too long for a duration")
            if "day" in spelling and (found := _DAYS_AND_CLOCK.fullmatch(spelling)):
                spelling = f"{found[1]}-{found[2]}"
            if ":" in spelling or re.fullmatch(r"\d+-\d+", spelling):
                return slurm_fields.duration_s(spelling)
            if spelling and not _SPAN.sub("", spelling):
                return sum(float(size) * _UNIT_S[unit] for size, unit in _SPAN.findall(spelling))
        value = self.number(cell)
        return None if value is None else value * unit_s

    def _settle(self, spelling: str, whole: bool) -> str:
        written, other = (".", ",") if "." in spelling else (",", ".")
        if whole and not spelling.endswith("000"):
            return other
        if self._decimal_mark:
            return self._decimal_mark
        if self._point == "always" or (self._point == "likely" and written == "."):
            return "."
        raise AmbiguousError(
            f"in {spelling!r}, {written!r} may mark decimals or thousands. Save the file without thousands separators,"
            " or with another number of decimals."
        )

    @cached_property
    def _decimal_mark(self) -> str | None:
        for cell in self._survey():
            if isinstance(cell, str) and not cell.isdigit():
                spelling = _bare(cell)
                marks = [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(spelling)]
                if len(marks) == 1:
                    return marks[0]
        return None


class Times:
    def __init__(self, local: tzinfo | None = UTC, day_first: bool | None = None, survey: Survey = tuple) -> None:
        self.assumed_zone = False
        self._zone = local
        self._given_day_first = day_first
        self._survey = survey
        self._hours_s: dict[str, int] = {}
        self._within_hour_s: dict[str, int] = {}

    def time_s(self, cell: Cell) -> int | None:
        if type(cell) is not str:
            return self._from_value(cell)
        # Nearly every cell of a large file is an ISO hour seen before, and then minutes and seconds seen before.
        try:
            return self._hours_s[cell[:13] + cell[19:]] + self._within_hour_s[cell[13:19]]
        except KeyError:
            pass
        if len(cell) == 10 and cell.isdecimal():
            return self._from_value(int(cell))
        try:
            return self._from_text(cell)
        except (ValueError, OverflowError):
            raise ValueError(f"{cell[:40]!r} is not a date and time") from None

    def _from_text(self, cell: str) -> int | None:
        spelling = _bare(cell) if ":" not in cell else cell.strip().lower()
        if spelling in MISSING:
            return None
        if re.fullmatch(r"(19|20)\d{6}(t?\d{6}z?)?", spelling):
            return self._from_value(datetime.fromisoformat(re.sub(r"^(\d{8})(?=\d)", r"\1T", spelling.upper())))
        if re.fullmatch(r"-?\d+([.,]\d+)?|\d{1,3}(,\d{3}){2,}|\d{1,3}(\.\d{3}){2,}", spelling):
            return self._from_value(Numbers().number(spelling.replace(",", ".") if spelling.count(",") == 1 else cell))
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            return self._from_value(self._written_out(spelling))
        time_s = self._from_value(moment)
        if time_s and cell[13:19:3] == "::" and not moment.microsecond and len(self._hours_s) < 200_000:
            within_s = self._within_hour_s[cell[13:19]] = moment.minute * 60 + moment.second
            self._hours_s[cell[:13] + cell[19:]] = time_s - within_s
        return time_s

    def _from_value(self, value: Cell) -> int | None:
        if type(value) is int and 100_000_000 < value < LAST_TIME_S:
            return value
        if isinstance(value, datetime):
            self.assumed_zone |= value.tzinfo is None
            moment = value if value.tzinfo else value.replace(tzinfo=self._zone)
            time_s = math.floor(moment.timestamp())
            # Exports write the epoch, in some zone or other, for "never".
            return time_s if 86400 < time_s < LAST_TIME_S else None
        if is_missing(value):
            return None
        if not isinstance(value, int | float) or not abs(value) < 1e19:
            raise ValueError(f"{str(value)[:40]!r} is not a date and time")
        if value <= 100_000_000:
            return self._from_small(value)
        while value >= 1e11:  # milli-, micro- or nanoseconds
            value //= 1000
        return int(value) if value < LAST_TIME_S else None

    def _from_small(self, value: float) -> int | None:
        sample = self._first_numbers
        if value > 0 and sample and SERIAL_DAYS[0] < min(sample) <= max(sample) < SERIAL_DAYS[1]:
            if value >= SERIAL_DAYS[1]:
                raise ValueError(f"{value} is not a spreadsheet's day number, as the times above it are")
            return self._from_value(datetime(1899, 12, 30, tzinfo=self._zone) + timedelta(seconds=round(value * 86400)))
        counts_from_zero = bool(sample) and max(sample) <= 100_000_000
        if value > 0 and not counts_from_zero:
            raise ValueError(f"{value} is not a date and time")
        return int(value) if counts_from_zero and value >= 0 else None

    @cached_property
    def _first_numbers(self) -> list[float]:
        spellings = (text(cell).replace(",", ".") for cell in islice(self._survey(), 3000))
        return [float(each) for each in spellings if re.fullmatch(r"\d+(\.\d+)?", each) and float(each)]

    def _written_out(self, spelling: str) -> datetime:
        hour = minute = second = 0
        offset = None
        if clock := _CLOCK.search(spelling):
            hour, minute, second = int(clock[1]), int(clock[2]), int(clock[3] or 0)
            if clock[4]:
                hour = hour % 12 + (12 if clock[4] == "p" else 0)
            if clock[5] or clock[6]:
                shift = timedelta(hours=int(clock[7] or 0), minutes=int(clock[8] or 0))
                offset = timezone(-shift if clock[6] == "-" else shift)
            spelling = f"{spelling[: clock.start()]} {spelling[clock.end() :]}"
        year, month, day = self._date(spelling.strip(" ,-_:"))
        if (hour, minute, second) == (24, 0, 0):
            return datetime(year, month, day, tzinfo=offset) + timedelta(days=1)
        return datetime(year, month, day, hour, minute, second, tzinfo=offset)

    def _date(self, spelling: str) -> tuple[int, int, int]:
        if found := _NUMERIC_DATE.fullmatch(spelling):
            first, second, last = int(found[1]), int(found[3]), int(found[4])
            if len(found[1]) == 4:
                return first, second, last
            year = last if len(found[4]) == 4 else last + (2000 if last < 70 else 1900)
            if found[2] == "." and self._given_day_first is None:
                return year, second, first
            if first != second and self._day_first is None:
                raise AmbiguousError(f"{spelling!r} may be day or month first. Give --day-first or --month-first.")
            return (year, second, first) if self._day_first else (year, first, second)
        words = " ".join(re.findall(r"[a-z]+|\d+", _WEEKDAY.sub(" ", spelling))).replace("sept ", "sep ")
        for pattern in _NAMED_DATES:
            try:
                return datetime.strptime(words, pattern).replace(tzinfo=UTC).timetuple()[:3]
            except ValueError:
                continue
        raise ValueError(spelling)

    @cached_property
    def _day_first(self) -> bool | None:
        if self._given_day_first is not None:
            return self._given_day_first
        shown = set()
        for cell in self._survey():
            found = _NUMERIC_DATE.search(text(cell))
            if found and len(found[1]) <= 2 and (int(found[1]) > 12) != (int(found[3]) > 12):
                shown.add(int(found[1]) > 12)
        return shown.pop() if len(shown) == 1 else None
