"""The nodes' hook in a stand-in for PBS, with the collector's side of its files."""

import os

import pytest

from hpcpower_collector.config import Config
from hpcpower_collector.jobs.energy import EnergyNotes
from hpcpower_collector.jobs.tracker import Tracker
from hpcpower_collector.system import uptime_s
from hpcpower_proto.v1 import telemetry_pb2 as pb
from support.pbs_module import StandInPbs, Wrapped

VNODES = Wrapped("(n1[0]:ncpus=2:mem=1kb+n1[1]:ncpus=3)+(n11:ncpus=8)+(n1:mem=1kb:ncpus=1)")


@pytest.fixture
def pbs(tmp_path, monkeypatch):
    return StandInPbs("node_hook.py", tmp_path / "hook.json", monkeypatch, notice_dir=tmp_path / "notices")


@pytest.fixture
def notices(tmp_path):
    return tmp_path / "notices" / "n1"


def sample(scope=pb.POWER_SCOPE_NODE, **job):
    return pb.NodeSample(scope=scope, jobs=[{"job_id": "12-1", "present_s": 10, "power_w": 360, **job}])


def test_the_collector_follows_a_subjob_into_its_cgroup_and_through_a_rerun(pbs, notices, tmp_path):
    cgroup = tmp_path / "cgroup/cpuacct/pbs_jobs.service/jobid/12[3].head.example.org"
    cgroup.mkdir(parents=True)
    (cgroup / "cpuacct.usage").write_text("5000000000")
    (tmp_path / "proc/77").mkdir(parents=True)
    (tmp_path / "proc/77/cgroup").write_text(f"4:cpuacct:/pbs_jobs.service/jobid/{cgroup.name}\n")
    tracker = Tracker(Config(node="n1", cgroup_root=tmp_path / "cgroup", proc_root=tmp_path / "proc"), notices)
    first, second = (pbs.job(id=cgroup.name, run_count=count, exec_vnode=VNODES) for count in (1, 2))
    pbs.fire("EXECJOB_BEGIN", first)
    tracker.scan(uptime_s())
    job = tracker.jobs["12_3-1"]
    assert (job.notice.cpus, job.cgroup.cpu_s(), tracker.cgroups.job_of_process(77)) == (6, 5, "12_3-1")
    pbs.fire("EXECJOB_END", first)
    pbs.fire("EXECJOB_BEGIN", second)
    tracker.scan(uptime_s())
    assert {name: job.end_s is None for name, job in tracker.jobs.items()} == {"12_3-1": False, "12_3-2": True}
    assert (pbs.logged, notices.stat().st_mode & 0o777) == ([], 0o700)


def test_whole_node_energy_reaches_accounting(pbs, notices):
    job = pbs.fire("EXECJOB_BEGIN", pbs.job(id="12.head", run_count=1))
    pbs.fire("EXECHOST_PERIODIC", job_list={job.id: job})
    assert job.resources_used.energy is None
    EnergyNotes(notices).add([sample(), sample(pb.POWER_SCOPE_COMPONENTS), sample(job_id="99")])
    EnergyNotes(notices).add([sample()])
    pbs.fire("EXECHOST_PERIODIC", job_list={job.id: job})
    used = job.resources_used
    assert (used.hpcpower_joules, used.hpcpower_seconds, used.energy) == (7200, 20, 0.002)
    EnergyNotes(notices).add([sample(capped=True), sample()])
    pbs.fire("EXECJOB_EPILOGUE", job)
    assert (used.hpcpower_joules, used.hpcpower_seconds) == (14400, -1)
    EnergyNotes(notices).add([sample(last=True)])
    assert [path.name for path in notices.iterdir()] == ["12-1.start"]


def test_a_job_whose_end_hook_never_ran_is_closed(pbs, notices):
    lost, here = (pbs.fire("EXECJOB_BEGIN", pbs.job(id=f"{number}.head", run_count=1)) for number in (1, 2))
    for path in notices.iterdir():
        os.utime(path, (0, 0))
    pbs.fire("EXECHOST_PERIODIC", job_list={here.id: here})
    assert (lost.id, sorted(path.name for path in notices.iterdir())) == ("1.head", ["1-1.end", "2-1.start"])


def test_a_folder_that_cannot_be_made_does_not_hold_the_job(pbs, notices):
    notices.parent.write_text("a file")
    pbs.fire("EXECJOB_BEGIN", pbs.job(id="1.head"))
    assert "FileExistsError" in pbs.logged[0]
