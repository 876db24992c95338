"""What only a recent Slurm has."""

import pytest

from hpcpower.domain.job import JobState
from hpcpower.schedulers.commands import CommandRunner
from hpcpower.schedulers.slurm.library import LibraryRows
from hpcpower.schedulers.slurm.queue import QueueReader, squeue_rows
from hpcpower.schedulers.slurm.site import read_settings, read_survey
from hpcpower.schedulers.slurm.text import environment
from support.cluster import IDLE_W, RATED_W, running_cluster
from support.pbs_and_slurm import new_slurm
from support.services import require_root

pytestmark = pytest.mark.new_slurm
NODE_W = RATED_W - IDLE_W
RACKS = """\
- resource: watts_per_node
  mode: MODE_3
  layers:
    - {nodes: ["n[1-2]"], count: 500}
    - {nodes: ["n[3-4]"], count: 500}
    - {nodes: ["n[1-4]"], count: 1000}
"""
SWITCHES = "SwitchName=left Nodes=n[1-2]\nSwitchName=right Nodes=n[3-4],h1\nSwitchName=top Switches=left,right\n"


@pytest.fixture(scope="module")
def shared():
    files = {"resources.yaml": RACKS, "topology.conf": SWITCHES}
    slurm = {"extra_files": files, "extra_conf": ["TopologyPlugin=topology/tree"], "licences": {"a": 2, "b": 2}}
    with new_slurm(), running_cluster(slurm=slurm | {"accounting": True}) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    yield shared
    shared.reset()


def test_a_hierarchical_resource_keeps_each_rack_within_its_watts(cluster):
    require_root()
    cluster.set_budget(4000)
    first, second = cluster.node_job(), cluster.node_job()
    cluster.wait_running(first, second)
    assert sorted(cluster.slurm.show(job)["NodeList"] < "n3" for job in (first, second)) == [False, True]
    third = cluster.node_job(user="nobody")
    assert cluster.held_w(third, "watts_per_node") == NODE_W
    for change in ("licenses=a:1", "licenses=", "numnodes=1-2"):
        cluster.slurm.run("scontrol", "update", f"jobid={third}", change, user="nobody", check=False)
    cluster.wait_polls(6)
    assert cluster.slurm.show(third)["JobState"] == "PENDING"
    whole = cluster.node_job(nodes=4)
    assert cluster.held_w(whole, "watts_per_node") == 250
    cluster.slurm.run("scancel", str(first))
    cluster.wait_running(third)


def test_the_leader_of_a_heterogeneous_job_holds_for_all(cluster):
    cluster.set_budget(4000)
    part = "#SBATCH -N1 --exclusive\n"
    job = cluster.slurm.sbatch(script=f"#!/bin/sh\n{part}#SBATCH hetjob\n{part}sleep 600\n")
    cluster.wait(lambda: cluster.held_w(f"{job}+0") == 2 * NODE_W)
    assert cluster.held_w(f"{job}+1") is None


def test_a_job_with_alternative_licences_is_accepted_and_its_watts_are_withheld(cluster):
    cluster.set_budget(NODE_W + 100)
    before_w = cluster.holder_w()
    either = cluster.node_job("--licenses=a|b")
    cluster.wait(lambda: cluster.holder_w() == before_w + NODE_W)
    assert cluster.slurm.show(either)["Licenses"] == "a|b"
    cluster.wait_blocked(cluster.node_job())


def test_pyslurm_reads_what_squeue_does(cluster):
    slurm = cluster.slurm
    with new_slurm(pyslurm=True):
        run = CommandRunner(environment(slurm.env), 60)
        site = read_survey(run, read_settings(run), {}).site
        first = slurm.sbatch("--gres=gpu:a100:2", "--mem=1G", "--time=1-0", "--job-name=a|b\nc")
        array = slurm.sbatch("--array=0-19:2%2", "--gpus-per-task=1", "--ntasks=1")
        for options in (
            ["--nodes=2-3", "--exclusive", "--partition=main,other", "--licenses=a|b"],
            ["--gpus=3", "--mem-per-cpu=200", f"--dependency=afterok:{first},afterany:{array}"],
            ["--gpus-per-node=1", "--nodes=2", "--licenses=a:2,b"],
            ["--nodes=1", ":", "--nodes=2", "--wrap=true"],
        ):
            slurm.sbatch("--hold", *options)
        cluster.wait_running(first, f"{array}_0", f"{array}_2")
        cluster.daemon.stop()
        try:
            commands = squeue_rows(run, "admin_comment")
            library = LibraryRows(commands, "admin_comment", str(slurm.conf_path), required=True)
            by_library, by_commands = (
                {q.job.key: q for q in QueueReader(rows).read(site).jobs if q.job.state is not JobState.ENDED}
                for rows in (library, commands)
            )
            assert (len(by_library), library.fallbacks) == (9, 0)
            assert by_library.keys() == by_commands.keys()
            for key, queued in by_library.items():
                assert set(queued.after) == set(by_commands[key].after)
                assert queued._replace(after=()) == by_commands[key]._replace(after=())
            slurm.sbatch("--hold", b"--job-name=\xff")
            assert sum(q.job.state is not JobState.ENDED for q in QueueReader(library).read(site).jobs) == 10
        finally:
            cluster.daemon.start()
