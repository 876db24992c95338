"""Sweeps and neural training as jobs on a real Slurm, which has no accounting."""

import json
import math
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from hpcpower.app import cluster_jobs
from hpcpower.cli.main import main
from hpcpower.learning.neural import torch_installed
from hpcpower.sandbox.slurm import PROGRAMS, PrivateSlurm
from support.histories import history, write_csv
from support.services import open_folder, require

pytestmark = pytest.mark.slurm
EVALUATE = ("evaluate", "jobs", "my jobs.csv", "--warmup-days=1", "--baselines=none")


@pytest.fixture(scope="module")
def slurm():
    require(*PROGRAMS)
    with open_folder() as folder, PrivateSlurm(folder, plugin=False) as slurm:
        write_csv(slurm.work_folder / "my jobs.csv", history(200))
        yield slurm


@pytest.fixture
def ctl(slurm, monkeypatch):
    monkeypatch.chdir(slurm.work_folder)
    monkeypatch.setattr(cluster_jobs, "FILE_DELAY_S", 0)

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, arguments, env=slurm.env)
        assert result.exit_code == code, (result.output, result.exception)
        return result

    return run


def test_a_sweep_gives_what_the_same_commands_give_here_and_one_failure_spoils_no_other(ctl, slurm):
    sweep = ("--each", "warmup-days=1,50", "--json", *EVALUATE[:3], EVALUATE[4], "--output", "out-{}.parquet")
    result = ctl("on-cluster", *sweep, code=1)
    good, bad = json.loads(result.stdout)["runs"]
    assert good["result"] == json.loads(ctl(*EVALUATE, "--json").stdout)
    assert (good["options"], bad["result"]) == ({"warmup-days": "1"}, None)
    assert f"job {bad['job_id']}: No job was submitted after the warm-up" in result.stderr
    assert [path.name for path in slurm.work_folder.glob("out-*")] == ["out-1.parquet"]
    assert slurm.show(good["job_id"])["NodeList"].startswith("n")


@pytest.mark.skipif(not torch_installed(), reason="needs the neural extra")
def test_a_network_is_trained_in_a_job_with_a_gpu(ctl, slurm):
    rows = (f"a,{at},{200 + 80 * math.sin(at / 3):.1f},{50 + 40 * math.sin(at / 3):.0f}\n" for at in range(900))
    (slurm.work_folder / "gpu.csv").write_text("run,time,power_w,util_pct\n" + "".join(rows))
    shown = ctl("on-cluster", "--gpus=1", "--each=model=lstm", "evaluate", "gpu", "gpu.csv", "--epochs=1").stdout
    job_id, model, *figures = shown.splitlines()[1].split()
    assert (model, len(figures), "gpu" in slurm.show(job_id)["TresPerNode"]) == ("lstm", 6, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--each=model=nonsense", *EVALUATE), "Invalid value for '--model'"),
        (("--each=window-days=1,2", *EVALUATE, "--html=one.html"), "Put {} in its name"),
        (("--each=warmup-days=1,2", *EVALUATE), "both in --each and in the command"),
        (("--partition=absent", *EVALUATE), "invalid partition"),
        (("--time=soon", *EVALUATE), "soon"),
        (("disable",), "must begin with evaluate"),
    ],
)
def test_a_mistake_is_named_and_no_job_is_left(ctl, slurm, arguments, cause):
    slurm.cancel_all()
    assert cause in ctl("on-cluster", *arguments, code=2).stderr
    assert not slurm.run("squeue", "--noheader").stdout


def test_a_job_that_is_cancelled_ends_the_wait(ctl, slurm, monkeypatch):
    wait = cluster_jobs._wait
    monkeypatch.setattr(cluster_jobs, "_wait", lambda *given: (slurm.cancel_all(), wait(*given)))
    assert "it was cancelled" in ctl("on-cluster", *EVALUATE, code=1).stderr


def test_an_interrupt_cancels_the_jobs(slurm):
    # A shell starts a background job, such as this test run, with SIGINT ignored.
    argv = ["env", "--default-signal=INT", sys.executable, "-m", "hpcpower.cli", "on-cluster", *EVALUATE]
    env = slurm.env | {"SBATCH_PARTITION": "other"}
    slurm.run("scontrol", "update", "PartitionName=other", "State=DOWN")
    with subprocess.Popen(argv, cwd=slurm.work_folder, env=env, stderr=subprocess.PIPE, text=True) as process:
        job_id = process.stderr.readline().split()[2].rstrip(";")
        assert slurm.show(job_id)["JobState"] == "PENDING"
        process.send_signal(signal.SIGINT)
    assert slurm.show(job_id)["JobState"] == "CANCELLED"
