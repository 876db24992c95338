"""The connection to the database, its migrations and its transactions."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from hpcpower.domain.errors import InputError, UnavailableError

Item = TypeVar("Item")

REVISION = "0001"
# SQLite allows 32,766 parameters in a statement.
KEYS_PER_QUERY = 5000


class Database:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        url = sa.URL.create("sqlite", database=str(path))
        self._engine = sa.create_engine(url, connect_args={"timeout": 30}, max_overflow=-1, hide_parameters=True)
        self._writing = threading.RLock()
        sa.event.listen(self._engine, "connect", _set_up_sqlite)
        # Python's driver would run DDL outside the transaction, and a migration cut short would stay half done.
        sa.event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        self._migrate()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except (sa.exc.IntegrityError, sa.exc.ProgrammingError):
            raise
        except sa.exc.DatabaseError as error:
            raise UnavailableError(f"the store {self.name} failed: {error.orig}") from error

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """One transaction, on disk when the block ends."""
        with self._writing, self.read() as connection:
            yield connection

    def insert(self, table: sa.Table) -> sqlite.Insert:
        """An INSERT that can say what to do on a conflict."""
        return sqlite.insert(table)

    def upsert(self, connection: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        """Sets the columns that the rows have, and leaves the others of an existing row."""
        if rows:
            insert, key = self.insert(table), table.primary_key.columns
            changed = {name: insert.excluded[name] for name in rows[0] if name not in key}
            connection.execute(insert.on_conflict_do_update(index_elements=list(key), set_=changed), rows)

    def close(self) -> None:
        self._engine.dispose()

    def _migrate(self) -> None:
        with self.write() as connection:
            known = sa.inspect(connection).has_table("alembic_version")
            found = connection.scalar(sa.text("SELECT version_num FROM alembic_version")) if known else None
            if found == REVISION:
                return
            if found and found > REVISION:
                raise InputError(f"the store {self.name} has format {found}, newer than this hpcpower's {REVISION}")
            from alembic import command, config

            alembic = config.Config(attributes={"connection": connection})
            alembic.set_main_option("script_location", "hpcpower.store:migrations")
            command.upgrade(alembic, REVISION)


def _set_up_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None
    # FULL, because a collector drops a sample once we have acknowledged it.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "cache_size=-32000", "journal_size_limit=67108864"):
        connection.execute(f"PRAGMA {pragma}")


def in_parts(items: Sequence[Item], size: int = KEYS_PER_QUERY) -> Iterator[Sequence[Item]]:
    return (items[at : at + size] for at in range(0, len(items), size))
