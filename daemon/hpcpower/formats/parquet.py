"""A Parquet file as a Table, read a batch at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, tzinfo
from itertools import count, repeat
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hpcpower.domain.errors import InputError
from hpcpower.formats.cells import Cell
from hpcpower.formats.files import InputFile
from hpcpower.formats.table import OnBadRow, Table

BATCH_ROWS = 8192
# Repeated values take no room in the file, so each row counts as a short line of text would.
MIN_ROW_BYTES = 32
_TICKS_PER_S = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class ParquetTable(Table):
    format = "parquet"

    def __init__(self, source: InputFile, local: tzinfo | None) -> None:
        self.path = source.path
        self._local = local
        self._progress = 0.0
        with self._opened() as file:
            self.names = list(file.schema_arrow.names)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            source.check_size(sum(max(each.total_byte_size, each.num_rows * MIN_ROW_BYTES) for each in groups))

    @property
    def progress(self) -> float:
        return self._progress

    def rows(self, columns: Sequence[int | None], on_bad_row: OnBadRow) -> Iterator[tuple[int, Sequence[Cell]]]:
        names = [None if column is None else self.names[column] for column in columns]
        wanted = list({name for name in names if name is not None})
        done = 0
        with self._opened() as file:
            for batch in file.iter_batches(BATCH_ROWS, columns=wanted, use_threads=False):
                values = [repeat(None) if name is None else self._values(batch[name]) for name in names]
                yield from zip(count(done + 1), zip(*values, strict=False))
                done += batch.num_rows
                self._progress = done / max(file.metadata.num_rows, done, 1)

    def _values(self, column: Any) -> Any:
        kind = column.type
        if pa.types.is_date(kind):
            return self._values(column.cast(pa.timestamp("s")))
        if pa.types.is_timestamp(kind):
            if kind.tz is None and self._local is not UTC:
                return column.cast(pa.timestamp("us"), safe=False).to_pylist()
            ticks = _TICKS_PER_S[kind.unit]
            return [None if tick is None else tick // ticks for tick in column.cast(pa.int64()).to_pylist()]
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            # One row at a time: a batch of long power curves is too large as Python numbers.
            return (row.values.to_numpy(zero_copy_only=False) if row.is_valid else None for row in column)
        return column.to_pylist()

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
            raise InputError(f"{self.path} is damaged or cut short: {error}") from error
