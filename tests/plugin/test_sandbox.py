import os
import subprocess
import sys

import psutil
import pytest

from hpcpower.domain.errors import InputError, UnavailableError
from hpcpower.sandbox.slurm import PROGRAMS, PrivateSlurm
from support.services import open_folder, require, require_root

pytestmark = pytest.mark.slurm

# Prints the addresses that a private Slurm's daemons listen on, once a job has run.
PROBE = """
import os, pathlib, socket, sys, psutil
from hpcpower.sandbox.slurm import PrivateSlurm
import encodings.idna
{prepare}
with PrivateSlurm(pathlib.Path(sys.argv[1]) / "cluster", plugin=False) as slurm:
    assert slurm.run("srun", "-N4", "--gres=gpu:2", "id", "-u").stdout.split() == [str(os.getuid())] * 4
    children = psutil.Process().children()
    print(*{{c.laddr.ip for child in children for c in child.net_connections() if c.status == "LISTEN"}})
"""


@pytest.fixture
def folder():
    require(*PROGRAMS)
    with open_folder() as folder:
        yield folder


def probe(folder, prepare, *prefix):
    argv = [*prefix, sys.executable, "-c", PROBE.format(prepare=prepare), folder]
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True, cwd=folder).stdout.split()


def test_two_run_at_once_and_leave_no_process(folder):
    def living():
        return [p for p in psutil.process_iter(["name", "cwd"]) if (p.info["cwd"] or "").startswith(str(folder))]

    with PrivateSlurm(folder / "a", plugin=False, watts=None) as a, PrivateSlurm(folder / "b", plugin=False) as b:
        for slurm in (a, b):
            slurm.sbatch()
        a.wait_for(lambda: [p.info["name"] for p in living()].count("sleep") == 2)
        assert "watts" not in a.run("scontrol", "show", "licenses").stdout
    a.wait_for(lambda: not living())


def test_an_ordinary_user_can_run_it(folder):
    folder.chmod(0o777)
    # Not nobody, whom Slurm 25.11 refuses as SlurmUser.
    drop = "os.setgroups([]); os.setgid(1); os.setuid(1)" if os.geteuid() == 0 else ""
    assert all(address.startswith("127.") for address in probe(folder, drop))


def test_a_host_name_outside_loopback_is_isolated(folder):
    require_root()
    assert probe(folder, "socket.sethostname('192.0.2.1')", "unshare", "--uts") == ["127.0.0.1"]


def test_without_namespaces_such_a_host_name_is_refused(folder, monkeypatch):
    (folder / "unshare").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setattr("socket.gethostname", lambda: "192.0.2.1")
    with pytest.raises(UnavailableError, match="beyond loopback"):
        PrivateSlurm(folder / "cluster")


def test_faults_are_named(folder):
    with pytest.raises(InputError, match="choose a path"):
        PrivateSlurm(folder / "a b")
    with (
        pytest.raises(UnavailableError, match="NoSuchKey"),
        PrivateSlurm(folder, plugin=False, extra_conf=["NoSuchKey=1"]),
    ):
        pass
    with pytest.raises(InputError, match="used before"):
        PrivateSlurm(folder)
