"""sacct's text as rows of fields. sacct quotes nothing, so a name may hold the delimiter or a line break."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hpcpower.formats.options import ReadOptions
from hpcpower.formats.table import MAX_TITLE_LINES, OnBadRow, column_key, split_lines
from hpcpower.formats.tally import BadRowError

# Past these, a row is damage and not an odd name.
MAX_SURPLUS_FIELDS = 100
MAX_ROW_LINES = 1000

_FREE_TEXT = "jobname comment admincomment systemcomment submitline workdir constraints extra stdin stdout stderr"
_FREE_TEXT += " container wckey licenses reason"
_LISTS = {
    "reqtres alloctres": r"([^=,]+=[^=,]*(,[^=,]+=[^=,]*)*)?",
    "nodelist": r"(None assigned|\(null\)|([\w.,\-]|\[[\d,\-]+\])*)",
    "partition reqgres allocgres flags": r"[^|\n;\t]*",
}
_SINGLES = {
    "jobid jobidraw": r"\d[\w.+\[\],%:\-]*",
    "submit eligible start end": r"(\d.*\d.*|[A-Za-z]{3,9},? .*\d.*|Unknown|None|)",
    "elapsed timelimit suspended cputime totalcpu": r"([\d:.\-]*|UNLIMITED|Partition_Limit|INVALID)",
    "state": r"[A-Za-z_]*( by \d+)?",
    "exitcode derivedexitcode": r"(\d+:\d+)?",
    "nnodes ncpus reqcpus alloccpus reqnodes allocnodes ntasks uid gid elapsedraw consumedenergy consumedenergyraw"
    " reqmem": r"(\d[\d.,]*[KMGTP?]?[nc]?)?",
    "user account cluster qos group": r"[^\n]*",
}
_SHAPES = {key: re.compile(shape) for keys, shape in (_LISTS | _SINGLES).items() for key in keys.split()}
FREE_TEXT = frozenset(_FREE_TEXT.split())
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
            return shape._replace(keys=given or shape.keys)
    if not given:
        return None
    return Shape(given, max("|\t;,", key=lambda mark: sum(line.count(mark) >= len(given) - 1 for line in lines)))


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
    if options.mapping:
        return False
    shape = find_shape(head, options.columns)
    if shape is None:
        return len(re.findall(r"(?m)^\d+[\w.+\[\]\-,]*\|.*\|.*\|", "\n".join(head.split("\n", 2)[:2]))) > 0 and bool(
            re.match(r"\d", head)
        )
    known = FIELD_KEYS.intersection(shape.keys)
    has_watts = any(re.search(r"(node|job)w$|power|watts|^energy", key) for key in shape.keys)
    is_table = has_watts or not {"starttime", "endtime", "nodes"}.isdisjoint(shape.keys)
    return not is_table and (bool(known & _TELLTALE) or len(known) == len(shape.keys))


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
        held: list[str] = []
        first = 0
        for number, fields in lines:
            if held and len(fields) < 2 and not "".join(fields).strip():
                continue
            if held and number - first < MAX_ROW_LINES and self._continues(held, fields):
                held[-1:] = [f"{held[-1]}\n{fields[0]}", *fields[1:]]
                continue
            if row := self._finished(first, held, on_bad_row):
                yield first, row
            held, first = fields, number
        if row := self._finished(first, held, on_bad_row):
            yield first, row

    def _continues(self, held: list[str], fields: list[str]) -> bool:
        if len(fields) >= self._width:
            # Usually a whole row, unless the break came in the first column.
            return len(held) < self._width and self._keys[0] in FREE_TEXT and len(held) == 1
        if self._starts_row(fields) or not "".join(fields).strip():
            return False
        if len(held) < self._width:
            return not FREE_TEXT.isdisjoint(self._keys[: len(held)])
        return self._keys[-1] in FREE_TEXT or self._aligned(held) is None

    def _starts_row(self, fields: list[str]) -> bool:
        if self._keys[0] in FREE_TEXT or len(fields) <= max(self._id_at, 1):
            return False
        for key, field in zip(self._keys, fields[:-1], strict=False):
            if key in self._stretchy:
                break
            if key in _SHAPES and not _SHAPES[key].fullmatch(field):
                return False
        return self._keys[0] in _SHAPES

    def _finished(self, line: int, fields: list[str], on_bad_row: OnBadRow) -> list[str] | None:
        if len(fields) == self._width and fields[self._id_at]:
            return fields
        if not "".join(fields).strip():
            return None
        if row := self._aligned(fields):
            return row
        on_bad_row(line, BadRowError("wrong number of columns", f"{len(fields)} for {self._width} names"))
        return None

    def _aligned(self, fields: list[str]) -> list[str] | None:
        """Gives the surplus fields to the columns of free text, so that every other column has its usual shape."""
        if len(fields) > self._width and not fields[-1]:
            # sacct -p ends each row with the delimiter.
            return self._aligned(fields[:-1]) or self._fitted(fields) if len(fields) - self._width < 9 else None
        return fields if len(fields) == self._width else self._fitted(fields)

    def _fitted(self, fields: list[str]) -> list[str] | None:
        surplus = len(fields) - self._width
        if not 0 < surplus <= MAX_SURPLUS_FIELDS:
            return None
        # The columns so far, by how many surplus fields they have taken; an earlier column takes them first.
        ways: dict[int, list[str]] = {0: []}
        for at, key in enumerate(self._keys):
            shape, reached = _SHAPES.get(key), {}
            for used, row in sorted(ways.items(), reverse=True):
                for total in range(used, surplus + 1 if key in self._stretchy else used + 1):
                    if total not in reached:
                        value = self._delimiter.join(fields[at + used : at + total + 1])
                        if shape is None or (len(value) < 100_000 and shape.fullmatch(value.strip())):
                            reached[total] = [*row, value]
            ways = reached
        return ways.get(surplus)
