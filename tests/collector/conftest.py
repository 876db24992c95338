import ctypes

import pytest

from hpcpower_collector.agent import Agent
from hpcpower_collector.config import Config
from hpcpower_collector.jobs.usage import NodeUsage, Usage
from support.collector import StandInDaemon, scratch_settings
from support.nvml import FakeGpus, build_library
from support.services import open_folder, require
from support.sysfs import FakeJob, FakeSysfs, write


@pytest.fixture
def folder():
    with open_folder() as path:
        yield path


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    require("cc")
    library = build_library(tmp_path_factory.mktemp("nvml"))
    ctypes.CDLL(str(library))  # pynvml asks for it by name, and gets the one that is loaded
    return library


@pytest.fixture
def gpus(folder, nvml_library, monkeypatch):
    cards = FakeGpus(folder, nvml_library, 2)
    monkeypatch.setenv("FAKE_NVML_STATE", cards.env["FAKE_NVML_STATE"])
    return cards


@pytest.fixture
def daemon(folder):
    with StandInDaemon(f"unix:{folder}/daemon.sock") as server:
        yield server


class Node:
    """The whole collector on a virtual clock. Idle, it draws 240 W: 2 x (50 + 10) for the sockets, 2 x 60 for GPUs."""

    def __init__(self, folder, gpus, daemon):
        self.folder, self.gpus, self.daemon = folder, gpus, daemon
        self.sysfs = FakeSysfs(folder / "sys")
        self.notices = write(folder / "notices/n1", {})
        self.now_s, self.wall_ahead_s = 1000.0, 1.8e9
        self.jobs = {}
        self.agent = None

    def start(self, **settings):
        if self.agent:
            self.agent.sensors.stop()
        settings = {"sensors": ("acpi", "rapl", "nvml"), "proc_root": self.folder / "proc", **settings}
        config = Config(**scratch_settings(self.folder, **settings))
        self.agent = Agent(config, self.notices, lambda: self.now_s, lambda: self.now_s + self.wall_ahead_s)
        return self

    def add_job(self, job_id, cpus, gpus="", cores=0.0, after_s=0.0):
        write(self.notices, {f"{job_id}.start": f"started={self.now_s + after_s}\ngpus={gpus}"})
        self.jobs[job_id] = FakeJob(self.folder / "cgroup", f"job_{job_id}", cpus, cores=cores)
        return self.jobs[job_id]

    def end_job(self, job_id, after_s=0.0):
        self.jobs.pop(job_id).remove()
        notice = self.notices / f"{job_id}.start"
        write(self.notices, {f"{job_id}.end": f"{notice.read_text()}ended={self.now_s + after_s}"})
        notice.unlink()

    def run(self, seconds):
        for _ in range(seconds):
            self.now_s += 1
            for part in (self.sysfs, self.gpus, *self.jobs.values()):
                part.advance(1)
            self.agent.sample(wait_s=60)
            self.agent.capper.step()

    def report(self):
        """Sends everything, and returns the newest sample."""
        while True:
            self.agent.sender.step()
            self.agent.capper.step()
            if not self.daemon.requests[-1].backlog_samples:
                return self.daemon.samples[-1] if self.daemon.samples else None


@pytest.fixture
def node(folder, gpus, daemon, monkeypatch):
    # The real host's CPU time has no place on a virtual clock.
    monkeypatch.setattr(NodeUsage, "read", lambda self, now_s: Usage())
    node = Node(folder, gpus, daemon)
    yield node
    if node.agent:
        node.agent.sensors.stop()
