"""The connection to SQLite or PostgreSQL, its migrations and its transactions."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from hpcpower.domain.errors import InputError, UnavailableError

Item = TypeVar("Item")

REVISION = "0001"
# SQLite allows 32,766 parameters in a statement.
KEYS_PER_QUERY = 5000
# PostgreSQL ends a write that its client leaves open for this long, so a frozen daemon keeps no lock.
IDLE_WRITE_MS = 5000
_MIGRATION_LOCK = 0x68706370


class Database:
    def __init__(self, where: Path | str) -> None:
        """`where` is an SQLite file, or a PostgreSQL URL."""
        self.shared = isinstance(where, str)
        self._engine = _postgresql(where) if isinstance(where, str) else _sqlite(where)
        self.name = self._engine.url.set(query={}).render_as_string() if self.shared else str(where)
        self._writing = threading.RLock()
        self._thread = threading.local()
        # Where several daemons share the store, this raises unless ours is the one elected to write.
        self.fence: Callable[[sa.Connection], None] | None = None
        self._migrate()

    @contextmanager
    def read(self, *, snapshot: bool = False) -> Iterator[sa.Connection]:
        if joined := getattr(self._thread, "writing", None):
            yield joined
            return
        try:
            with self._engine.connect() as connection:
                if snapshot and self.shared:
                    connection.execution_options(isolation_level="REPEATABLE READ")
                with connection.begin():
                    yield connection
        except sa.exc.IntegrityError:
            raise
        except sa.exc.DBAPIError as error:
            raise UnavailableError(f"the store {self.name} failed: {' '.join(str(error.orig).split())}") from error

    @contextmanager
    def write_unfenced(self) -> Iterator[sa.Connection]:
        """For what every daemon on a shared store may write."""
        if not self.shared:
            with self._writing, self.read() as connection:
                yield connection
            return
        with self.read() as connection:
            connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {IDLE_WRITE_MS}")
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """One transaction, on disk when the block ends. This thread's reads and writes inside the block join it."""
        if joined := getattr(self._thread, "writing", None):
            yield joined
            return
        with self._writing, self.write_unfenced() as connection:
            if self.fence:
                self.fence(connection)
            self._thread.writing = connection
            try:
                yield connection
            finally:
                self._thread.writing = None

    def insert(self, table: sa.Table) -> Any:
        """An INSERT that can say what to do on a conflict."""
        if self.shared:
            from sqlalchemy.dialects import postgresql

            return postgresql.insert(table)
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)

    def insert_many(
        self, connection: sa.Connection, table: sa.Table, names: Sequence[str], rows: Sequence[tuple[Any, ...]]
    ) -> None:
        """Of plain values. SQLAlchemy's handling of each parameter would triple the time of a large import."""
        marks = ", ".join(["%s" if self.shared else "?"] * len(names))
        if rows:
            connection.exec_driver_sql(f"INSERT INTO {table.name} ({', '.join(names)}) VALUES ({marks})", list(rows))

    def upsert(self, connection: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        """Sets the columns that the rows have, and leaves the others of an existing row."""
        if rows:
            insert, key = self.insert(table), table.primary_key.columns
            changed = {name: insert.excluded[name] for name in rows[0] if name not in key}
            connection.execute(insert.on_conflict_do_update(index_elements=list(key), set_=changed), rows)

    @staticmethod
    def is_store(path: Path) -> bool:
        engine = _sqlite(path)
        try:
            return sa.inspect(engine).has_table("alembic_version")
        except sa.exc.DBAPIError:
            return False
        finally:
            engine.dispose()

    def close(self) -> None:
        self._engine.dispose()

    def _migrate(self) -> None:
        with self.read() as connection:
            if self.shared:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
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


def _sqlite(path: Path) -> sa.Engine:
    def set_up(connection: Any, _record: object) -> None:
        connection.isolation_level = None
        # FULL, because a collector drops a sample once we have acknowledged it.
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "cache_size=-32000", "journal_size_limit=67108864"):
            connection.execute(f"PRAGMA {pragma}")

    url = sa.URL.create("sqlite", database=str(path))
    engine = sa.create_engine(url, connect_args={"timeout": 30}, max_overflow=-1, hide_parameters=True)
    sa.event.listen(engine, "connect", set_up)
    # Python's driver would run DDL outside the transaction, and a migration cut short would stay half done.
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _postgresql(url: str) -> sa.Engine:
    try:
        parsed = sa.make_url(url).set(drivername="postgresql+psycopg")
        # A server that has vanished must be noticed in seconds, not in the kernel's quarter of an hour.
        limits = {"connect_timeout": 3, "tcp_user_timeout": 5000, "keepalives_idle": 5, "keepalives_interval": 2}
        return sa.create_engine(parsed, connect_args=limits, pool_pre_ping=True, max_overflow=-1, hide_parameters=True)
    except ImportError as error:
        raise InputError("a PostgreSQL store needs hpcpower's `postgres` extra (psycopg)") from error
    except (sa.exc.ArgumentError, ValueError):
        raise InputError("store_url is not like postgresql://USER@HOST/DATABASE") from None  # it may hold a password


def in_parts(items: Sequence[Item], size: int = KEYS_PER_QUERY) -> Iterator[Sequence[Item]]:
    return (items[at : at + size] for at in range(0, len(items), size))
