"""Copies a whole store into an empty one, of either kind."""

from collections.abc import Callable

import sqlalchemy as sa

from hpcpower.domain.errors import InputError
from hpcpower.store.database import Database
from hpcpower.store.tables import audit, election, metadata

ROWS_PER_PART = 5000


def copy_store(source: Database, target: Database, progress: Callable[[float], None]) -> dict[str, int]:
    """From one snapshot and in one transaction, so the copy is whole or absent. Returns the rows by table."""
    tables = [table for table in metadata.sorted_tables if table is not election]
    with source.read(snapshot=True) as reading, target.read() as writing:
        # A daemon that has only started leaves nothing but documents, which are replaced.
        kept = [table for table in tables if table.name != "documents"]
        if used := [table.name for table in kept if writing.execute(table.select().limit(1)).first()]:
            raise InputError(f"the store {target.name} already has {used[0]}; restore into a new one")
        counts = {table.name: reading.scalar(sa.select(sa.func.count()).select_from(table)) or 0 for table in tables}
        done = 0
        for table in tables:
            writing.execute(table.delete())
            # The target numbers its own audit records, or its next one would collide.
            query = sa.select(*list(audit.c)[1:]).order_by(audit.c.number) if table is audit else table.select()
            for rows in reading.execute(query.execution_options(yield_per=ROWS_PER_PART)).mappings().partitions():
                writing.execute(table.insert(), [dict(row) for row in rows])
                done += len(rows)
                progress(done / sum(counts.values()))
    return counts
