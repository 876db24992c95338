"""A short workload starts on real Slurm, with collectors, in the order that the simulator gives."""

import pytest

from hpcpower.app.simulate import start_times
from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.job import Job, JobState, Label, RunKey, normalise_request
from hpcpower.replay.simulate import Setup
from hpcpower.replay.simulate_site import Site
from support.cluster import IDLE_W, NODES, QUICK, RATED_W, running_cluster

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("cgroups")]
JOBS_W = 2 * (RATED_W - IDLE_W) + 50
# Name, nodes, seconds and time limit in minutes. There are nodes for `wide` and `long` from the outset, but no watts.
WORKLOAD = [("first", 1, 14, 60), ("wide", 2, 4, 60), ("long", 1, 3, 600), ("short", 1, 3, 5)]


def test_start_order():
    recorded = [
        Job(
            RunKey("", name, 0),
            normalise_request(name=name, nodes=nodes, time_limit_s=60 * minutes, exclusive=True),
            JobState.ENDED,
            0,
            seconds,
            Label(RATED_W),
        )
        for name, nodes, seconds, minutes in WORKLOAD
    ]
    site = Site(len(NODES), JOBS_W + len(NODES) * IDLE_W, IDLE_W, RATED_W, cycle_s=1, sample_s=1, delay_s=1)
    simulated = [key.job_id for key in start_times(recorded, site, setup=Setup(ControlSettings(**QUICK["control"])))]
    assert simulated != [name for name, *_ in WORKLOAD]

    with running_cluster(collectors=NODES, watchdog=True) as cluster:
        cluster.set_budget(JOBS_W)
        meter = f"{cluster.folder}/$SLURMD_NODENAME/sys/class/hwmon/hwmon0/device/power1_average"
        jobs = {}
        for name, nodes, seconds, minutes in WORKLOAD:
            draw = f"echo {RATED_W}000000 > {meter}; sleep {seconds}; echo {IDLE_W}000000 > {meter}"
            script = f"#!/bin/sh\nsrun sh -c '{draw}'\n"
            jobs[name] = cluster.node_job(
                "--hold", f"--job-name={name}", f"--time={minutes}", nodes=nodes, script=script
            )
        cluster.slurm.run("scontrol", "release", ",".join(map(str, jobs.values())))
        cluster.wait(lambda: all(cluster.slurm.show(job)["JobState"] != "PENDING" for job in jobs.values()), 90)
        assert sorted(jobs, key=lambda name: cluster.slurm.show(jobs[name])["StartTime"]) == simulated
