"""What a reader cannot learn from the file itself."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

FORMATS = ("sacct", "sacct-json", "pbs", "csv", "tsv", "parquet", "pm100", "f-data", "swf")


class ReadOptions(NamedTuple):
    format: str | None = None  # one of FORMATS; None recognises it
    columns: Sequence[str] | None = None  # names for a file without a header
    mapping: Mapping[str, str] | None = None  # our field -> the file's column
    timezone: str | None = None  # for times without an offset
    day_first: bool | None = None  # for dates such as 01/02/2024
    cluster: str | None = None  # replaces the name in the file
    all_jobs: bool = False  # the sacct dump leaves out no job that ran on its nodes


DEFAULTS = ReadOptions()
