"""sacct's text as rows of fields. sacct quotes nothing, so a name may hold the delimiter or a line break."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from hpcpower.formats.job_columns import POWER_FIELDS
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.table import MAX_TITLE_LINES, OnBadRow, column_key, split_lines
from hpcpower.formats.tally import BadRowError

# Past these, a row is damage and not an odd name.
MAX_SURPLUS_FIELDS = 100
MAX_ROW_LINES = 1000
MAX_FITTED_CHARS = 100_000

_FREE_TEXT = "jobname comment admincomment systemcomment submitline workdir constraints extra stdin stdout stderr"
_FREE_TEXT += " container wckey licenses reason"
_LISTS = {
    # No name twice; the search for one is quadratic, hence the bound.
    "reqtres alloctres": r"(?!(?s:.){2000})(?!(?:.*,)?([^=,]+)=.*,\1=)([^=,]+=[^=,]*(,[^=,]+=[^=,]*)*)?",
    "nodelist": r"(None assigned|\(null\)|([\w.,\-]|\[[\d,\-]+\])*)",
    "partition reqgres allocgres flags": r"[^|\n;\t]*",
}
_SINGLES = {
    "jobid jobidraw": r"\d[\w.+\[\],%:\-]*",
    "submit eligible start end": r"(\d.{5,39}|[A-Za-z]{3,9},? .{5,39}|Unknown|None|0|)",
    "elapsed timelimit suspended cputime totalcpu": r"([\d:.\-]*|UNLIMITED|Partition_Limit|INVALID)",
    "state": r"[A-Za-z_]*( by \d+)?",
    "exitcode derivedexitcode": r"(\d+:\d+)?",
    "nnodes ncpus reqcpus alloccpus reqnodes allocnodes ntasks uid gid elapsedraw consumedenergy consumedenergyraw"
    " reqmem": r"(\d[\d.,]*[KMGTP?]?[nc]?)?",
    "user account cluster qos group": r"[^\n]*",
}
_SHAPES = {key: re.compile(shape) for keys, shape in (_LISTS | _SINGLES).items() for key in keys.split()}
FREE_TEXT = frozenset(_FREE_TEXT.split())
# sacct -p ends each row with the delimiter, which makes one more column, always empty.
_TRAILING = "<trailing>"
_COMMA_LISTS = frozenset(key for keys in _LISTS for key in keys.split())
FIELD_KEYS = FREE_TEXT | _SHAPES.keys() | {"timelimitraw", "maxrss", "averss", "maxvmsize", "priority", "cputimeraw"}
# Names that a job table of another origin would hardly use.
_TELLTALE = {"jobidraw", "alloctres", "reqtres", "consumedenergy", "consumedenergyraw", "nnodes", "ncpus", "alloccpus"}
_TELLTALE |= {"reqcpus", "reqmem", "allocnodes", "elapsedraw", "exitcode", "nodelist", "elapsed"}
_RULER = re.compile(r"-+( -+)+ *")

Row = tuple[int, list[str]]


class Shape(NamedTuple):
    keys: list[str]
    delimiter: str
    header_lines: int = 0
    spans: Sequence[tuple[int, int]] = ()  # of fixed-width output


def find_shape(head: str, columns: Sequence[str] | None) -> Shape | None:
    lines = head.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]
    given = [column_key(name.partition("%")[0]) for name in columns or ()]
    for number, line in enumerate(lines, 1):
        if len(line) > 10_000 or len(FIELD_KEYS.intersection(re.findall("[a-z]+", line.lower()))) < 3:
            continue
        if number < len(lines) and _RULER.fullmatch(lines[number]):
            spans = [dashes.span() for dashes in re.finditer("-+", lines[number])]
            return Shape(given or [_completed(line[start:end]) for start, end in spans], " ", number + 1, spans)
        if shape := _delimited(line, number):
            trails = line.rstrip(" ").endswith(shape.delimiter)
            return _with_trailing(shape._replace(keys=given or shape.keys), lines[number:], trails)
    if not given:
        return None
    delimiter = max("|\t;,", key=lambda mark: sum(line.count(mark) >= len(given) - 1 for line in lines))
    return _with_trailing(Shape(given, delimiter), lines, False)


def _with_trailing(shape: Shape, lines: list[str], announced: bool) -> Shape:
    """`announced`: the header, too, ends with the delimiter. Otherwise most rows must be whole without their ends."""
    width = len(shape.keys)
    full = [fields for _, fields in _split(iter(lines), shape) if len(fields) >= width]
    spare = [len(row) - width for row in full if not "".join(row[width:]).strip() and all(map(_fits, shape.keys, row))]
    count = min(spare) if 2 * len(spare) > len(full) else int(announced)
    return shape._replace(keys=[*shape.keys, *[_TRAILING] * count])


def _delimited(line: str, number: int) -> Shape | None:
    between = re.search(r"(?i)job_?id(?:raw)?\"? *([^\w\s\"]+|\t)", line)
    marks = ["|", "\t", ";", ",", *([between[1]] if between else [])]
    options = [Shape([column_key(name) for name in line.split(mark)], mark, number) for mark in marks]
    best = max(options, key=lambda shape: len(FIELD_KEYS.intersection(shape.keys)))
    while best.keys and not best.keys[-1]:
        best.keys.pop()
    return best if len(FIELD_KEYS.intersection(best.keys)) >= 3 else None


def _completed(name: str) -> str:
    """Fixed-width output cuts a heading to its column."""
    key = column_key(name)
    longer = [known for known in FIELD_KEYS if known.startswith(key)]
    return longer[0] if key not in FIELD_KEYS and len(longer) == 1 else key


def is_sacct_text(head: str, options: ReadOptions) -> bool:
    shape = find_shape(head, options.columns)
    if shape is None:
        return not options.mapping and bool(re.match(r"\d[\w.+\[\]\-,]*\|.*\|.*\|", head))
    keys = set(shape.keys) - {_TRAILING}
    if options.mapping:
        # As a table, a dump's energy would be taken as given, shared or not.
        return bool(keys & {"consumedenergy", "consumedenergyraw"}) and set(POWER_FIELDS).isdisjoint(options.mapping)
    if any(re.search(r"(node|job)w$|power|watts|^energy|^(start|end)time$|^nodes$", key) for key in keys):
        return False
    if not keys & {"jobid", "jobidraw"} and shape.delimiter in ",;\t":
        return False
    return bool(keys & _TELLTALE) or keys <= FIELD_KEYS


def rows(lines: Iterable[str], shape: Shape, on_bad_row: OnBadRow) -> Iterator[Row]:
    lines = iter(lines)
    for _ in range(shape.header_lines):
        next(lines, None)
    if shape.spans:
        return _fixed_rows(lines, shape, on_bad_row)
    return _Joiner(shape).rows(_split(lines, shape), on_bad_row)


def _split(lines: Iterator[str], shape: Shape) -> Iterator[Row]:
    delimiter = shape.delimiter
    # A spreadsheet may have quoted fields; a quote in sacct's own output is part of a name.
    may_quote = len(delimiter) == 1
    for number, line in enumerate(lines, shape.header_lines + 1):
        fields = line.removesuffix("\n").split(delimiter)
        if may_quote and '"' in line and (delimiter != "|" or line[0] == '"') and len(line) < 100_000:
            quoted = next(split_lines([line.removesuffix("\n")], delimiter))
            if len(quoted) == len(shape.keys) or (len(quoted) > len(shape.keys) and not quoted[-1]):
                fields = quoted
        yield number, fields


def _fixed_rows(lines: Iterator[str], shape: Shape, on_bad_row: OnBadRow) -> Iterator[Row]:
    """Widths count bytes. A value that was cut ends in a plus sign."""
    pending, first = b"", 0
    gaps = [end for _, end in shape.spans[:-1]]
    free = [span for key, span in zip(shape.keys, shape.spans, strict=False) if key in FREE_TEXT]
    for number, line in enumerate(lines, shape.header_lines + 1):
        if not pending and (not line.strip() or _RULER.fullmatch(line.rstrip())):
            continue
        row, first = pending + line.removesuffix("\n").encode(), first if pending else number
        if any(start <= len(row) < end for start, end in free) and not row.endswith(b"  ") and len(row) < gaps[-1]:
            pending = row + b"\n"
            continue
        pending = b""
        if len(shape.keys) == len(shape.spans) and all(row[gap : gap + 1] in b" " for gap in gaps):
            yield first, [row[start:end].decode(errors="replace").strip() for start, end in shape.spans]
        elif row.strip():
            on_bad_row(first, BadRowError("does not line up with the header"))


class _Joiner:
    def __init__(self, shape: Shape) -> None:
        self._keys, self._delimiter = shape.keys, shape.delimiter
        self._width = len(shape.keys)
        self._stretchy = FREE_TEXT | _COMMA_LISTS if shape.delimiter == "," else FREE_TEXT
        self._id_at = next((at for at, key in enumerate(shape.keys) if key in ("jobid", "jobidraw")), 0)

    def rows(self, lines: Iterable[Row], on_bad_row: OnBadRow) -> Iterator[Row]:
        width, id_at = self._width, self._id_at
        held: list[str] = []
        first = 0
        for number, fields in lines:
            if len(held) == width == len(fields) and held[id_at] and fields[id_at][:1].isdigit():
                yield first, held
            elif not "".join(fields).strip() and not (0 < len(held) < width and len(fields) > 1):
                continue
            elif held and number - first < MAX_ROW_LINES and self._continues(held, fields):
                held = _joined(held, fields)
                continue
            elif row := self._finished(first, held, on_bad_row):
                yield first, row
            held, first = fields, number
        if row := self._finished(first, held, on_bad_row):
            yield first, row

    def _continues(self, held: list[str], fields: list[str]) -> bool:
        if sum(map(len, held)) > MAX_FITTED_CHARS:
            return False
        if len(held) < self._width:
            if FREE_TEXT.isdisjoint(self._keys[: len(held)]):
                return False
            if len(held) + len(fields) - 1 == self._width:
                return True
            if self._fitted(_joined(held, fields)):
                # A line that is a whole row by itself follows a row that was cut short.
                return not self._fitted(fields)
            return len(fields) < self._width and not self._starts_row(fields)
        if self._starts_row(fields):
            return False
        if len(fields) >= self._width:
            return not self._fitted(held) and bool(self._fitted(_joined(held, fields)))
        if self._keys[-1] in FREE_TEXT and ("\n" in held[-1] or self._fitted(held)):
            # More of the last column, or a damaged line: a name hardly starts with a break or is full of delimiters.
            return bool(held[-1]) and len(fields) < 3
        return not self._fitted(held) and not FREE_TEXT.isdisjoint(self._keys)

    def _starts_row(self, fields: list[str]) -> bool:
        if len(fields) <= self._id_at + 1 or not _SHAPES["jobid"].fullmatch(fields[self._id_at]):
            return False
        leading = takewhile(lambda pair: pair[0] not in self._stretchy, zip(self._keys, fields[:-1], strict=False))
        return all(_fits(key, field) for key, field in leading)

    def _finished(self, line: int, fields: list[str], on_bad_row: OnBadRow) -> list[str] | None:
        if not "".join(fields).strip():
            return None
        if row := fields if len(fields) == self._width else self._fitted(fields):
            return row
        on_bad_row(line, BadRowError("wrong number of columns", f"{len(fields)} for {self._width}"))
        return None

    def _fitted(self, fields: list[str]) -> list[str] | None:
        """Gives the surplus fields to the columns of free text, so that every other column has its usual shape.

        Where two such columns adjoin, it avoids a text that starts or ends with the delimiter, then favours the first.
        """
        surplus = len(fields) - self._width
        if not 0 <= surplus <= MAX_SURPLUS_FIELDS or sum(map(len, fields)) > MAX_FITTED_CHARS:
            return None
        # By the surplus used so far: the count of odd texts, and the columns.
        ways: dict[int, tuple[int, list[str]]] = {0: (0, [])}
        for at, key in enumerate(self._keys):
            reached: dict[int, tuple[int, list[str]]] = {}
            for used, (odd, row) in sorted(ways.items(), reverse=True):
                for total in range(used, surplus + 1 if key in self._stretchy else used + 1):
                    cost = odd + (total > used and not (fields[at + used] and fields[at + total]))
                    if total not in reached or cost < reached[total][0]:
                        value = self._delimiter.join(fields[at + used : at + total + 1])
                        if _fits(key, value):
                            reached[total] = cost, [*row, value]
            ways = reached
        return ways[surplus][1] if surplus in ways else None


def _joined(held: list[str], fields: list[str]) -> list[str]:
    return [*held[:-1], f"{held[-1]}\n{fields[0]}", *fields[1:]]


def _fits(key: str, value: str) -> bool:
    if key == _TRAILING:
        return not value.strip()
    return key not in _SHAPES or bool(_SHAPES[key].fullmatch(value.strip()))
