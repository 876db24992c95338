"""Learning from sacct's energy, on a real slurmdbd with a stand-in energy counter."""

import pytest

from support.cluster import running_cluster

pytestmark = pytest.mark.slurm
SIX_SECONDS = "#!/bin/sh\nsleep 6\n"


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(slurm={"accounting": True, "energy": True}) as cluster:
        cluster.slurm.set_node_power_w(260)
        yield cluster


def settled(cluster, job_id):
    job = cluster.job(job_id)
    return job if job and job["state"] == "ended" and "awaiting-label" not in job["flags"] else None


def test_only_a_job_that_had_its_nodes_alone_is_learnt_from(cluster):
    alone = cluster.slurm.sbatch("--job-name=solver", "--nodelist=n1", script=SIX_SECONDS)
    assert "guess" in cluster.slurm.show(alone)["AdminComment"]
    sharers = [cluster.slurm.sbatch("--job-name=other", "--nodelist=n2", script=SIX_SECONDS) for _ in range(2)]
    label = cluster.wait(lambda: settled(cluster, alone))["measured"]
    assert label["source"] == "accounting"
    assert label["avg_node_w"] == pytest.approx(260, rel=0.3)  # six seconds, counted in whole ones
    assert [cluster.wait(lambda job=job: settled(cluster, job))["measured"] for job in sharers] == [None, None]
    again = cluster.slurm.sbatch("--job-name=solver", "--hold")
    assert cluster.noted(again)["avg"] == pytest.approx(label["avg_node_w"], abs=1)


def test_a_job_that_ran_while_the_daemon_was_down_is_learnt_from(cluster):
    cluster.daemon.stop()
    job = cluster.node_job("--job-name=missed", script=SIX_SECONDS)
    cluster.wait(lambda: cluster.slurm.show(job)["JobState"] == "COMPLETED")
    cluster.daemon.start()
    assert cluster.wait(lambda: settled(cluster, job))["measured"]["avg_node_w"] == pytest.approx(260, rel=0.3)


def test_import_from_slurm_adds_only_what_the_store_lacks(cluster, tmp_path):
    job = cluster.node_job(script="#!/bin/sh\nsleep 1\n")
    cluster.wait(lambda: settled(cluster, job))
    fresh = cluster.daemon.ctl("import", "--from-slurm", "--days=10", "--state-dir", tmp_path)
    assert fresh["imported"] >= 1
    again = cluster.daemon.ctl("import", "--from-slurm", "--days=10")
    assert (again["imported"], again["reasons"]["already stored"]) == (0, fresh["imported"])
