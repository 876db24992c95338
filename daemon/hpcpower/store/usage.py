"""Read-only questions about what ran when."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from hpcpower.store.database import Database
from hpcpower.store.tables import curves, jobs, streams

GROUPS = {"user": jobs.c.user_name, "account": jobs.c.account, "partition": jobs.c.partition_name}
ROWS_PER_PART = 20_000


class NodeRun(NamedTuple):
    """A run as its nodes knew it."""

    node_job_id: str | None
    start_s: int
    end_s: int | None
    node_list: str
    state: str
    flags: str | None
    partition: str
    nodes: int
    cpus: int | None
    gpus: int
    exclusive: bool


class UsageStore:
    """`only` maps names in GROUPS to the value that a run must have."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def finished(self, from_s: int, to_s: int, by: str, only: Mapping[str, str]) -> Iterator[Sequence[Sequence[Any]]]:
        """In parts, the runs that touch the period: start_s, end_s, nodes, energy_j, partial, scope and name.

        By job, the name is its id, and its user, account, partition and own name follow.
        """
        run_s = sa.cast(jobs.c.end_s - jobs.c.start_s, sa.Double)
        energy_j = sa.func.coalesce(jobs.c.energy_j, jobs.c.avg_node_w * jobs.c.nodes * run_s)
        # A run that was capped, or heard only in part, has an energy but no label. Its curve knows the scope.
        unlabelled = sa.and_(jobs.c.label_scope.is_(None), jobs.c.energy_j.is_not(None))
        of_curve = sa.select(curves.c.scope).where(*(curves.c[key.name] == key for key in jobs.primary_key))
        scope = sa.case((unlabelled, of_curve.scalar_subquery()), else_=jobs.c.label_scope)
        partial = sa.case((sa.and_(unlabelled, jobs.c.flags.contains("partial")), 1), else_=0)
        names = (jobs.c.job_id, *GROUPS.values(), jobs.c.name) if by == "job" else (GROUPS[by],)
        query = sa.select(jobs.c.start_s, jobs.c.end_s, jobs.c.nodes, energy_j, partial, scope, *names).where(
            jobs.c.end_s >= from_s,
            jobs.c.start_s < to_s,
            sa.or_(jobs.c.end_s > from_s, jobs.c.start_s == jobs.c.end_s),
            *_only(only),
        )
        with self._database.read() as connection:
            yield from connection.execute(query.execution_options(yield_per=ROWS_PER_PART)).partitions()

    def running(self, before_s: int, only: Mapping[str, str]) -> int:
        return self._count(jobs.c.end_s.is_(None), jobs.c.start_s < before_s, *_only(only))

    def untimed(self, from_s: int, to_s: int, only: Mapping[str, str]) -> int:
        """Jobs that left the queue unseen, so that nobody knows whether or how long they ran."""
        ended = jobs.c.end_s >= from_s, jobs.c.end_s < to_s
        return self._count(*ended, jobs.c.start_s.is_(None), jobs.c.flags.contains("end-unseen"), *_only(only))

    def ends(self, only: Mapping[str, str]) -> tuple[int, int] | None:
        """The first and the last."""
        query = sa.select(jobs.c.end_s).where(jobs.c.end_s.is_not(None), jobs.c.start_s.is_not(None), *_only(only))
        with self._database.read() as connection:
            first_s, last_s = (
                connection.scalar(query.order_by(order).limit(1)) for order in (jobs.c.end_s, jobs.c.end_s.desc())
            )
        return None if first_s is None or last_s is None else (first_s, last_s)

    def on_nodes(self, from_s: int, to_s: int) -> list[NodeRun]:
        names = [name.replace("partition", "partition_name") for name in NodeRun._fields]
        query = sa.select(*(jobs.c[name] for name in names)).where(jobs.c.start_s < to_s, jobs.c.node_list != "")
        both = sa.union_all(query.where(jobs.c.end_s.is_(None)), query.where(jobs.c.end_s > from_s))
        with self._database.read() as connection:
            return [NodeRun(*row) for row in connection.execute(both)]

    def nodes_heard(self, since_s: float, *, except_stream: str) -> set[str]:
        query = sa.select(streams.c.node).where(streams.c.heard_s >= since_s, streams.c.stream != except_stream)
        with self._database.read() as connection:
            return set(connection.scalars(query))

    def _count(self, *conditions: sa.ColumnElement[bool]) -> int:
        with self._database.read() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(jobs).where(*conditions)) or 0


def _only(only: Mapping[str, str]) -> list[sa.ColumnElement[bool]]:
    return [GROUPS[name] == value for name, value in only.items()]
