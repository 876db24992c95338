"""Job history from a file of any supported format."""

from collections.abc import Callable, Iterator
from pathlib import Path

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job
from hpcpower.formats.files import InputFile
from hpcpower.formats.job_columns import known_names
from hpcpower.formats.job_table import JobTableReader
from hpcpower.formats.options import FORMATS, ReadOptions
from hpcpower.formats.swf import SwfReader, is_swf
from hpcpower.formats.table import open_table
from hpcpower.formats.tally import BadRowError, Example, Reader, Tally

# Text formats other than tables: how to tell each from its first lines, and its reader.
_TEXT_FORMATS: dict[str, tuple[Callable[[str, ReadOptions], bool], Callable[[InputFile, ReadOptions], Reader]]] = {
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
        starts_s: dict[int, int | None] = {}  # by the key's hash, which takes a third of the key's memory
        for line, job, why in self._reader.read(tally):
            # Overlapping exports repeat a run, and some schedulers rerun a job under its first submit time.
            while (key := hash(job.key)) in starts_s and starts_s[key] != job.start_s:
                job = job._replace(key=job.key._replace(attempt=job.key.attempt + 1))
            if key in starts_s:
                tally.skip(line, BadRowError("repeats an earlier row"))
                continue
            starts_s[key] = job.start_s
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


def read_jobs(path: Path, options: ReadOptions = ReadOptions()) -> JobSource:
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
