"""What is particular to Slurm, from output written by hand in the form of each release."""

import re
import sys

import pytest

from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.job import JobState
from hpcpower.domain.queue import Holder, JobChange, QueuedJob
from hpcpower.domain.site import Partition, Site
from hpcpower.schedulers.commands import CommandRunner, RefusedError
from hpcpower.schedulers.slurm import holder, library
from hpcpower.schedulers.slurm.adapter import Slurm
from hpcpower.schedulers.slurm.queue import HOLDER_NAME, QueueReader, Row, squeue_rows
from hpcpower.schedulers.slurm.site import read_layers, read_survey, read_switches
from hpcpower.schedulers.slurm.text import environment

SITE = Site("c", partitions={"main": Partition(frozenset({"n1", "n2"}), 8, 8, 2)}, layers={"watts_per_node": ((5, 1),)})
WAITING = Row(*["N/A"] * len(Row._fields))._replace(
    raw_id="7", job_id="7", state="PENDING", submit="100", user="ada", uid="1000", partition="main", name="job", tres=""
)
RUNNING = WAITING._replace(state="RUNNING", start="110", end="999", node_list="n[1-2]", nodes="2", cpus="4")


def read(*rows, priority="5", reason="None"):
    return QueueReader(lambda site: [(*row, priority, reason) for row in rows]).read(SITE)


def only(row, **changes):
    [queued] = read(row._replace(**changes)).jobs
    return queued


@pytest.mark.parametrize(
    ("state", "start", "expected"),
    [
        ("COMPLETING", "110", JobState.ENDED),
        ("COMPLETING", "90", JobState.PENDING),  # requeued
        ("REQUEUE_HOLD", "110", JobState.PENDING),
        ("EXPEDITING", "110", JobState.PENDING),
        ("SUSPENDED", "110", JobState.SUSPENDED),
        ("SOME_LATER_STATE", "110", JobState.RUNNING),
    ],
)
def test_states(state, start, expected):
    queued = only(RUNNING, state=state, start=start)
    assert (queued.job.state, queued.fixed) == (expected, state == "SUSPENDED")


@pytest.mark.parametrize("spelling", ["gres:gpu:2", "gres:gpu:a100:2", "gres/gpu:2", "gres/gpu:a100=2"])
def test_gpus_as_each_release_spells_them(spelling):
    assert only(WAITING, nodes="2", per_node=spelling).job.request.gpus == 4


def test_the_rest_of_an_array_is_addressed_whole():
    queued = only(WAITING, job_id="7_[1-3,5-9:2%2]", tasks="1-3,5-9:2%2")
    assert (queued.job.key.job_id, queued.address, queued.tasks) == ("7_[]", "7_[1-3,5,7,9]", 6)


def test_licences_components_and_dependencies():
    assert only(WAITING, licences="a,watts:5,watts=2,b@db:3").licences == {"a": 1, "watts": 7, "b@db": 3}
    assert not only(WAITING, licences="a|b").can_carry
    assert [only(row, licences="watts_per_node:5").fixed for row in (WAITING, RUNNING)] == [True, False]
    assert only(WAITING, job_id="6+1", het_id="6", het_offset="1").leader_id == "6+0"
    after = "afterok:3(unfulfilled),afterany:4_*(unfulfilled)?after:5_2+10(failed),singleton"
    assert only(WAITING, dependency=after).after == ("3", "4_[]", "5_2")


def test_only_an_administrators_job_is_the_holder_and_a_bad_row_spoils_no_other():
    named = RUNNING._replace(name=HOLDER_NAME, licences="watts:9")
    queue = read(named._replace(uid="0"), named._replace(raw_id="8"), WAITING._replace(submit="soon"))
    assert ([queued.node_job_id for queued in queue.jobs], queue.holders) == (["8"], [Holder("7", True, {"watts": 9})])


@pytest.mark.parametrize(
    ("priority", "reason", "expected"),
    [("5", "Licenses", (True, True)), ("0", "JobHeldUser", (False, False)), ("5", "Dependency", (False, False))],
)
def test_why_a_job_waits(priority, reason, expected):
    [queued] = read(WAITING, priority=priority, reason=reason).jobs
    assert (queued.eligible, queued.waits_for_watts) == expected


@pytest.mark.parametrize(("version", "on_each"), [("22.05.8", True), ("23.02.0", False), ("26.05.3", False)])
def test_which_releases_let_each_component_hold_a_licence(version, on_each):
    assert read_survey(lambda argv: "", {"SLURM_VERSION": version}, {}).site.component_licences is on_each


@pytest.mark.parametrize(
    ("version", "sharing", "exclusive"),
    [
        ("25.11.7", {"OverSubscribe": "OK"}, False),
        ("25.11.7", {"OverSubscribe": "NO"}, True),
        ("26.05.3", {"OverSubscribe": "NO", "Exclusive": "NO"}, False),
        ("26.05.3", {"OverSubscribe": "NO", "Exclusive": "USER"}, False),
        ("26.05.3", {"OverSubscribe": "NO", "Exclusive": "NODE"}, True),
    ],
)
def test_a_job_with_whole_nodes_as_each_release_shows_it(version, sharing, exclusive):
    def squeue(argv):
        shown = {"State": "PENDING", "SubmitTime": "100", "tres-alloc": "", **sharing}
        return (
            "".join(shown.get(name, "N/A") + mark for name, mark in re.findall(r"([\w-]+):(\|\w+\|)", argv[-1])) + ".\n"
        )

    [queued] = QueueReader(squeue_rows(squeue, "comment")).read(Site(version=version)).jobs
    assert queued.job.request.exclusive is exclusive


@pytest.mark.parametrize(
    ("shown", "exclusive"),
    [
        ("ExclusiveUser=NO OverSubscribe=EXCLUSIVE", True),
        ("Exclusive=NODE OverSubscribe=NO", True),
        ("Exclusive=USER OverSubscribe=NO", False),
    ],
)
def test_a_partition_of_whole_nodes_as_each_release_shows_it(shown, exclusive):
    site, _ = read_survey(lambda argv: f"PartitionName=main {shown}\n", {}, {})
    assert site.partitions["main"].exclusive is exclusive


def test_layers_are_read_from_25_11_7_on():
    line = "LicenseName={} Total={} Used=0 Free=0 Reserved=0 Remote=no Nodes={} Mode={}\n"
    shown = "".join(line.format(*each) for each in [("p", 5, "n[1-2]", 3), ("p", 5, "n[3-4]", 3), ("q", 1, "n1", 2)])
    assert [read_layers(lambda argv: shown, each) for each in ("25.11.6", "25.11.10")] == [{}, {"p": ((5, 2),)}]


def test_leaf_switches_and_blocks():
    tree = (
        "SwitchName=s0 Level=0 LinkSpeed=1 Nodes=n[1-2]\nSwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-2] Switches=s0\n"
    )
    assert read_switches(lambda argv: tree, {"TopologyPlugin": "topology/tree"}) == {"n1": "s0", "n2": "s0"}
    block = "BlockName=b1 BlockIndex=0 Nodes=n3 BlockSize=1\n"
    assert read_switches(lambda argv: block, {"TopologyPlugin": "topology/block"}) == {"n3": "b1"}
    assert read_switches(None, {"TopologyPlugin": "topology/none"}) == {}


def test_like_changes_share_a_command_and_text_stays_one_argument():
    calls = []
    slurm = Slurm(calls.append, note_field="comment", holder_partition="holder", own_uid=0)
    jobs = [QueuedJob(only(WAITING).job, address=str(number)) for number in range(102)]
    slurm.change([*(JobChange(each, {"watts": 5}) for each in jobs[1:]), JobChange(jobs[0], comment="a b licenses=")])
    assert [(argv[2].count(","), argv[3:]) for argv in calls] == [
        (99, ["licenses=watts:5"]),
        (0, ["licenses=watts:5"]),
        (0, ["comment=a b licenses="]),
    ]


def test_of_two_holders_the_running_one_stays():
    calls = []
    kept = holder.hold(calls.append, "holder", [Holder("3", False, {}), Holder("9", True, {"watts": 1})], {"watts": 7})
    assert kept == [Holder("9", True, {"watts": 7})]
    assert calls == [["scontrol", "update", "jobid=9", "licenses=watts:7"], ["scancel", "3"]]


def test_a_pyslurm_for_another_release_is_never_imported(monkeypatch):
    monkeypatch.setattr(library.metadata, "version", lambda name: "25.11.2")
    monkeypatch.setitem(sys.modules, "pyslurm", None)
    rows = [library.LibraryRows(lambda site: ["squeue"], "comment", None, required=each) for each in (False, True)]
    assert rows[0](Site(version="22.05.8")) == ["squeue"]
    with pytest.raises(UnavailableError, match=r"pyslurm 25\.11\.2 is not for Slurm 22\.05\.8"):
        rows[1](Site(version="22.05.8"))


def test_a_users_profile_does_not_reach_the_commands():
    kept = environment({"SQUEUE_USERS": "ada", "SBATCH_QOS": "x", "SLURM_CONF": "/c", "SLURM_JWT": "t", "TZ": "CET"})
    assert (kept["TZ"], {"SQUEUE_USERS", "SBATCH_QOS", "SLURM_CONF", "SLURM_JWT"} & kept.keys()) == (
        "UTC",
        {"SLURM_CONF", "SLURM_JWT"},
    )


def test_a_command_that_fails_is_told_from_one_that_cannot_run():
    run = CommandRunner({"PATH": "/usr/bin:/bin"}, 60)
    with pytest.raises(RefusedError, match="sh failed: no such job"):
        run(["sh", "-c", "echo no such job >&2; exit 1"])
    with pytest.raises(UnavailableError, match="cannot run no-such-program"):
        run(["no-such-program"])
