"""Job history from a file of any supported format."""

from collections.abc import Callable, Iterator
from pathlib import Path

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job
from hpcpower.formats.files import InputFile
from hpcpower.formats.job_columns import known_names
from hpcpower.formats.job_table import JobTableReader
from hpcpower.formats.options import DEFAULTS, FORMATS, ReadOptions
from hpcpower.formats.pbs_log import PbsLogReader, is_pbs_log
from hpcpower.formats.sacct import text_reader
from hpcpower.formats.sacct_json import is_sacct_json, json_reader
from hpcpower.formats.sacct_rows import is_sacct_text
from hpcpower.formats.swf import SwfReader, is_swf
from hpcpower.formats.table import open_table
from hpcpower.formats.tally import Example, Reader, Tally

# Text formats other than tables: how to tell each from its first lines, and its reader.
_TEXT_FORMATS: dict[str, tuple[Callable[[str, ReadOptions], bool], Callable[[InputFile, ReadOptions], Reader]]] = {
    "pbs": (is_pbs_log, PbsLogReader),
    "sacct-json": (is_sacct_json, json_reader),
    "sacct": (is_sacct_text, text_reader),
    "swf": (lambda head, options: not options.columns and is_swf(head), SwfReader),
}


class JobSource:
    """Iterate for the ended jobs, in the file's order; the counts describe the latest pass."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._tally = Tally()
        self.format = reader.format

    def __iter__(self) -> Iterator[Job]:
        tally = self._tally = Tally()
        runs: dict[int, int] = {}  # by the key's hash, which takes a third of the key's memory
        for job, why in self._reader.read(tally):
            # Some exports give all tasks of an array one id, and some schedulers rerun a job under its submit time.
            key = hash(job.key)
            attempt = runs[key] = runs.get(key, -1) + 1
            if attempt:
                job = job._replace(key=job.key._replace(attempt=attempt))
            if why:
                tally.unlabelled[why] += 1
            yield job

    @property
    def progress(self) -> float:
        return self._reader.progress

    @property
    def skipped(self) -> int:
        return self._tally.reasons.total()

    @property
    def reasons(self) -> dict[str, int]:
        return dict(self._tally.reasons)

    @property
    def examples(self) -> list[Example]:
        return sorted(self._tally.examples)

    @property
    def unlabelled(self) -> dict[str, int]:
        return dict(self._tally.unlabelled)

    @property
    def notes(self) -> list[str]:
        """What the reader assumed, for the user to check."""
        return list(self._tally.notes)


def read_jobs(path: Path, options: ReadOptions = DEFAULTS) -> JobSource:
    """Raises InputError here for a file that cannot be used, and while iterating for damage further in."""
    if options.format is not None and options.format not in FORMATS:
        raise InputError(f"Unknown format {options.format!r}. Give one of {', '.join(FORMATS)}.")
    file = InputFile(path)
    name = options.format
    if name is None and not file.is_parquet:
        head = file.head()
        name = next((name for name, (matches, _) in _TEXT_FORMATS.items() if matches(head, options)), None)
    if name in _TEXT_FORMATS:
        if file.is_parquet:
            raise InputError(f"{path} is Parquet, not {name}. Leave out --format.")
        return JobSource(_TEXT_FORMATS[name][1](file, options))
    return JobSource(JobTableReader(open_table(file, known_names(options.mapping), options), options))
