"""Which of the daemons on a shared store acts. The lock is a lease, timed by the database's clock alone."""

import sqlalchemy as sa

from hpcpower.domain.errors import UnavailableError
from hpcpower.store.database import Database
from hpcpower.store.tables import election

_NOW_S = sa.cast(sa.extract("epoch", sa.func.clock_timestamp()), sa.Double)
_SEAT = "acting"


def claim(database: Database, candidate: str, term_s: float) -> bool:
    """Takes the lease if it is free, or renews one's own."""
    term = {"holder": candidate, "until_s": _NOW_S + term_s}
    free = sa.or_(election.c.holder == candidate, election.c.until_s < _NOW_S)
    insert = database.insert(election).values(seat=_SEAT, **term)
    statement = insert.on_conflict_do_update(index_elements=[election.c.seat], set_=term, where=free)
    with database.write_unfenced() as connection:
        return connection.scalar(statement.returning(election.c.holder)) is not None


def resign(database: Database, candidate: str) -> None:
    with database.write_unfenced() as connection:
        connection.execute(election.delete().where(election.c.holder == candidate))


def elected(database: Database) -> str | None:
    with database.read() as connection:
        holder: str | None = connection.scalar(sa.select(election.c.holder).where(election.c.until_s >= _NOW_S))
        return holder


def fence(connection: sa.Connection, candidate: str) -> None:
    """The lease cannot pass to another until this transaction has ended."""
    held = sa.select(election.c.seat).where(election.c.holder == candidate, election.c.until_s >= _NOW_S)
    if connection.scalar(held.with_for_update(read=True)) is None:
        raise UnavailableError("this daemon is standing by; the acting one takes changes and samples")
