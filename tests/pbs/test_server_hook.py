"""The server's hook in a stand-in for PBS, against real gRPC servers."""

import ast
import json
import sys
import time

import pytest

from hpcpower.domain.note import read_note
from hpcpower.sandbox import sources
from hpcpower.sandbox.daemon import PrivateDaemon
from support import plugin_peers
from support.pbs_module import RejectedError, StandInPbs, Wrapped
from support.plugin_peers import NOTE, StandInDaemon, policy, raw_server
from support.services import open_folder

FALLBACK_W = 220


@pytest.fixture(scope="module")
def daemon():
    with open_folder() as folder, StandInDaemon(folder / "submit.sock") as daemon:
        daemon.socket = folder / "submit.sock"
        yield daemon


@pytest.fixture
def folder():
    with open_folder() as folder:
        (folder / "policy").write_text(policy())
        yield folder


@pytest.fixture
def hook_at(folder, monkeypatch):
    made = []

    def make(socket, deadline_ms=2000):
        settings = {"socket": socket, "policy": folder / "policy", "deadline_ms": deadline_ms}
        made.append(StandInPbs("server_hook.py", folder / "hook.json", monkeypatch, **settings))
        return made[-1]

    yield make
    made[-1].restart_interpreter()


@pytest.fixture
def pbs(hook_at, daemon):
    return hook_at(daemon.socket)


def submit(pbs, **fields):
    resources = pbs.fire("QUEUEJOB", pbs.job(**fields)).Resource_List
    return resources.watts, resources.hpcpower_note


@pytest.mark.parametrize("script", ["server_hook.py", "node_hook.py"])
def test_the_hooks_are_python_3_6_and_its_standard_library(script):
    tree = ast.parse((sources.pbs_hooks() / script).read_text(), feature_version=(3, 6))
    imported = {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    assert imported - sys.stdlib_module_names == {"pbs"}


def test_500_submissions_to_the_real_daemon_across_restarts_of_either_side(hook_at, folder):
    with PrivateDaemon(folder / "daemon") as daemon:
        pbs, tokens = hook_at(daemon.submit_socket), set()
        for number in range(500):
            if number % 100 == 99:
                pbs.restart_interpreter()
            if number == 250:
                daemon.stop()
                daemon.start()
            watts, note = submit(pbs, select="2:ncpus=4", Job_Name="solver")
            assert 1 <= watts <= 1000
            tokens.add(read_note(note).token)
    assert (len(tokens), pbs.logged) == (500, [])


def test_one_connection_outlasts_its_first_flow_control_window(pbs):
    assert all(submit(pbs, Job_Name="x" * 200) == (150, NOTE) for _ in range(700))
    assert sys.modules["hpcpower_hook_state_3"].calls == 700


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        ({}, {"min_nodes": 1, "min_cpus": 1}),
        (
            {"select": "2:ncpus=2:ngpus=1:mem=1gb+ncpus=4", "place": "scatter:excl", "walltime": 90},
            {
                "min_nodes": 3,
                "min_cpus": 8,
                "gpus_per_job": 2,
                "mem_per_node_mb": 683,
                "time_limit_s": 90,
                "exclusive": 1,
            },
        ),
        ({"select": "8:ncpus=2:mem=512MB"}, {"min_nodes": 0, "min_cpus": 16, "mem_per_cpu_mb": 256}),
        ({"select": "8", "place": "pack"}, {"min_nodes": 1, "min_cpus": 8}),
        (
            {"nodes": "2:ppn=4:gpus=1+n7:ppn=2#excl"},
            {"min_nodes": 3, "min_cpus": 10, "gpus_per_job": 2, "exclusive": 1},
        ),
        ({"ncpus": 2, "ngpus": 1, "mem": "512mb"}, {"min_cpus": 2, "gpus_per_job": 1, "mem_per_node_mb": 512}),
        ({"select": f"{2**40}:ncpus={2**40}"}, {"min_cpus": 2**31 - 1}),
        ({"project": Wrapped("p1"), "queue": "gpu"}, {"account": b"p1", "partition": b"gpu", "user": b"ada"}),
        ({"Job_Name": "é\udcff" + "x" * 9000}, {"name": "é?".encode() + b"x" * 2045}),
        (
            {"executable": "<jsdl-hpcpa:Executable>lmp</jsdl-hpcpa:Executable>", "Account_Name": "a1"},
            {"script": b"lmp", "account": b"a1"},
        ),
    ],
)
def test_what_the_daemon_is_told(pbs, daemon, asked, told):
    assert submit(pbs, **asked)[1] == NOTE
    assert {field: getattr(daemon.last_request(), field) for field in told} == told


def test_watts_follow_the_policy(pbs, folder):
    assert submit(pbs, Job_Name="w=5000") == (1000, NOTE)
    assert submit(pbs, queue="other") == (None, NOTE)
    pbs.defined.append("left")
    (folder / "policy").write_text(policy("main enforce=1 node_w=220 domains=left:100"))
    resources = pbs.fire("QUEUEJOB", pbs.job()).Resource_List
    assert (resources.watts, resources.left) == (150, 100)
    (folder / "policy").write_text("version=1\nlimit_w=")
    assert submit(pbs) == (150, NOTE)
    (folder / "policy").unlink()
    assert submit(pbs) == (None, NOTE)


def test_a_site_without_gpus_or_without_the_note_still_gets_watts(pbs):
    pbs.defined.remove("ngpus")
    pbs.defined.remove("hpcpower_note")
    assert pbs.fire("QUEUEJOB", pbs.job()).Resource_List.watts == 150
    assert "hpcpower_note" in pbs.logged[0]


def test_postqueuejob_acts_once_and_only_in_an_execution_queue(pbs):
    def after(**fields):
        return pbs.fire(
            "POSTQUEUEJOB", pbs.job(**{"queue": "main", "job_state": "QUEUED"} | fields)
        ).Resource_List.watts

    assert after(id="7[].pbs") == 150
    assert after(hpcpower_note=NOTE) == 150  # moved from a queue that does not enforce
    assert after(watts=99) == 99
    assert after(route=True) is after(job_state="RUNNING") is after(array_index=3) is None


def test_of_the_jobs_for_a_routing_queue_only_an_array_is_charged_before_it_arrives(pbs, folder):
    (folder / "policy").write_text(policy("main enforce=1 node_w=220", "* enforce=1 node_w=220"))
    charged = [
        pbs.fire("QUEUEJOB", pbs.job("route", array_indices_submitted=indices)).Resource_List.watts
        for indices in (None, "1-9")
    ]
    assert charged == [None, 150]


def test_an_alteration_only_raises_a_waiting_jobs_watts(pbs):
    def altered(state="HELD", **changes):
        before = pbs.job("main", job_state=state, select="2:ncpus=1", place="scatter", watts=300, euser="ada")
        return pbs.fire("MODIFYJOB", pbs.job(**changes), job_o=before).Resource_List.watts

    assert (altered(select="4"), altered(select="1")) == (600, 300)
    assert altered(walltime=5) is altered(watts=None) is altered("RUNNING", select="4") is None


def test_with_no_daemon_the_fallback_is_reserved_and_logged_once(hook_at, folder):
    pbs = hook_at(folder / "missing.sock")
    assert submit(pbs) == (FALLBACK_W, None)
    assert submit(pbs, select="3:ncpus=5")[0] == submit(pbs, select="4:ngpus=1")[0] == 2 * FALLBACK_W
    assert submit(pbs, select="3:ncpus=5", place="excl")[0] == 3 * FALLBACK_W
    assert submit(pbs, nodes="50")[0] == 4 * FALLBACK_W
    assert len(pbs.logged) == 1


def test_a_frozen_daemon_opens_the_breaker_until_it_is_back(hook_at, daemon):
    pbs = hook_at(daemon.socket, deadline_ms=200)
    with daemon.frozen():
        assert [submit(pbs), submit(pbs)] == [(FALLBACK_W, None)] * 2
    assert submit(pbs) == (FALLBACK_W, None)
    sys.modules["hpcpower_hook_state_3"].closed_until_s = time.monotonic()
    assert submit(pbs) == (150, NOTE)


@pytest.mark.parametrize("wish", ["fail", "huge"])
def test_a_failed_call_does_not_spoil_the_next(pbs, wish):
    assert [submit(pbs, Job_Name=wish), submit(pbs)] == [(FALLBACK_W, None), (150, NOTE)]


_NONSENSE = plugin_peers.BROKEN_PROTOCOL | {
    name: plugin_peers.response(plugin_peers.grpc_body(**plugin_peers.IMPLAUSIBLE[name]))
    for name in ("empty", "format-note", "two-line-note", "wordy-note", "no-watts")
}


@pytest.mark.parametrize("name", _NONSENSE)
def test_nonsense_at_the_socket(hook_at, folder, name):
    with raw_server(folder / "raw.sock", _NONSENSE[name]):
        assert submit(hook_at(folder / "raw.sock")) == (FALLBACK_W, None)


def test_an_endless_reply_ends_at_the_deadline(hook_at, folder):
    with raw_server(folder / "raw.sock", plugin_peers.SETTINGS, then=plugin_peers.frame(8, 0, 0, bytes(4))):
        assert submit(hook_at(folder / "raw.sock", deadline_ms=50)) == (FALLBACK_W, None)


def test_a_request_that_cannot_be_read_is_accepted_at_the_most_that_it_could_draw(pbs):
    assert submit(pbs, select="1:ncpus=many")[0] == 4 * FALLBACK_W


def test_the_alarm_accepts_the_job(pbs):
    def alarm():
        raise KeyboardInterrupt

    pbs.module.server = alarm
    assert submit(pbs) == (None, None)
    assert "KeyboardInterrupt" in pbs.logged[0]


@pytest.fixture
def starts(pbs, folder):
    def publish(**changes):
        room = {"seen_s": time.time(), "until_s": time.time() + 60, "free_w": {"watts": 500}, "drains": {}}
        (folder / "policy.room").write_text(json.dumps(room | {"exempt": ["R7"]} | changes))

    def starts(watts, queue="main", requestor="Scheduler", **fields):
        try:
            return bool(pbs.fire("RUNJOB", pbs.job(queue, watts=watts, **fields), requestor))
        except RejectedError:
            return False

    starts.publish = publish
    return starts


def test_between_two_looks_jobs_take_only_what_was_free(starts):
    assert starts(9000)
    starts.publish()
    assert [starts(300), starts(300), starts(100), starts(None)] == [True, False, False, True]
    assert starts(9000, queue="R7") and starts(9000, requestor="root")
    starts.publish()
    assert starts(500)
    starts.publish(until_s=time.time() - 1)
    assert starts(9000)


def test_a_job_leaves_room_for_each_cut_that_it_spans(starts):
    now_s = time.time()
    starts.publish(drains={"watts": [[now_s + 100, now_s + 200, 200], [now_s + 300, now_s + 400, 200]]})
    assert [starts(200), starts(200, walltime=350), starts(200, walltime=150)] == [False, False, True]
    assert [starts(200, walltime=150), starts(200, walltime=50)] == [False, True]
