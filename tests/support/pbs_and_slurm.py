"""Each scheduler behind one way of submitting, for the contract tests. Ids are spelt as in a RunKey."""

import contextlib
import os
import re
import subprocess
import sys
import time
from unittest import mock

import pytest

from hpcpower.app.config import Config
from hpcpower.app.scheduler import open_scheduler
from hpcpower.formats.pbs_fields import job_id
from hpcpower.sandbox.slurm import ACCOUNTING_PROGRAMS, PROGRAMS, PrivateSlurm
from hpcpower.schedulers.pbs.adapter import Pbs
from hpcpower.schedulers.slurm.library import mismatch
from support.pbs_commands import StandInCommands
from support.pbs_server import running_pbs
from support.services import open_folder, require


@contextlib.contextmanager
def new_slurm(pyslurm=False):
    """Puts Slurm 25.11.7 or later first on PATH. HPCPOWER_TEST_SLURM names its prefix, if it is not there already."""
    prefix, path = os.environ.get("HPCPOWER_TEST_SLURM"), os.environ["PATH"]
    with mock.patch.dict(os.environ, PATH=f"{prefix}/bin:{prefix}/sbin:{path}" if prefix else path):
        said = subprocess.run("slurmctld -V", shell=True, capture_output=True, text=True).stdout
        if list(map(int, re.findall(r"\d+", said))) < [25, 11, 7]:
            pytest.skip("needs Slurm 25.11.7 or later: put it on PATH, or name its prefix in HPCPOWER_TEST_SLURM")
        if pyslurm and (why := mismatch(said.split()[-1])):
            pytest.skip(why)
        try:
            yield
        finally:
            if pyslurm and "pyslurm" in sys.modules:
                sys.modules["pyslurm"].slurm_fini()  # or it would keep this cluster's configuration


def stand_in_adapter(commands, publish_room=lambda text: None, licences=("watts",)):
    return Pbs(commands, home=commands.home, licences=licences, own_uid=0, publish_room=publish_room, room_lasts_s=60)


class Driver:
    def wait(self, predicate):
        deadline_s = time.monotonic() + 45
        while not (value := predicate()):
            assert time.monotonic() < deadline_s
            time.sleep(0.1)
        return value

    def queue(self):
        return self.scheduler.queue(self.site)

    def find(self, name, state=None):
        """Waits for it."""
        return self.wait(
            lambda: next(
                (q for q in self.queue().jobs if q.job.key.job_id == name and state in (None, q.job.state)), None
            )
        )

    def leave_free(self, free_w):
        """As the daemon does it; None withholds nothing."""
        wanted = {} if free_w is None else {"watts": self.scheduler.totals()["watts"] - free_w}
        return self.scheduler.withhold(self.site, self.queue().holders, wanted)


class SlurmDriver(Driver):
    def __init__(self, slurm, reader):
        self.slurm = slurm
        settings = {"slurm_conf": slurm.conf_path, "reader": reader}
        self.scheduler = open_scheduler(Config(state_dir=slurm.folder, scheduler=settings))

    def submit(self, name="job", watts=0, hold=False, array="", after=""):
        options = [f"--job-name={name}", "--ntasks=4", "--nodes=1", "--time=10"]
        options += [f"--licenses=watts:{watts}"] * bool(watts) + ["--hold"] * hold + [f"--array={array}"] * bool(array)
        options += [f"--dependency=afterok:{after}"] * bool(after)
        return str(self.slurm.sbatch(*options)) + "_[]" * bool(array)

    def cancel(self, name):
        self.slurm.run("scancel", name)

    def reset(self):
        self.slurm.cancel_all()


class PbsDriver(Driver):
    def __init__(self, pbs, folder):
        self.pbs = pbs
        self.scheduler = open_scheduler(Config(state_dir=folder, scheduler={"kind": "pbs", "pbs_conf": pbs.conf_path}))

    def submit(self, name="job", watts=0, hold=False, array="", after=""):
        options = ["-N", name, "-l", "select=1:ncpus=4,walltime=600", "-h"]
        options += ["-J", array] * bool(array) + ["-W", f"depend=afterok:{after}"] * bool(after)
        address = self.pbs.qsub(*options)
        self.pbs.run("qalter", "-l", f"watts={watts}", address)
        if not hold:
            self.pbs.run("qrls", address)
        return job_id(address).name

    def cancel(self, name):
        self.pbs.run("qdel", name)

    def reset(self):
        self.pbs.cancel_all()


class StandInDriver(Driver):
    def __init__(self, folder):
        self.commands = StandInCommands(folder)
        self.scheduler = stand_in_adapter(self.commands)

    def submit(self, name="job", watts=0, hold=False, array="", after=""):
        fields = {"array_indices_remaining": array, "depend": after and f"afterok:{after}.pbs1@pbs1"}
        fields |= {"select": "1:ncpus=4", "walltime": "00:10:00", "watts": watts}
        return job_id(self.commands.add(name, "H" if hold or after else "Q", bool(array), **fields)).name

    def cancel(self, name):
        self.commands.delete(f"{name}.pbs1")

    def reset(self):
        self.commands.jobs.clear()


@contextlib.contextmanager
def driven(kind):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(open_folder())
        if kind == "pbs":
            driver = PbsDriver(stack.enter_context(running_pbs()), folder)
        elif kind == "pbs-stand-in":
            driver = StandInDriver(folder)
        else:
            if kind != "slurm":
                stack.enter_context(new_slurm(pyslurm=kind == "pyslurm"))
            require(*PROGRAMS, *ACCOUNTING_PROGRAMS)
            slurm = stack.enter_context(PrivateSlurm(folder / "slurm", plugin=False, accounting=True))
            driver = SlurmDriver(slurm, "pyslurm" if kind == "pyslurm" else "commands")
        driver.site = driver.scheduler.survey().site
        yield driver
