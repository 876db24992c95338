"""The demo through a private Slurm."""

import json
import subprocess
import sys

import pytest

from hpcpower.sandbox.slurm import PROGRAMS
from support.services import require


@pytest.mark.slurm
def test_jobs_get_their_own_watts_and_one_waits_on_licenses():
    require(*PROGRAMS)
    argv = [sys.executable, "-m", "hpcpower.cli", "demo", "--slurm", "--json"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    jobs = json.loads(done.stdout)["jobs"]
    assert jobs[0]["avg_node_w"] > 1.5 * jobs[-1]["avg_node_w"]
    assert {job["outcome"] for job in jobs} == {"starts", "waits on Licenses, then starts"}
