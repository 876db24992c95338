"""Small typed documents, and the record of who changed what."""

from typing import NamedTuple, TypeVar

import sqlalchemy as sa
from pydantic import TypeAdapter

from hpcpower.store.database import Database
from hpcpower.store.tables import audit, documents

Body = TypeVar("Body")


class AuditEntry(NamedTuple):
    time_s: float
    actor: str
    change: str


class DocumentStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, name: str, kind: type[Body]) -> Body | None:
        with self._database.read() as connection:
            body = connection.scalar(sa.select(documents.c.body).where(documents.c.name == name))
        return None if body is None else TypeAdapter(kind).validate_json(body)

    def put(self, name: str, body: object, entry: AuditEntry | None = None) -> None:
        """A change and its audit entry are stored together or not at all."""
        row = {"name": name, "body": TypeAdapter(type(body)).dump_json(body).decode()}
        with self._database.write() as connection:
            self._database.upsert(connection, documents, [row])
            if entry:
                connection.execute(audit.insert(), entry._asdict())

    def audit(self, limit: int) -> list[AuditEntry]:
        query = sa.select(audit.c.time_s, audit.c.actor, audit.c.change).order_by(audit.c.number.desc()).limit(limit)
        with self._database.read() as connection:
            return [AuditEntry(*row) for row in connection.execute(query)]
