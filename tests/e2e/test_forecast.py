"""A job's next phase, foreseen on a real Slurm with a real collector and a meter that the test sets."""

import subprocess
import sys
import time

import pytest

from hpcpower_proto.v1.forecast_pb2 import PowerQuery
from support.cluster import IDLE_W, NODES, running_cluster

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("cgroups")]
COOL_W, HOT_W = 200, 450
COOL_S, HOT_S = 20, 8


def start(cluster):
    cluster.set_power("n1", COOL_W)
    job = cluster.node_job("--job-name=phases", "--nodelist=n1")
    cluster.wait_running(job)
    return job


def test_a_second_phase_is_forecast_and_reserved_before_it_begins():
    with running_cluster(collectors=["n1"], watchdog=True, forecast={"step_s": 2}) as cluster:
        cluster.set_budget(2000, mode="enforce")
        first = start(cluster)
        time.sleep(COOL_S)
        cluster.set_power("n1", HOT_W)
        time.sleep(HOT_S)
        cluster.slurm.run("scancel", str(first))
        cluster.wait(lambda: cluster.job(first)["measured"])

        # The meter stays cool from here on, so only a forecast can raise anything.
        second = start(cluster)
        cluster.wait(lambda: cluster.held_w(second) < 1.3 * (COOL_W - IDLE_W))

        def foreseen():
            (job,) = cluster.call("ForecastPower", PowerQuery(job_id=str(second)))["jobs"]
            return job["steps"][-1]["power_w"] > 0.9 * HOT_W and job

        job = cluster.wait(foreseen)
        assert (job["now_node_w"], job["steps"][0]["power_w"]) == pytest.approx((COOL_W, COOL_W), abs=10)
        cluster.wait(lambda: cluster.held_w(second) > 1.5 * (COOL_W - IDLE_W))
        raised_s = time.time() - cluster.job(second)["start_s"]
        assert raised_s < COOL_S
        cluster.wait(lambda: cluster.held_w(second) >= 0.9 * (HOT_W - IDLE_W))

        (machine,) = cluster.daemon.ctl("forecast")["domains"]
        assert machine["now_w"] == pytest.approx(len(NODES) * IDLE_W + COOL_W - IDLE_W, abs=20)
        argv = [sys.executable, "-m", "hpcpower.cli", "forecast"]
        for more, words in (([], "starting"), (["--job", str(second)], "Ends within")):
            assert words in subprocess.check_output(argv + more, env=cluster.daemon.env, text=True)
