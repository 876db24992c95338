"""Backups, which are SQLite files whatever the store, and exports of the job history."""

import contextlib
import csv
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hpcpower.app.config import Config
from hpcpower.app.core import Core, open_store
from hpcpower.app.election import another_acts
from hpcpower.domain.errors import DeniedError, InputError, UnavailableError
from hpcpower.reports.spreadsheet import as_text
from hpcpower.store.copying import copy_store
from hpcpower.store.database import Database
from hpcpower.store.folder import StateFolder
from hpcpower.store.jobs import Record

Progress = Callable[[float], None]

_TEXTS = ("job_id", "cluster", "user", "name", "account", "partition", "qos")
_COUNTS = ("nodes", "cpus", "gpus", "mem_mb", "time_limit_s")
_TIMES = ("submit_time", "start_time", "end_time")
_AMOUNTS = ("avg_node_w", "min_node_w", "max_node_w", "predicted_avg_node_w", "predicted_upper_node_w")
_COLUMNS = (*_TEXTS, *_COUNTS, "exclusive", *_TIMES, *_AMOUNTS, "source", "scope")


@contextlib.contextmanager
def _existing_store(config: Config) -> Iterator[Core]:
    """Only read, so it does not matter whether a daemon owns it."""
    database = StateFolder(config.state_dir).database
    try:
        if config.store_url is None:
            database.open("rb").close()
    except PermissionError as error:
        raise DeniedError(f"cannot read {database}: run this as the user that owns it") from error
    except OSError as error:
        raise UnavailableError(f"there is no store at {database}") from error
    core = Core(config)
    with contextlib.closing(core.store.database):
        yield core


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    """Private, since it names users' jobs, and under its name only once it is whole."""
    if path.exists():
        raise InputError(f"{path} exists; choose a new name")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".hpcpower-") as folder:
            draft = Path(folder, path.name)
            draft.touch(0o600)
            yield draft
            draft.rename(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def backup(config: Config, path: Path, progress: Progress) -> dict[str, int]:
    with _existing_store(config) as core, _new_file(path) as draft, contextlib.closing(Database(draft)) as target:
        return copy_store(core.store.database, target, progress)


def restore(config: Config, path: Path, progress: Progress) -> dict[str, int]:
    folder = StateFolder(config.state_dir)
    folder.create()
    lock = folder.lock(folder.owner_lock)
    if lock is None or another_acts(config):
        raise UnavailableError("a daemon is using the store; stop it first")
    with lock, tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        # A copy, because opening an older release's backup migrates it.
        copy = Path(scratch, "backup.db")
        try:
            shutil.copyfile(path, copy)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        if not Database.is_store(copy):
            raise InputError(f"{path} is not a backup made by `hpcpowerctl backup`")
        with contextlib.closing(Database(copy)) as source, contextlib.closing(open_store(config).database) as target:
            return copy_store(source, target, progress)


def export(config: Config, path: Path, since_s: float, progress: Progress) -> int:
    """A job table that `import` and `evaluate` read. Returns the number of jobs."""
    writers = {".csv": _write_csv, ".parquet": _write_parquet}
    if path.suffix.lower() not in writers:
        raise InputError(f"{path} must end in .csv or .parquet")
    exported = 0
    with _existing_store(config) as core, _new_file(path) as draft:
        total = core.store.jobs.counts().jobs

        def parts() -> Iterator[list[tuple[Any, ...]]]:
            nonlocal exported
            for records in core.store.jobs.all_finished(since_s):
                yield [_row(record) for record in records]
                exported += len(records)
                progress(exported / total)

        writers[path.suffix.lower()](draft, parts())
    return exported


def _row(record: Record) -> tuple[Any, ...]:
    job, request, predicted = record.job, record.job.request, record.prediction
    label = job.label or (None,) * 5
    return (
        *(job.key.job_id, job.key.cluster, request.user, request.name, request.account, request.partition, request.qos),
        *(getattr(request, name) for name in _COUNTS),
        request.exclusive,
        *(datetime.fromtimestamp(time_s or 0, UTC) for time_s in (job.key.submit_s, job.start_s, job.end_s)),
        # A table's watts are taken as the whole node's.
        *(label[:3] if label[4] == "node" else (None,) * 3),
        *((predicted.avg_node_w, predicted.upper_node_w) if predicted else (None, None)),
        *label[3:],
    )


def _write_csv(path: Path, parts: Iterator[Sequence[tuple[Any, ...]]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(_COLUMNS)
        for rows in parts:
            table.writerows((*map(as_text, row[: len(_TEXTS)]), *row[len(_TEXTS) :]) for row in rows)


def _write_parquet(path: Path, parts: Iterator[Sequence[tuple[Any, ...]]]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    kinds = dict.fromkeys(_COUNTS, pa.int64()) | dict.fromkeys(_AMOUNTS, pa.float64()) | {"exclusive": pa.bool_()}
    kinds |= dict.fromkeys(_TIMES, pa.timestamp("ms", "UTC"))
    schema = pa.schema([(name, kinds.get(name, pa.string())) for name in _COLUMNS])
    with parquet.ParquetWriter(path, schema) as writer:
        for rows in parts:
            writer.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema=schema))
