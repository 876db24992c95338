"""The store, on SQLite and on a real PostgreSQL."""

import math

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from hpcpower.domain.budget import Budget, Mode, Window
from hpcpower.domain.curve import Curve, SampleBatch, WindowSum
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import JobState, Scope
from hpcpower.domain.prediction import Basis, Prediction
from hpcpower.domain.submission import Submitted
from hpcpower.sandbox.history import synthetic_history
from hpcpower.store.copying import copy_store
from hpcpower.store.documents import AuditEntry
from hpcpower.store.folder import StateFolder
from hpcpower.store.jobs import Record
from hpcpower.store.store import Store
from hpcpower.store.tables import metadata
from support.postgres import running_postgres

JOBS = synthetic_history(50, 1_800_000_000)


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def reopen(request, tmp_path):
    url = request.getfixturevalue("postgres").new_url() if request.param == "postgresql" else None
    return lambda: Store(StateFolder(tmp_path), url)


@pytest.fixture
def store(reopen):
    opened = reopen()
    yield opened
    opened.database.close()


def renamed(job, **key):
    return job._replace(key=job.key._replace(**key))


def test_the_migrations_make_the_schema_that_the_code_uses(store):
    with store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_store_from_a_later_release_is_refused_untouched(store, reopen):
    with store.database.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer"):
        reopen()


def test_adding_twice_changes_nothing_whether_or_not_the_cluster_is_named(store):
    assert store.jobs.add_finished([*JOBS, JOBS[0]]) == JOBS
    assert store.jobs.add_finished([*JOBS, *(renamed(job, cluster="a") for job in JOBS)]) == []
    assert sorted(store.jobs.recent_finished(1e9, 100)) == sorted(JOBS)


def test_other_clusters_and_recycled_ids_are_other_runs(store):
    runs = [renamed(JOBS[0], cluster="a"), renamed(JOBS[0], cluster="b"), renamed(JOBS[0], cluster="a", submit_s=5)]
    assert store.jobs.add_finished(runs) == runs


def test_an_import_gives_a_label_to_a_job_without_one_and_replaces_none(store):
    store.jobs.add_finished([JOBS[0]._replace(label=None), JOBS[1]])
    assert store.jobs.add_finished([JOBS[0], JOBS[1]._replace(label=JOBS[2].label)]) == [JOBS[0]]
    assert sorted(store.jobs.recent_finished(1e9, 100)) == sorted(JOBS[:2])


def test_unmeasured_jobs_of_today_do_not_push_an_old_log_out_of_the_window(store):
    today = renamed(JOBS[0], job_id="new")._replace(label=None, start_s=1_900_000_000, end_s=1_900_000_060)
    store.jobs.add_finished([*JOBS, today])
    assert len(store.jobs.recent_finished(30 * 86400, 100)) == 51


def test_a_record_comes_back_whole_and_hostile_text_stays_text(store):
    request = JOBS[0].request._replace(user="o'brien\"; --", name="%s :x ☃", script_tokens=("a b", "c"))
    job = JOBS[0]._replace(request=request, state=JobState.RUNNING, end_s=None, label=None)
    record = Record(job, "17", Prediction(1, 2, 3, 4, 5, None, Basis.GUESS), 9.5, frozenset({"x", "y"}))
    store.jobs.save([record._replace(flags=frozenset())])
    store.jobs.save([record])
    assert store.jobs.unfinished() == store.jobs.search(user=request.user, state="running", limit=5) == [record]


def test_an_id_finds_its_tasks_and_components_and_no_longer_id(store):
    store.jobs.add_finished([renamed(JOBS[0], job_id=each) for each in ("12", "12_3", "12+1", "120", "12x3", "1")])
    assert {record.job.key.job_id for record in store.jobs.search(job_id="12", limit=9)} == {"12", "12_3", "12+1"}


def test_samples_are_counted_once_per_stream(store):
    def batch(stream, *sequences):
        return SampleBatch("n1", stream, 0, [(each, [WindowSum("7", 60, "node", 100, 1)]) for each in sequences])

    assert store.curves.add([batch("a", 1, 2), batch("a", 2, 3), batch("b", 1)]) == [3, 3, 1]
    assert store.curves.add([batch("a", 3, 9), batch("b")]) == [9, 1]
    assert store.curves.windows("7", 0, 100) == [WindowSum("7", 60, "node", 500, 5)]


def test_submissions_that_queued_jobs_still_need_are_kept(store):
    store.submissions.add([Submitted(token, 1, JOBS[0].request) for token in "ab"])
    store.submissions.forget(2, keep={"b"})
    assert store.submissions.requests("ab") == {"b": JOBS[0].request}


def test_a_copy_is_whole_in_either_direction_and_overwrites_nothing(store, tmp_path_factory):
    first, last = (Store(StateFolder(tmp_path_factory.mktemp("copy"))) for _ in range(2))
    budget = Budget({"": 5.0}, Mode.SHADOW, {"gpu": Mode.ENFORCE}, (Window(1, 2, 3, True, 4),))
    first.jobs.add_finished(JOBS)
    first.curves.close([(JOBS[0].key, Curve(60, 60, Scope.NODE, [1.5, math.nan]), ("", 0, 0))])
    first.documents.put("budget", budget, AuditEntry(1, "root", "first"))
    copy_store(first.database, store.database, lambda _: None)
    store.documents.put("budget", budget, AuditEntry(2, "root", "second"))
    copy_store(store.database, last.database, lambda _: None)
    assert sorted(last.jobs.recent_finished(1e9, 100)) == sorted(JOBS)
    assert [(job, curve.node_w[0]) for job, curve in last.curves.recent(5)] == [(JOBS[0], 1.5)]
    assert last.documents.get("budget", Budget) == budget
    assert [entry.change for entry in last.documents.audit(5)] == ["second", "first"]
    with pytest.raises(InputError, match="already has"):
        copy_store(first.database, store.database, lambda _: None)
