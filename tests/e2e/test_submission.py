"""sbatch on a real Slurm, answered by the real daemon."""

import os
import pwd
import signal
import time

import pytest

from hpcpower.sandbox.history import synthetic_history, write_table
from hpcpower_proto.v1 import admin_pb2
from support.cluster import IDLE_W, RATED_W, running_cluster
from support.services import require_root

pytestmark = pytest.mark.slurm
FALLBACK_W = RATED_W - IDLE_W


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    history = tmp_path_factory.mktemp("history") / "jobs.csv"
    jobs, user = synthetic_history(1200, int(time.time())), pwd.getpwuid(os.getuid()).pw_name
    write_table((job._replace(request=job.request._replace(user=user)) for job in jobs), history)
    with running_cluster(history=history) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    yield shared
    shared.reset()


def like_history(cluster, name, *options):
    minutes = {"lattice_qcd": 240, "regrid": 50}[name]
    return cluster.slurm.sbatch(f"--job-name={name}_7", "-N1", "-n8", f"--time={minutes}", *options)


def test_without_a_budget_jobs_get_their_own_figures_and_no_licence(cluster):
    hot, cool = like_history(cluster, "lattice_qcd", "--comment=mine"), like_history(cluster, "regrid")
    assert cluster.noted(hot)["avg"] == pytest.approx(470, rel=0.1)
    assert cluster.noted(cool)["avg"] == pytest.approx(150, rel=0.1)
    noted = cluster.noted(hot)
    assert noted["min"] < noted["avg"] < noted["max"]
    assert (cluster.held_w(hot), cluster.holder_w(), cluster.slurm.show(hot)["Comment"]) == (None, None, "mine")
    joined = cluster.wait(lambda: cluster.job(hot))
    assert joined["predicted"]["avg_node_w"] == pytest.approx(noted["avg"], rel=0.05)
    assert "sleep" in " ".join(joined["request"]["script_tokens"])


def test_the_job_that_does_not_fit_waits_and_then_runs(cluster):
    cluster.set_budget(720)
    first = like_history(cluster, "lattice_qcd")
    cluster.wait_running(first)
    cool = like_history(cluster, "regrid")
    second = like_history(cluster, "lattice_qcd")
    cluster.wait_running(cool)
    cluster.wait_blocked(second)
    assert cluster.held_w(cool) < 350 < cluster.held_w(second)
    assert [job["job_id"] for job in cluster.wait(lambda: cluster.budget()["blocked"])] == [str(second)]
    cluster.slurm.run("scancel", str(first))
    cluster.wait_running(second)


def test_enforcing_adopts_the_jobs_already_there_and_keeps_arrays_whole(cluster):
    running = like_history(cluster, "lattice_qcd")
    array = like_history(cluster, "lattice_qcd", "--array=1-39:2%4", "--hold")
    cluster.wait_running(running)
    cluster.set_budget(600)
    assert cluster.held_w(running) == pytest.approx(cluster.held_w(array), rel=0.1)
    assert cluster.slurm.run("squeue", "-h", f"--jobs={array}", "--format=%i").stdout.split() == [f"{array}_[1-39:2%4]"]
    cluster.slurm.run("scontrol", "release", str(array))
    cluster.wait_blocked(array)
    cluster.slurm.run("scancel", str(running))
    cluster.wait(lambda: (cluster.job(f"{array}_1") or {}).get("state") == "running")
    assert cluster.call("Status", admin_pb2.StatusRequest())["pending_jobs"] == 19


def test_a_reservation_is_corrected_to_the_nodes_really_given(cluster):
    cluster.set_budget(4000)
    blocker = cluster.node_job("--job-name=regrid_1", nodes=2)
    cluster.wait_running(blocker)
    ranged = cluster.node_job("--job-name=lattice_qcd_1", "--hold", nodes="1-4")
    asked_w = cluster.held_w(ranged)
    cluster.wait_polls()
    assert cluster.held_w(ranged) == pytest.approx(asked_w, rel=0.1)
    cluster.slurm.run("scontrol", "release", str(ranged))
    cluster.wait(lambda: cluster.held_w(ranged) == pytest.approx(asked_w / 2, rel=0.15))
    assert cluster.slurm.show(ranged)["NumNodes"] == "2"


def test_every_component_of_a_heterogeneous_job_is_counted(cluster):
    cluster.set_budget(4000)
    part = "#SBATCH -N1 -n8 -J lattice_qcd_3 -t 240\n"
    job = cluster.slurm.sbatch(script=f"#!/bin/sh\n{part}#SBATCH hetjob\n{part}sleep 600\n")
    cluster.wait(lambda: (cluster.job(f"{job}+1") or {}).get("state") == "running")
    reserved_w = cluster.wait(lambda: (watts := cluster.budget()["domains"][0]["reserved_w"]) > 600 and watts)
    cluster.wait(lambda: sum(cluster.held_w(f"{job}+{n}") or 0 for n in (0, 1)) == pytest.approx(reserved_w, rel=0.1))


@pytest.mark.parametrize("name", [b"\xff\xfe bad", 'it\'s "quoted"', "two\nlines|x", "%s%n%d", "[red]x"])
def test_any_name_is_annotated_and_listed(cluster, name):
    cluster.set_budget(4000)
    job = cluster.slurm.sbatch(b"--job-name=" + (name if isinstance(name, bytes) else name.encode()), "--hold")
    assert cluster.noted(job) and cluster.held_w(job)
    assert cluster.wait(lambda: cluster.job(job))["request"]["name"].isprintable()


def test_a_large_script_is_annotated_and_its_text_is_kept_nowhere(cluster):
    job = cluster.slurm.sbatch(
        "--hold", script="#!/bin/sh\nTOKEN=hunter2 solver --key hunter2\n" + "# filler\n" * 440_000
    )
    assert cluster.noted(job)
    assert "solver" in " ".join(cluster.wait(lambda: cluster.job(job))["request"]["script_tokens"])
    kept = [
        path for path in (cluster.daemon.log_path, *cluster.daemon.state_dir.glob("hpcpower.db*")) if path.is_file()
    ]
    assert len(kept) > 1
    assert not any(b"hunter2" in path.read_bytes() for path in kept)


def test_an_owner_cannot_lower_the_licence_and_a_shrink_is_followed(cluster):
    require_root()
    cluster.set_budget(4000)
    job = cluster.slurm.sbatch("--hold", "--exclusive", "-N4", "-J", "lattice_qcd_1", user="nobody")
    four_w = cluster.held_w(job)
    cluster.slurm.run("scontrol", "update", f"jobid={job}", "licenses=watts:1", user="nobody", check=False)
    assert cluster.held_w(job) >= four_w
    cluster.slurm.run("scontrol", "update", f"jobid={job}", "numnodes=1-1", "numtasks=1", "numcpus=1", user="nobody")
    cluster.slurm.run("scontrol", "release", str(job))
    cluster.wait(lambda: cluster.held_w(job) < four_w / 2)


@pytest.mark.parametrize("fault", ["stopped", "killed", "frozen"])
def test_without_the_daemon_the_fallback_holds_the_budget_and_is_refined_later(cluster, fault):
    cluster.set_budget(2 * FALLBACK_W - 20)
    if fault == "frozen":
        cluster.daemon.send_signal(signal.SIGSTOP)
    else:
        assert cluster.daemon.stop(number=signal.SIGTERM if fault == "stopped" else signal.SIGKILL) in (0, -9)
    try:
        first, second = like_history(cluster, "regrid"), like_history(cluster, "regrid")
        cluster.wait_running(first)
        cluster.wait_blocked(second)
        assert (cluster.held_w(second), cluster.noted(second)) == (FALLBACK_W, {})
    finally:
        cluster.daemon.send_signal(signal.SIGCONT) if fault == "frozen" else cluster.daemon.start()
    cluster.wait_running(second)
    assert cluster.wait(lambda: cluster.noted(second))["avg"] == pytest.approx(150, rel=0.1)
    cluster.wait(lambda: cluster.noted(like_history(cluster, "regrid", "--hold")))


def test_the_submit_process_is_started_again_if_it_dies(cluster):
    submit = cluster.daemon.submit_process()
    before = cluster.daemon.submit_socket.stat().st_ino
    submit.kill()
    cluster.wait(lambda: cluster.daemon.submit_socket.stat().st_ino != before)
    assert cluster.noted(like_history(cluster, "regrid", "--hold"))


def test_the_budget_outlasts_a_restart_of_the_controller(cluster):
    cluster.set_budget(600)
    first = like_history(cluster, "lattice_qcd")
    cluster.wait_running(first)
    withheld_w = cluster.holder_w()
    cluster.slurm.restart_controller()
    second = like_history(cluster, "lattice_qcd")
    cluster.wait_polls()
    cluster.wait_blocked(second)
    assert cluster.holder_w() == withheld_w
    cluster.slurm.run("scancel", "--name=hpcpower-holder", "--partition=holder")
    cluster.wait(cluster.holder_w)
