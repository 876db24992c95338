"""What is particular to PBS, through a stand-in for its commands."""

import json

import pytest

from hpcpower.app.config import Config
from hpcpower.app.scheduler import open_scheduler
from hpcpower.domain.budget import Drain
from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.job import JobState
from hpcpower.domain.queue import JobChange
from hpcpower.schedulers.pbs.adapter import TOTAL_W
from support.pbs_and_slurm import stand_in_adapter
from support.pbs_commands import StandInCommands

STARTED = {"stime": 1_700_000_000, "exec_host": "a.example.org/0*2+a/1*2+b/0", "run_count": 2, "watts": 300}


@pytest.fixture
def commands(tmp_path):
    return StandInCommands(tmp_path)


def jobs_of(commands):
    pbs = stand_in_adapter(commands)
    return pbs.queue(pbs.survey().site).jobs


def test_queues_get_their_own_hosts_with_vnodes_added_up(commands):
    def vnode(host, cpus, **more):
        return {"state": "free", "resources_available.host": host, "resources_available.ncpus": cpus, **more}

    gpu = {"resources_available.Qlist": "gpu,debug", "resources_available.ngpus": 2}
    commands.vnodes = {
        "a": vnode("a.example.org", 0),
        **{f"a[{n}]": vnode("a.example.org", 8, **gpu, **{"resources_assigned.ncpus": 3}) for n in range(2)},
        "b": vnode("b", 4, state="sleep", queue="own", sharing="force_exclhost"),
        "c": vnode("c", "@a", **{"resources_available.switch": "leaf,spine"}),
    }
    commands.queues |= {"own": {"queue_type": "Execution"}, "route": {"queue_type": "Route"}}
    commands.queues["gpu"] = {"queue_type": "Execution", "default_chunk.Qlist": "gpu", "resources_max.walltime": "1:00"}
    site, nodes = stand_in_adapter(commands).survey()
    assert {
        name: (set(p.nodes), p.cpus, p.gpus, p.exclusive, p.default_time_s) for name, p in site.partitions.items()
    } == {
        "workq": ({"a", "c"}, 16, 4, False, None),
        "own": ({"b"}, 4, 0, True, None),
        "gpu": ({"a"}, 16, 4, False, 60),
    }
    assert (nodes["a"], nodes["b"], site.switches) == ((True, 10, 6), (False, 0, 0), {"c": "leaf"})


def test_a_resource_counts_only_if_the_scheduler_enforces_it(commands):
    pbs = stand_in_adapter(commands, licences=("watts", "plain", "absent"))
    assert pbs.totals() == {"watts": TOTAL_W}
    (commands.home / "sched_priv").mkdir()
    for listed, totals in (("ncpus, plain", {}), ("ncpus,watts", {"watts": TOTAL_W})):
        (commands.home / "sched_priv/sched_config").write_text(f'# resources: "watts"\nresources: "{listed}"\n')
        assert pbs.totals() == totals


def test_states_and_what_the_server_counts(commands):
    commands.queues["R8"] = {"queue_type": "Execution", "resources_available.watts": 500}
    for state, queue in (("E", "workq"), ("S", "workq"), ("R", "R7"), ("R", "R8"), ("W", "workq"), ("F", "workq")):
        commands.add(state=state, queue=queue, **STARTED)
    commands.add(state="R", exec_host="a/0", ctime=0, run_count="many")
    assert [(q.job.state, q.job.key.attempt, q.licences, q.fixed, q.nodes) for q in jobs_of(commands)] == [
        (JobState.RUNNING, 1, {"watts": 300}, True, ("a", "b")),
        (JobState.SUSPENDED, 1, {}, True, ("a", "b")),
        (JobState.RUNNING, 1, {}, True, ("a", "b")),
        (JobState.RUNNING, 1, {"watts": 300}, True, ("a", "b")),
        (JobState.PENDING, 2, {"watts": 300}, False, ()),
    ]


def test_subjobs_show_once_they_run(commands):
    array = commands.jobs[commands.add(state="B", array=True, array_indices_remaining="3-5,9")]
    commands.jobs["1[1].pbs1"] = array | {"job_state": "X"}
    commands.jobs["1[2].pbs1"] = array | {"job_state": "R", **STARTED}
    commands.jobs["1[3].pbs1"] = array | {"job_state": "Q"}
    assert [(q.job.key.job_id, q.tasks) for q in jobs_of(commands)] == [("1_[]", 4), ("1_2", 1)]
    array["array_indices_remaining"] = "-"
    assert [q.node_job_id for q in jobs_of(commands)] == ["1_2-2"]


@pytest.mark.parametrize(("place", "nodes"), [("free", 2), ("pack", 1), ("scatter:excl", 8)])
def test_chunks_are_not_nodes(commands, place, nodes):
    commands.add(state="H", select="8:ncpus=8", **{"Resource_List.place": place})
    assert jobs_of(commands)[0].job.request.nodes == nodes


def test_a_started_job_is_left_alone(commands):
    commands.add(state="R", **STARTED)
    assert stand_in_adapter(commands).change([JobChange(jobs_of(commands)[0], comment="x")]) == []
    assert not any(argv[0] == "qalter" for argv in commands.calls)


def test_the_hook_is_told_what_was_free_and_a_cycle_starts_only_when_it_could_help(commands):
    def cycles(available_w):
        commands.calls.clear()
        pbs.withhold(site, pbs.queue(site).holders, {"watts": TOTAL_W - available_w})
        return commands.calls.count(["qmgr", "-c", "set server scheduling=true"])

    rooms = []
    commands.queues |= {"R7": {}, "express": {"Priority": 150}}
    pbs = stand_in_adapter(commands, rooms.append)
    site = pbs.survey().site
    commands.add(watts=300)
    pbs.drain("watts", [Drain(1, 2, 3)])
    assert cycles(500) == 0
    room = json.loads(rooms[-1])
    assert (room["free_w"], room["drains"], room["exempt"]) == (
        {"watts": 200},
        {"watts": [[1, 2, 3]]},
        ["R7", "express"],
    )
    commands.add(watts=900)
    assert [cycles(500), cycles(500), cycles(600)] == [1, 0, 1]
    commands.server["scheduling"] = "False"
    assert cycles(700) == 0


@pytest.mark.parametrize(("text", "message"), [(None, "cannot read"), ("PBS_EXEC=/opt/pbs\n", "does not set PBS_HOME")])
def test_a_bad_pbs_conf_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "pbs.conf").write_text(text)
    with pytest.raises(UnavailableError, match=message):
        open_scheduler(Config(state_dir=tmp_path, scheduler={"kind": "pbs", "pbs_conf": tmp_path / "pbs.conf"}))
