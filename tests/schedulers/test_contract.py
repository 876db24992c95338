"""What the daemon relies on, of every Scheduler."""

import os
import time

import pytest

from hpcpower.domain.budget import Drain
from hpcpower.domain.job import JobState
from hpcpower.domain.queue import JobChange
from support.pbs_and_slurm import driven
from support.plugin_peers import NOTE

MARKS = {"slurm": "slurm", "new-slurm": "new_slurm", "pyslurm": "new_slurm", "pbs": "pbs"}
KINDS = [*(pytest.param(kind, marks=getattr(pytest.mark, mark)) for kind, mark in MARKS.items()), "pbs-stand-in"]


@pytest.fixture(scope="module", params=KINDS)
def shared(request):
    with driven(request.param) as driver:
        yield driver


@pytest.fixture
def it(shared):
    yield shared
    shared.leave_free(None)
    shared.reset()


def test_the_survey_describes_the_default_partition(it):
    site, nodes = it.scheduler.survey()
    partition = site.partition(site.default_partition)
    assert site.cluster and site.version[0].isdigit() and site.accounting and 0 in site.admin_uids
    assert partition.nodes and partition.nodes <= nodes.keys()
    assert {nodes[name] for name in partition.nodes} == {(True, partition.cpus, 0)}
    assert it.scheduler.totals()["watts"] >= 1000


def test_a_waiting_job_shows_its_request_and_stays_the_same_object(it):
    queued = it.find(it.submit("solver_1", watts=300, hold=True))
    request, key = queued.job.request, queued.job.key
    assert (request.name, request.nodes, request.cpus, request.time_limit_s) == ("solver_1", 1, 4, 600)
    assert request.user and queued.partitions == (request.partition,) == (it.site.default_partition,)
    assert (key.cluster, key.attempt) == (it.site.cluster, 0) and abs(key.submit_s - time.time()) < 60
    assert (queued.job.state, queued.job.start_s, queued.nodes) == (JobState.PENDING, None, ())
    assert (queued.licences, queued.eligible, queued.fixed) == ({"watts": 300}, False, False)
    assert it.find(key.job_id) is queued


def test_changes_reach_each_job_and_leave_the_rest(it):
    first, second = (it.find(it.submit(watts=300, hold=True)) for _ in range(2))
    assert it.scheduler.change([JobChange(first, {"watts": 70}), JobChange(second, comment=NOTE)]) == []
    first, second = (it.find(queued.job.key.job_id) for queued in (first, second))
    assert [(q.licences, q.comment) for q in (first, second)] == [({"watts": 70}, ""), ({"watts": 300}, NOTE)]
    assert it.scheduler.change([JobChange(first, {})]) == []
    assert it.find(first.job.key.job_id).licences == {}


def test_a_refusal_is_returned_and_stops_no_other_change(it):
    queued = it.find(it.submit(hold=True))
    gone = queued._replace(address="987654")
    assert len(it.scheduler.change([JobChange(gone, {"watts": 1}), JobChange(queued, {"watts": 2})])) == 1
    assert it.find(queued.job.key.job_id).licences == {"watts": 2}


def test_the_waiting_tasks_of_an_array_are_one_record(it):
    queued = it.find(it.submit(watts=10, hold=True, array="1-9:2"))
    assert (queued.is_array_rest, queued.tasks) == (True, 5)
    assert it.scheduler.change([JobChange(queued, {"watts": 20})]) == []
    waiting = [q for q in it.queue().jobs if q.job.state is JobState.PENDING]
    assert [(q.job.key, q.tasks, q.licences) for q in waiting] == [(queued.job.key, 5, {"watts": 20})]


def test_a_dependency_is_named_as_its_job_is(it):
    first = it.submit(hold=True)
    assert it.find(it.submit(after=first)).after == (first,)


def test_withheld_watts_keep_a_job_waiting_until_they_are_given_back(it):
    holders = it.leave_free(500)
    assert holders[0].running and it.queue().holders == holders
    running = it.find(it.submit(watts=400), JobState.RUNNING)
    assert running.node_job_id and running.allocated_cpus == 4 and abs(running.job.start_s - time.time()) < 60
    assert set(running.nodes) <= it.site.partition(running.partitions[0]).nodes
    waiting = it.submit(watts=400)
    it.wait(lambda: it.find(waiting, JobState.PENDING).waits_for_watts)
    it.leave_free(800)
    it.find(waiting, JobState.RUNNING)
    assert it.leave_free(None) == []
    it.wait(lambda: not it.queue().holders)


def test_drains_can_be_published_again_and_withdrawn(it):
    start_s = int(time.time()) + 86400
    for drains in ([Drain(start_s, start_s + 600, 900)], [Drain(start_s, start_s + 900, 1000)], []):
        it.scheduler.drain("watts", drains)
        it.leave_free(900)
    it.find(it.submit(watts=900), JobState.RUNNING)


def test_a_finished_run_has_the_key_that_it_had_in_the_queue(it):
    running = it.find(it.submit(), JobState.RUNNING).job
    time.sleep(1)
    it.cancel(running.key.job_id)

    def finished():
        runs = it.scheduler.finished(running.key.submit_s - 5, int(time.time()) + 1)
        return [run.job for run in runs if run.job.key == running.key]

    [job] = it.wait(finished)
    assert (job.state, job.node_list) == (JobState.ENDED, running.node_list)
    if os.geteuid() == 0:  # otherwise the private accounting has no association for the submitter, and says root
        assert job.request.user == running.request.user
    assert job.start_s == pytest.approx(running.start_s, abs=1) and job.end_s >= job.start_s
    assert finished() == [job]
    assert it.scheduler.finished(job.end_s + 100, job.end_s + 200) == []
