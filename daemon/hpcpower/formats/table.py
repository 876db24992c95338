"""Tables as people save them: any common separator, a title above the header, empty rows, any letter case.

`read_table` serves small files in which every row must be right. Readers that skip bad rows use a `Table`.
"""

import _csv
import csv
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import tzinfo
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import clean_text
from hpcpower.formats import cells
from hpcpower.formats.cells import AmbiguousError, Cell, Numbers, Times
from hpcpower.formats.files import MAX_SAMPLES_BYTES, InputFile
from hpcpower.formats.options import DEFAULTS, ReadOptions
from hpcpower.formats.tally import BadRowError

SEPARATORS = (",", "\t", ";", "|")
MAX_TITLE_LINES = 50

OnBadRow = Callable[[int, ValueError], None]


def column_key(name: str) -> str:
    """`Start Time`, `start_time` and `StartTime` are one name."""
    return re.sub(r"[\W_]+", "", name.lower())


class Header(NamedTuple):
    names: list[str]
    separator: str  # a space stands for any run of them
    lines: int  # up to and including the header


def split_lines(lines: Iterable[str], separator: str) -> _csv.Reader:
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def find_header(head: str, known: Collection[str], columns: Sequence[str] | None = None) -> Header:
    """The line, and the separator, that give the most `known` column keys; else the widest."""
    best, best_score = Header([], ",", 0), (-1, 0)
    for number, line in enumerate(head.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES], 1):
        for separator in (*SEPARATORS, " "):
            names = [name.strip() for name in next(split_lines([line[:50_000]], separator), [])]
            matches = len({column_key(name) for name in names}.intersection(known))
            if separator == " " and (any(other in line for other in SEPARATORS) or 2 * matches <= len(names)):
                continue  # prose
            if columns:
                score = (matches if matches > 1 else 0, -abs(len(names) - len(columns)))
            else:
                score = (matches, 0 if matches else len(names))
            if score > best_score:
                best, best_score = Header(names, separator, number), score
    if columns:
        return Header(list(columns), best.separator, best.lines if best_score[0] > 1 else 0)
    return best


class Table(ABC):
    path: Path
    names: list[str]
    format: str
    separator = ","
    # People leave out the empty cells at a row's end; in a program's export, a short row is damage.
    hand_typed = False

    @property
    @abstractmethod
    def progress(self) -> float: ...

    @abstractmethod
    def rows(self, columns: Sequence[int | None], on_bad_row: OnBadRow) -> Iterator[tuple[int, Sequence[Cell]]]:
        """Each row's line number and its cells in `columns`; None for a column that is None."""

    def find(self, *names: str) -> int | None:
        """The column with the first of these names that the table has."""
        keys = [column_key(name) for name in self.names]
        for key in map(column_key, names):
            if keys.count(key) > 1:
                raise InputError(f"{self.path} has two columns named {self.names[keys.index(key)]!r}. Rename one.")
            if key in keys:
                return keys.index(key)
        return None

    def lacks(self, what: str, advice: str = "") -> InputError:
        found = clean_text(", ".join(self.names)) or "none"
        return InputError(f"{self.path} has no column for {what}. Its columns: {found}. {advice}".strip())

    def numbers(self, columns: Sequence[int | None]) -> Numbers:
        def survey() -> Iterator[Cell]:
            return self._cells(columns)

        if self.separator == ",":
            return Numbers(survey)
        return Numbers(survey, "unknown" if self.hand_typed or self.separator == ";" else "likely")

    def times(self, columns: Sequence[int | None], local: tzinfo | None, day_first: bool | None) -> Times:
        return Times(local, day_first, lambda: self._cells(columns))

    def _cells(self, columns: Sequence[int | None]) -> Iterator[Cell]:
        present = [column for column in columns if column is not None]
        return (cell for _, row in self.rows(present, lambda line, error: None) for cell in row)


class TextTable(Table):
    def __init__(self, file: InputFile, header: Header) -> None:
        self._file, self._header = file, header
        self.path, self.names = file.path, header.names
        self.format = "tsv" if header.separator == "\t" else "csv"
        self.separator = header.separator

    @property
    def progress(self) -> float:
        return self._file.progress

    def rows(self, columns: Sequence[int | None], on_bad_row: OnBadRow) -> Iterator[tuple[int, Sequence[Cell]]]:
        lines = self._file.lines()
        for _ in range(self._header.lines):
            next(lines, None)
        reader = split_lines(lines, self.separator)
        width = len(self.names)
        # With one index, itemgetter would not give a tuple.
        places = [-1 if column is None else column for column in columns]
        pick = itemgetter(*places) if len(places) > 1 else lambda row: [row[place] for place in places]
        needed = 0 if self.hand_typed else max(places, default=0) + 1
        line = self._header.lines + 1
        try:
            for row in reader:
                first, line = line, self._header.lines + reader.line_num + 1
                if not (row and (row[0].strip() or "".join(row).strip())) or row == self.names:
                    continue
                if line - first > 1 and sum(cell.count(self.separator) for cell in row if "\n" in cell) >= width:
                    raise csv.Error("a quoted cell runs over whole rows")
                if len(row) != width and (problem := self._fit(row, needed)):
                    on_bad_row(first, problem)
                    continue
                yield first, pick([*row, None])
        except csv.Error as error:
            raise InputError(f"{self.path}, near line {line}: {error}. Look for a quote that is not closed.") from error

    def _fit(self, row: list[str], needed: int) -> BadRowError | None:
        """Empty cells at the end of a row may be added, or left out past the `needed` ones. Other rows have shifted."""
        width = len(self.names)
        too_short = len(row) < (width if self.separator == " " else needed)
        if too_short or "".join(row[width:]).strip():
            return BadRowError("wrong number of columns", f"{len(row)} for {width} names")
        row += [""] * (width - len(row))
        return None


def open_table(file: InputFile, known: Iterable[str], options: ReadOptions) -> Table:
    """`known` holds the column names by which to tell the header from a title."""
    if file.is_parquet:
        from hpcpower.formats.parquet import ParquetTable  # PyArrow takes a while to load

        return ParquetTable(file, cells.zone(options.timezone))
    head = file.head()
    if not head.strip():
        raise InputError(f"{file.path} is empty.")
    if "\0" in head.partition("\n")[0]:
        raise InputError(f"{file.path} is neither UTF-8 text nor Parquet. Save it as CSV in UTF-8.")
    return TextTable(file, find_header(head, set(map(column_key, known)), options.columns))


class Column(NamedTuple):
    """A time is given in epoch seconds and a duration in seconds."""

    kind: Literal["text", "number", "time", "duration", "flag"]
    aliases: tuple[str, ...] = ()
    required: bool = True
    may_be_empty: bool = False


def read_table(
    path: Path, columns: Mapping[str, Column], options: ReadOptions = DEFAULTS, max_bytes: int = MAX_SAMPLES_BYTES
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's line number and values; None for an empty optional cell. Raises InputError at a bad row."""
    names = [(field, *column.aliases) for field, column in columns.items()]
    table = open_table(InputFile(path, max_bytes), chain.from_iterable(names), options)
    table.hand_typed = True
    places = [table.find(*each) for each in names]
    for each, column, place in zip(names, columns.values(), places, strict=True):
        if place is None and column.required:
            raise table.lacks(each[0], f"Name one of them {' or '.join(each[:3])}.")
    kinds = [column.kind for column in columns.values()]
    numbers = table.numbers([place for place, kind in zip(places, kinds, strict=True) if kind == "number"])
    timed = [place for place, kind in zip(places, kinds, strict=True) if kind == "time"]
    parsers: dict[str, Callable[[Cell], Any]] = {
        "text": lambda cell: cells.text(cell) or None,
        "number": numbers.number,
        "time": table.times(timed, cells.zone(options.timezone), options.day_first).time_s,
        "duration": numbers.duration_s,
        "flag": cells.flag,
    }

    def refuse(line: int, error: Exception) -> None:
        raise InputError(f"{path}, line {line}: {error}") from error

    for line, row in table.rows(places, refuse):
        values = {}
        for (field, column), cell in zip(columns.items(), row, strict=True):
            try:
                values[field] = parsers[column.kind](cell)
            except (ValueError, AmbiguousError) as error:
                refuse(line, ValueError(f"{field}: {error}"))
            if values[field] is None and column.required and not column.may_be_empty:
                refuse(line, ValueError(f"{field} is empty"))
        yield line, values
