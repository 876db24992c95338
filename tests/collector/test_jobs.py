import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcpower_collector
from hpcpower.sandbox.slurm import PROGRAMS, PrivateSlurm
from hpcpower_collector.config import Config
from hpcpower_collector.errors import CollectorError
from hpcpower_collector.jobs.cgroups import Cgroups, parse_cpu_list
from hpcpower_collector.jobs.notices import Notices, parse_notice, private_folder
from hpcpower_collector.jobs.tracker import ORPHAN_S, Tracker
from hpcpower_collector.jobs.usage import JobUsage, NodeUsage
from support.collector import eventually, running_collector, scratch_settings, write_config
from support.services import cgroups_alone, require, require_root
from support.sysfs import FakeJob, FakeSysfs, acpi_meter, counting, write

SCRIPTS = Path(hpcpower_collector.__file__).parent / "slurm"


def scan(folder, node="n1", sluids=None):
    return Cgroups(folder, folder / "proc", node).scan(sluids or {})


def test_each_node_on_a_host_sees_its_own_v2_jobs(folder):
    FakeJob(folder, "job_1", "0-1,4", "n1_slurmstepd.scope")
    FakeJob(folder, "job_2", "2", "n11_slurmstepd.scope")
    write(folder / "system.slice/n1_slurmstepd.scope/system", {})
    assert {job_id: cgroup.cpus() for job_id, cgroup in scan(folder).items()} == {"1": {0, 1, 4}}
    assert list(scan(folder, "n11")) == ["2"]


def test_jobs_are_found_in_the_slice_that_the_site_names(folder):
    FakeJob(folder, "job_1", "0-1")
    (folder / "system.slice").rename(folder / "batch.slice")
    assert scan(folder)["1"].cpus() == {0, 1}


@pytest.mark.parametrize("base", ["slurm", "slurm_n1"])
def test_cgroup_v1(folder, base):
    job = f"{base}/uid_1000/job_42"
    write(folder / "freezer" / job / "step_0", {"freezer.state": "FROZEN", "cgroup.procs": 5})
    write(folder / "cpuacct" / job, {"cpuacct.usage": 3 * 10**9})
    write(folder / "memory" / job, {"memory.stat": "rss 1\ntotal_cache 900\ntotal_rss 70\ntotal_rss_huge 9"})
    cgroup = scan(folder)["42"]
    assert (cgroup.cpu_s(), cgroup.memory_bytes(), cgroup.frozen(), cgroup.populated()) == (3, 70, True, True)


def test_a_sluid_is_named_by_the_prolog_or_slurmstepd_but_not_by_a_user(folder):
    job = FakeJob(folder, "s5K1KKYAYG5D00", "0", pids=[8])
    write(folder / "proc/8", {"cmdline": "slurmstepd: [666.batch]"})
    assert not scan(folder)
    assert list(scan(folder, sluids={"s5K1KKYAYG5D00": "42"})) == ["42"]
    write(job.folder / "step_batch/slurm", {"cgroup.procs": 9})
    write(folder / "proc/9", {"cmdline": "slurmstepd: [42.batch]"})
    assert list(scan(folder)) == ["42"]


def test_job_io_comes_from_the_controller_or_else_the_processes(folder):
    job = FakeJob(folder, "job_1", "0", pids=[8, 9])
    write(folder / "proc/8", {"io": "rchar: 1\nread_bytes: 500\nwrite_bytes: 70\ncancelled_write_bytes: 3"})
    assert JobUsage(folder / "proc", 0).read(scan(folder)["1"], 10)[2:4] == (50, 7)
    write(job.folder, {"io.stat": "8:0 rbytes=100 wbytes=200 rios=1\n8:16 rbytes=100 wbytes=0 rios=1"})
    assert JobUsage(folder / "proc", 0).read(scan(folder)["1"], 10)[2:4] == (20, 20)


def test_the_nodes_use_includes_this_process():
    usage = NodeUsage(Path("/sys"))
    usage.read(0)
    until_s = time.process_time() + 0.2
    while time.process_time() < until_s:
        pass
    used = usage.read(1)
    assert used.cpu_cores > 0.05
    assert 0 < used.memory_bytes < usage.memory_bytes


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 511)), st.text())
def test_parsers_take_any_text(cpus, text):
    assert parse_cpu_list(",".join(map(str, cpus))) == cpus
    notice = parse_notice("\n".join(f"{key}={text}" for key in ("started", "ended", "cpus", "gpus", "visible")))
    assert notice.cpus is None or notice.cpus > 0


@pytest.mark.parametrize(("text", "cpus"), [("4", 4), ("16(x3)", 16), ("4(x2),8", None), ("", None)])
def test_the_cpu_count_is_known_where_the_nodes_are_alike(text, cpus):
    assert parse_notice(f"cpus={text}").cpus == cpus


def test_a_job_shorter_than_a_sample_gets_one(node):
    node.start().run(3)
    node.add_job(5, "0-7", gpus="0", after_s=0.25)
    node.end_job(5, after_s=0.5)
    node.run(15)
    node.report()
    assert [(job.present_s, job.last, job.gpus) for job in node.daemon.of_job(5)] == [(0.25, True, 1)]
    assert not list(node.notices.iterdir())


def test_without_notices_a_job_lasts_as_long_as_its_cgroup(node):
    node.start()
    job = FakeJob(node.folder / "cgroup", "job_9", "0-3")
    node.run(20)
    job.remove()
    node.run(1)
    node.report()
    assert sum(job.present_s for job in node.daemon.of_job(9)) == 20
    assert node.daemon.of_job(9)[-1].last


def test_a_requeued_job_ends_before_its_next_run_starts(node):
    node.add_job(5, "0", gpus="0")
    node.start().run(2)
    node.end_job(5, after_s=0.2)
    node.add_job(5, "0-1", gpus="0,1", after_s=0.8)
    node.run(2)
    node.report()
    assert [(job.last, job.gpus) for job in node.daemon.of_job(5)] == [(False, 1), (True, 1), (False, 2)]


def test_a_suspended_job_gives_up_its_cpus(node):
    write(node.add_job(1, "0-7").folder / "step_batch/user", {"cgroup.events": "populated 1\nfrozen 1"})
    node.add_job(2, "0-7", cores=8)
    node.start().run(10)
    assert [(job.frozen, job.power_w) for job in node.report().jobs] == [(True, 0), (False, 120)]


def test_leftover_cgroups_and_notices_are_not_jobs(folder):
    write(FakeJob(folder, "job_1", "0").folder, {"cgroup.events": "populated 0"})
    FakeJob(folder, "job_2", "1")
    notices = write(folder / "notices", {"2.start": "started=1", "3.start": "started=1", "4.end": "started=1\nended=2"})
    tracker = Tracker(Config(cgroup_root=folder), notices)
    tracker.scan(10)
    assert set(tracker.jobs) == {"2", "3"}
    (notices / "2.start").rename(notices / "2.end")  # its cgroup stays, with a process that cannot be killed
    for now_s in (11, 12, 11 + ORPHAN_S, 12 + ORPHAN_S):
        tracker.scan(now_s)
    assert not tracker.jobs


def test_the_scripts_leave_private_notices(folder):
    env = {"SLURMD_NODENAME": "n1", "SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "0,1"}
    subprocess.run([SCRIPTS / "prolog.sh", folder / "run"], env=env, check=True)
    notices = Notices(private_folder(folder / "run", "n1"))
    assert (notices.refresh(), notices.started["7"].gpus) == ({}, ("2", "3"))
    assert (folder / "run/n1").stat().st_mode & 0o777 == 0o700
    subprocess.run([SCRIPTS / "epilog.sh", folder / "run"], env=env, check=True)
    ended = notices.refresh()["7"]
    assert ended.ended_s >= ended.started_s
    assert not notices.started


@pytest.mark.parametrize("script", ["prolog.sh", "epilog.sh"])
@pytest.mark.parametrize("env", [{}, {"SLURMD_NODENAME": "n1", "SLURM_JOB_ID": "7"}])
def test_the_scripts_succeed_silently_when_they_cannot_write(folder, script, env):
    (folder / "file").touch()
    done = subprocess.run([SCRIPTS / script, folder / "file"], env=env, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_notice_folder_that_others_can_write_is_refused(folder):
    private_folder(folder, "n1").chmod(0o777)
    with pytest.raises(CollectorError, match="other users can write"):
        private_folder(folder, "n1")
    require_root()
    os.chown(private_folder(folder, "n2"), 65534, 65534)
    with pytest.raises(CollectorError, match="other users can write"):
        private_folder(folder, "n2")


@pytest.mark.slurm
@pytest.mark.xdist_group("cgroups")
def test_real_slurm_jobs_on_two_nodes(folder, gpus, daemon):
    require(*PROGRAMS)
    require_root()
    hooks = []
    for name in ("prolog", "epilog"):
        write(folder, {name: f"#!/bin/sh\nexec {SCRIPTS}/{name}.sh {folder}/notices"})
        (folder / name).chmod(0o755)
        hooks.append(f"{name.title()}={folder / name}")
    common = {"cgroup_root": "/sys/fs/cgroup", "cpus": 8, "sample_s": 0.25, "interval_s": 0.5, "report_s": 0.5}
    first = scratch_settings(folder, sensors=["rapl", "nvml"], **common)
    second = scratch_settings(folder, node="n2", sysfs_root=folder / "sys2", sensors=["acpi"], **common)
    acpi_meter(folder / "sys2", 333)
    gpus.cards[0].power_mw = 300_000

    def heard(job_id, condition):
        return eventually(lambda: [job for job in daemon.of_job(job_id) if condition(job)])[0]

    with (
        cgroups_alone(),
        PrivateSlurm(folder / "slurm", plugin=False, cgroups=True, extra_conf=hooks) as slurm,
        counting(FakeSysfs(folder / "sys"), gpus),
        running_collector(write_config(folder / "n1.toml", first), gpus.env),
        running_collector(write_config(folder / "n2.toml", second)),
    ):
        eventually(lambda: {request.node for request in daemon.requests} == {"n1", "n2"})
        spin = f"#!/bin/sh\nexec {sys.executable} -c 'held = b\"x\" * 60_000_000\nwhile True: pass'\n"
        busy = slurm.sbatch("--nodelist=n1", "--cpus-per-task=2", "--gres=gpu:1", script=spin)
        job = heard(busy, lambda job: job.use.cpu_cores > 0.02 and job.use.memory_mb > 55)
        assert (job.gpus, job.share) == (1, (2 / 8 + 1 / 2) / 2)
        heard(busy, lambda job: 300 < job.power_w < 450)
        slurm.run("scontrol", "suspend", str(busy))
        heard(busy, lambda job: job.frozen)
        slurm.run("scontrol", "resume", str(busy))
        slurm.run("scancel", str(busy))
        heard(busy, lambda job: job.last)

        brief = slurm.sbatch("--nodelist=n2", "--exclusive", script="#!/bin/sh\ntrue\n")
        heard(brief, lambda job: job.last)
    nodes = {r.node for r in daemon.requests for s in r.samples for job in s.jobs if job.job_id == str(brief)}
    assert nodes == {"n2"}
    assert [job.last for job in daemon.of_job(busy)].count(True) == 1
    assert heard(brief, lambda job: job.last).share == 1
