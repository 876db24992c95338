"""Runs, with their predictions and labels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from hpcpower.domain.job import Job, JobState, Label, LabelSource, Request, RunKey, Scope
from hpcpower.domain.prediction import Basis, Prediction
from hpcpower.store.database import Database, in_parts
from hpcpower.store.tables import curves, jobs

_JOB_COLUMNS = list(jobs.c)[: list(jobs.c.keys()).index("node_job_id")]
_JOB_NAMES = [column.name for column in _JOB_COLUMNS]
_NO_LABEL = (None,) * 5


class Record(NamedTuple):
    job: Job
    node_job_id: str = ""
    prediction: Prediction | None = None
    energy_j: float | None = None
    flags: frozenset[str] = frozenset()


class Counts(NamedTuple):
    jobs: int
    labelled: int


class JobStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_finished(self, finished: Sequence[Job]) -> list[Job]:
        """Stores those that are news, and returns them: unknown runs, and labels for runs that lacked one."""
        with self._database.write() as connection:
            known = _known(connection, finished)
            new, labelled = [], []
            for job in finished:
                clusters = known.setdefault(job.key[1:], {})
                # A dump that names no cluster must not double the jobs that the daemon saw.
                cluster = next((name for name in clusters if not name or job.key.cluster in ("", name)), None)
                if cluster is None:
                    new.append(job)
                    clusters[job.key.cluster] = job.label is not None
                elif job.label and not clusters[cluster]:
                    labelled.append(job._replace(key=job.key._replace(cluster=cluster)))
                    clusters[cluster] = True
            self._database.insert_many(connection, jobs, _JOB_NAMES, [_values(job) for job in new])
            for job in labelled:
                label = dict(zip(_JOB_NAMES[-5:], _values(job)[-5:], strict=True))
                connection.execute(jobs.update().where(is_run(jobs, job.key)).values(label))
        return new + labelled

    def save(self, records: Iterable[Record]) -> None:
        rows = [
            dict(
                zip(_JOB_NAMES, _values(record.job), strict=True),
                node_job_id=record.node_job_id,
                prediction=record.prediction and record.prediction._asdict(),
                energy_j=record.energy_j,
                flags=" ".join(sorted(record.flags)),
            )
            for record in records
        ]
        if rows:
            with self._database.write() as connection:
                self._database.upsert(connection, jobs, rows)

    def set_aside(self, key: RunKey) -> None:
        """Gives a run and its curve the next free attempt number."""
        same = (jobs.c.job_id == key.job_id, jobs.c.submit_s == key.submit_s)
        with self._database.write() as connection:
            attempt = connection.scalar(sa.select(sa.func.max(jobs.c.attempt) + 1).where(*same))
            for table in (jobs, curves):
                connection.execute(table.update().where(is_run(table, key)).values(attempt=attempt))

    def delete(self, keys: Sequence[RunKey]) -> None:
        if keys:
            with self._database.write() as connection:
                for key in keys:
                    connection.execute(jobs.delete().where(is_run(jobs, key)))

    def get(self, keys: Sequence[RunKey]) -> dict[RunKey, Record]:
        wanted = set(keys)
        found = (
            record
            for ids in in_parts(list({key.job_id for key in keys}))
            for record in self._records(jobs.select().where(jobs.c.job_id.in_(ids)))
        )
        return {record.job.key: record for record in found if record.job.key in wanted}

    def unfinished(self) -> list[Record]:
        return self._records(jobs.select().where(jobs.c.end_s.is_(None)))

    def flagged_since(self, flag: str, end_s: float) -> list[Record]:
        return self._records(jobs.select().where(jobs.c.end_s >= end_s, jobs.c.flags.contains(flag)))

    def ended_since(self, end_s: float, without_flag: str) -> list[RunKey]:
        unflagged = sa.or_(jobs.c.flags.is_(None), ~jobs.c.flags.contains(without_flag))
        query = sa.select(*(jobs.c[name] for name in RunKey._fields)).where(jobs.c.end_s >= end_s, unflagged)
        with self._database.read() as connection:
            return [RunKey(*row) for row in connection.execute(query)]

    def all_finished(self, since_s: float) -> Iterator[list[Record]]:
        """In parts, oldest first."""
        query = jobs.select().where(jobs.c.start_s.is_not(None), jobs.c.end_s >= since_s).order_by(jobs.c.end_s)
        with self._database.read() as connection:
            for rows in connection.execute(query.execution_options(yield_per=20_000)).partitions():
                yield [_record(row) for row in rows]

    def recent_finished(self, window_s: float, limit: int) -> list[Job]:
        """Oldest first. The window counts back from the newest, so that an old log is history too."""
        ran = jobs.c.start_s.is_not(None)
        with self._database.read() as connection:
            newest = sa.select(jobs.c.end_s).where(ran, jobs.c.end_s.is_not(None)).order_by(jobs.c.end_s.desc())
            # Unmeasured jobs on today's cluster must not push an imported log out of the window.
            anchor_s = connection.scalar(newest.where(jobs.c.avg_node_w.is_not(None)).limit(1))
            if anchor_s is None:
                anchor_s = connection.scalar(newest.limit(1)) or 0
            query = sa.select(*_JOB_COLUMNS).where(ran, jobs.c.end_s >= anchor_s - window_s)
            query = query.order_by(jobs.c.end_s.desc())
            measured = [_job(row) for row in connection.execute(query.where(jobs.c.avg_node_w > 0).limit(limit))]
            rest = query.where(jobs.c.avg_node_w.is_(None)).limit(limit - len(measured))
            found = measured + [_job(row) for row in connection.execute(rest)]
        return sorted(found, key=lambda job: (job.end_s or 0, job.key))

    def search(self, *, user: str = "", job_id: str = "", state: str = "", limit: int) -> list[Record]:
        """Newest first. An array's or a heterogeneous job's id finds its parts too."""
        query = jobs.select().order_by(jobs.c.submit_s.desc(), jobs.c.job_id.desc()).limit(limit)
        if user:
            query = query.where(jobs.c.user_name == user)
        if state:
            ended = jobs.c.end_s.is_not(None) if state == JobState.ENDED else jobs.c.end_s.is_(None)
            query = query.where(jobs.c.state == state, ended)
        if job_id:
            parts = (sa.and_(jobs.c.job_id > job_id + mark, jobs.c.job_id < job_id + mark + "~") for mark in "_+")
            query = query.where(sa.or_(jobs.c.job_id == job_id, *parts))
        return self._records(query)

    def counts(self) -> Counts:
        with self._database.read() as connection:
            return Counts(*connection.execute(sa.select(sa.func.count(), sa.func.count(jobs.c.avg_node_w))).one())

    def _records(self, query: sa.Select[Any]) -> list[Record]:
        with self._database.read() as connection:
            return [_record(row) for row in connection.execute(query)]


def is_run(table: sa.Table, key: RunKey) -> sa.ColumnElement[bool]:
    return sa.and_(*(table.c[name] == value for name, value in key._asdict().items()))


def _known(connection: sa.Connection, wanted: Sequence[Job]) -> dict[tuple[Any, ...], dict[str, bool]]:
    """For each stored run with one of these ids: the clusters that it is stored under, and whether with a label."""
    known: dict[tuple[Any, ...], dict[str, bool]] = {}
    query = sa.select(*jobs.primary_key.columns, jobs.c.avg_node_w)
    for ids in in_parts(list({job.key.job_id for job in wanted})):
        for row in connection.execute(query.where(jobs.c.job_id.in_(ids))):
            known.setdefault(row[:3], {})[row.cluster] = row.avg_node_w is not None
    return known


def _values(job: Job) -> tuple[Any, ...]:
    key, request, label = job.key, job.request, job.label
    return (
        *key[1:],
        key.cluster,
        *request[:-1],
        "\n".join(request.script_tokens),
        str(job.state),
        job.start_s,
        job.end_s,
        job.node_list,
        *((*label[:3], str(label.source), str(label.scope)) if label else _NO_LABEL),
    )


def _job(row: Sequence[Any]) -> Job:
    job_id, submit_s, attempt, cluster, *asked = row[:15]
    tokens, state, start_s, end_s, nodes, avg, low, high, source, scope = row[15:25]
    return Job(
        RunKey(cluster, job_id, submit_s, attempt),
        Request._make((*asked, tuple(tokens.splitlines()))),
        JobState(state),
        start_s,
        end_s,
        None if avg is None else Label(avg, low, high, LabelSource(source), Scope(scope)),
        nodes,
    )


def _record(row: sa.Row[Any]) -> Record:
    stored = row.prediction
    prediction = Prediction(**stored | {"basis": Basis(stored["basis"])}) if stored else None
    return Record(_job(row), row.node_job_id or "", prediction, row.energy_j, frozenset((row.flags or "").split()))
