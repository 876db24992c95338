"""Slurm 22.05 frees a completing job's licences twice when its controller restarts."""

import os
import re
import signal

import pytest

from hpcpower.domain.job import Job, JobState, Request, RunKey
from hpcpower.domain.queue import Holder, Queue, QueuedJob
from hpcpower.schedulers.slurm.miscount import POLLS, Miscount
from support.pbs_and_slurm import driven


def test_a_job_that_starts_between_two_reads_is_no_miscount():
    running = QueuedJob(Job(RunKey("", "2", 0), Request(), JobState.RUNNING), licences={"watts": 300})
    queue, miscount = Queue([running], [Holder("1", True, {"watts": 100})]), Miscount()
    for used_w in (400, 100, 400, 700, 100):
        miscount.observe({"watts": used_w}, queue)
        assert miscount.gross({"watts": 100}) == {"watts": 100}


@pytest.mark.slurm
def test_the_free_watts_are_right_after_a_restart_with_a_completing_job():
    with driven("slurm") as it:
        it.leave_free(500)
        job = it.submit(watts=300)
        [node] = it.find(job, JobState.RUNNING).nodes
        slurmd = int((it.slurm.folder / "run" / f"slurmd-{node}.pid").read_text())
        os.kill(slurmd, signal.SIGSTOP)
        try:
            it.cancel(job)
            it.slurm.restart_controller()
        finally:
            os.kill(slurmd, signal.SIGCONT)
        it.wait(lambda: it.slurm.show(job)["JobState"] == "CANCELLED")
        for _ in range(POLLS):
            [holder] = it.leave_free(500)
        shown = dict(re.findall(r"(\w+)=(\d+)", it.slurm.run("scontrol", "show", "licenses", "watts").stdout))
        assert int(shown["Free"]) == 500
        assert holder.licences == {"watts": int(shown["Total"]) - 500}
