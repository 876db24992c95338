"""Submissions, kept until their jobs have appeared."""

from collections.abc import Collection

import sqlalchemy as sa

from hpcpower.domain.job import Request
from hpcpower.domain.submission import Submitted
from hpcpower.store.database import Database, in_parts
from hpcpower.store.tables import submissions


class SubmissionStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, submitted: Collection[Submitted]) -> None:
        if submitted:
            rows = [item._asdict() | {"request": item.request._asdict()} for item in submitted]
            with self._database.write_unfenced() as connection:
                self._database.upsert(connection, submissions, rows)

    def requests(self, tokens: Collection[str]) -> dict[str, Request]:
        query = sa.select(submissions.c.token, submissions.c.request)
        with self._database.read() as connection:
            return {
                token: Request(**fields | {"script_tokens": tuple(fields["script_tokens"])})
                for part in in_parts(list(tokens))
                for token, fields in connection.execute(query.where(submissions.c.token.in_(part)))
            }

    def forget(self, before_s: float, keep: Collection[str]) -> None:
        with self._database.write() as connection:
            old = connection.scalars(sa.select(submissions.c.token).where(submissions.c.time_s < before_s))
            for part in in_parts([token for token in old if token not in keep]):
                connection.execute(submissions.delete().where(submissions.c.token.in_(part)))
