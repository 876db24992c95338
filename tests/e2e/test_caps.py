"""Caps from the real daemon to a real collector, on stand-in GPUs."""

import signal
import subprocess

import pytest

from support.cluster import IDLE_W, running_cluster
from support.collector import COLLECTOR
from support.nvml import FakeGpus, build_library
from support.services import require
from support.sysfs import counting

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("cgroups")]
ORIGINAL_W = [400, 400]


def test_limits_come_back_when_the_daemon_or_the_collector_is_killed_and_when_the_job_ends(tmp_path):
    require("cc")
    gpus = FakeGpus(tmp_path, build_library(tmp_path), 2)
    settings = {
        "budget": {"caps": True, "lease_s": 3},
        "hardware": {"rated_node_w": 1200},
        "control": {"cap_hold_s": 600},
    }
    with running_cluster(slurm={"cgroups": True}, **settings) as cluster, counting(gpus):
        collector = {"sensors": ["nvml", "acpi"], "allow_caps": True}
        cluster.start_collector("n1", gpus.env, **collector)
        job = cluster.node_job("--nodelist=n1", "--gres=gpu:2", script="#!/bin/sh\necho $$ > pid\nexec sleep 600\n")
        cluster.wait_running(job)
        written = cluster.slurm.work_folder / "pid"
        pid = int(cluster.wait(lambda: written.exists() and written.read_text()))
        for card in gpus.cards:
            card.power_mw, card.util_pct, card.pid = 390_000, 100, pid
        cluster.set_budget(600)
        cluster.set_power("n1", IDLE_W + 800)

        def capped():
            return max(gpus.limits_w()) < 400

        cluster.wait(capped)
        assert [each["job_id"] for each in cluster.budget()["capped"]] == [str(job)]
        cluster.daemon.stop(number=signal.SIGKILL)
        cluster.wait(lambda: gpus.limits_w() == ORIGINAL_W)
        cluster.daemon.start()
        cluster.wait(capped)

        cluster.collectors["n1"].kill()
        cluster.collectors["n1"].wait()
        assert capped()
        subprocess.run(
            [*COLLECTOR, "restore-caps", "--config", cluster.folder / "n1.toml"],
            env=cluster.daemon.env | gpus.env,
            check=True,
        )
        assert gpus.limits_w() == ORIGINAL_W

        cluster.start_collector("n1", gpus.env, **collector)
        cluster.set_power("n1", IDLE_W + 800)
        cluster.wait(capped)
        cluster.slurm.run("scancel", str(job))
        cluster.wait(lambda: gpus.limits_w() == ORIGINAL_W)
