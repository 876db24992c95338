"""CSV that a spreadsheet can open without running what a user typed."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

# A cell can also begin after a semicolon, a tab or a line end: a spreadsheet that splits on those ignores our quotes.
# Spreadsheets in East Asian locales accept the full-width signs too.
_BEFORE_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[ "]{0,256}[=+\-@\uff1d\uff0b\uff0d\uff20])')


def as_text(cell: object) -> object:
    """Puts an apostrophe before text that would be taken for a formula. Numbers stay numbers."""
    return _BEFORE_FORMULA.sub("'", cell) if isinstance(cell, str) else cell


def write_csv(out: TextIO, headers: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """None is an empty cell. Open a file with newline=""."""
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(headers)
    writer.writerows(map(as_text, row) for row in rows)
