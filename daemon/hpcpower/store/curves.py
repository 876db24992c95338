"""Collectors' samples, and the curves made of them."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from hpcpower.domain.curve import Curve, SampleBatch, WindowSum
from hpcpower.domain.job import Job, RunKey, Scope
from hpcpower.store.database import Database, in_parts
from hpcpower.store.jobs import JobStore, is_run
from hpcpower.store.tables import curves, streams, windows

_AMOUNTS = WindowSum._fields[3:]
CURVES_PER_ROUND = 5000


class CurveStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        insert = database.insert(windows)
        self._add = insert.on_conflict_do_update(
            index_elements=list(windows.primary_key.columns),
            set_={name: windows.c[name] + insert.excluded[name] for name in _AMOUNTS},
        )

    def add(self, batches: Sequence[SampleBatch]) -> list[int]:
        """Adds the samples that are new, in one transaction; returns each batch's highest stored sequence."""
        with self._database.write() as connection:
            query = sa.select(streams.c.node, streams.c.stream, streams.c.sequence)
            stored = {
                (node, stream): sequence
                for nodes in in_parts(list({batch.node for batch in batches}))
                for node, stream, sequence in connection.execute(query.where(streams.c.node.in_(nodes)))
            }
            totals: dict[tuple[Any, ...], list[float]] = {}
            for batch in batches:
                last = stored.get(batch[:2], 0)
                for sequence, parts in batch.samples:
                    if sequence > last:
                        last = sequence
                        for part in parts:
                            total = totals.get(part[:3])
                            totals[part[:3]] = (
                                [a + b for a, b in zip(total, part[3:], strict=True)] if total else [*part[3:]]
                            )
                stored[batch[:2]] = last
            if totals:
                rows = [dict(zip(WindowSum._fields, (*key, *total), strict=True)) for key, total in totals.items()]
                connection.execute(self._add, rows)
            marks = {
                b[:2]: {"node": b.node, "stream": b.stream, "sequence": stored[b[:2]], "heard_s": b.heard_s}
                for b in batches
            }
            self._database.upsert(connection, streams, list(marks.values()))
        return [stored[batch[:2]] for batch in batches]

    def heard(self) -> dict[str, float]:
        """When each node last reported."""
        query = sa.select(streams.c.node, sa.func.max(streams.c.heard_s)).group_by(streams.c.node)
        with self._database.read() as connection:
            return {node: heard_s for node, heard_s in connection.execute(query)}  # noqa: C416

    def windows(self, node_job_id: str, from_s: float, to_s: float) -> list[WindowSum]:
        with self._database.read() as connection:
            return [
                WindowSum(*row) for row in connection.execute(windows.select().where(_of(node_job_id, from_s, to_s)))
            ]

    def close(self, finished: Sequence[tuple[RunKey, Curve | None, tuple[str, float, float]]]) -> None:
        """Replaces each run's windows by its curve."""
        if finished:
            with self._database.write() as connection:
                self._database.upsert(connection, curves, [_row(key, curve) for key, curve, _ in finished if curve])
                for _, _, span in finished:
                    connection.execute(windows.delete().where(_of(*span)))

    def get(self, key: RunKey) -> Curve | None:
        with self._database.read() as connection:
            row = connection.execute(curves.select().where(is_run(curves, key))).first()
        return _curve(row) if row else None

    def recent(self, limit: int) -> list[tuple[Job, Curve]]:
        """The newest, oldest first."""
        with self._database.read() as connection:
            rows = connection.execute(curves.select().order_by(curves.c.start_s.desc()).limit(limit)).all()
        found = {_key(row): _curve(row) for row in reversed(rows)}
        records = JobStore(self._database).get(list(found))
        return [(records[key].job, curve) for key, curve in found.items() if key in records]

    def coarsen(self, before_s: float, step_s: int, coarsened: Callable[[Curve, int], Curve]) -> None:
        query = curves.select().where(curves.c.step_s < step_s, curves.c.start_s < before_s).limit(CURVES_PER_ROUND)
        with self._database.write() as connection:
            found = connection.execute(query).all()
            rows = [_row(_key(r), coarsened(_curve(r), step_s)) for r in found]
            self._database.upsert(connection, curves, rows)

    def forget(self, *, curves_before_s: float, streams_before_s: float, unclaimed_before_s: float) -> None:
        with self._database.write() as connection:
            connection.execute(curves.delete().where(curves.c.start_s < curves_before_s))
            connection.execute(streams.delete().where(streams.c.heard_s < streams_before_s))
            connection.execute(windows.delete().where(windows.c.start_s < unclaimed_before_s))


def _of(node_job_id: str, from_s: float, to_s: float) -> sa.ColumnElement[bool]:
    return sa.and_(windows.c.node_job_id == node_job_id, windows.c.start_s > from_s, windows.c.start_s <= to_s)


def _row(key: RunKey, curve: Curve) -> dict[str, Any]:
    packed = struct.pack(f"<{len(curve.node_w)}f", *curve.node_w)
    return key._asdict() | curve._asdict() | {"scope": str(curve.scope), "node_w": packed}


def _key(row: sa.Row[Any]) -> RunKey:
    return RunKey(row.cluster, row.job_id, row.submit_s, row.attempt)


def _curve(row: sa.Row[Any]) -> Curve:
    return Curve(row.start_s, row.step_s, Scope(row.scope), struct.unpack(f"<{len(row.node_w) // 4}f", row.node_w))
