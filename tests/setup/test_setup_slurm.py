"""hpcpowerctl setup on a real Slurm that has no submit script. tests/packaging has one that does."""

import contextlib
import json
import subprocess
import time

import pytest
from click.testing import CliRunner

from hpcpower.app.client import AdminClient
from hpcpower.app.config import Network
from hpcpower.cli.main import main
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.processes import free_ports
from hpcpower.sandbox.slurm import PROGRAMS, PrivateSlurm
from hpcpower.sandbox.sources import shim_sources
from hpcpower_proto.v1 import admin_pb2
from support.services import open_folder, require

pytestmark = pytest.mark.slurm


class Site:
    def __init__(self, folder, slurm):
        self.folder, self.slurm = folder, slurm
        self.daemon = PrivateDaemon(folder, slurm, budget={"holder_partition": "aside", "ramp_pct_per_min": 1e6})
        self.script = slurm.conf_path.with_name("job_submit.lua")

    def ctl(self, *arguments):
        return CliRunner().invoke(main, ["--config", str(self.daemon.config_path), *map(str, arguments)])

    def setup(self, *options):
        return self.ctl("setup", "slurm", "--plugin-prefix", self.folder / "usr", *options)

    def apply(self, *options):
        result = self.setup(*options, "--apply", "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    def files(self):
        return {path.name: path.read_bytes() for path in self.slurm.conf_path.parent.iterdir()}


@pytest.fixture(scope="module")
def shared_site():
    require(*PROGRAMS)
    with open_folder() as folder, PrivateSlurm(folder / "slurm", watts=None, plugin=False) as slurm:
        install = ["make", "-s", "-C", shim_sources(), "install", f"PREFIX={folder}/usr", f"BUILD={folder}/build"]
        subprocess.run(install, check=True)
        yield Site(folder, slurm)


@pytest.fixture
def site(shared_site):
    """Each test must leave Slurm's files as it found them."""
    before = shared_site.files()
    yield Site(shared_site.folder, shared_site.slurm)
    assert shared_site.files() == before


def test_enforcing_and_then_undoing_with_jobs_and_a_drain_in_place(site):
    slurm, before = site.slurm, site.files()
    options = ("--watts", "5kW", "--holder-node", "h1", "--idle-node-w", 100, "--rated-node-w", 500)
    assert "+Licenses=watts:5000" in site.setup(*options).stdout
    assert site.files() == before
    site.apply(*options)
    assert site.apply(*options)["steps"] == []
    with site.daemon as daemon:
        daemon.ctl("budget", "set", 1100)
        cut = admin_pb2.Window(start_s=time.time() + 3600, end_s=time.time() + 7200, watts=800)
        with contextlib.closing(AdminClient(Network(), daemon.state_dir / "admin.sock")) as client:
            client.call("ChangeBudget", admin_pb2.BudgetChange(add_windows=[cut]))
        assert "hpcpower" in slurm.run("scontrol", "show", "reservation").stdout
        running, waiting = slurm.sbatch("--exclusive", "--time=5"), slurm.sbatch("--exclusive", "--time=5")
        slurm.wait_for(lambda: slurm.show(waiting)["Reason"] == "Licenses")
        assert slurm.show(running)["Licenses"].startswith("watts:")
        assert "lower the budget first" in site.setup("--watts", 100).stderr
        site.apply("--undo")
        slurm.wait_for(lambda: slurm.show(waiting)["JobState"] == "RUNNING")
        assert "watts" not in slurm.run("squeue", "--all", "--Format=Licenses").stdout
        assert "hpcpower" not in slurm.run("scontrol", "show", "reservation").stdout
    slurm.restart_controller()
    assert slurm.show(running)["JobState"] == "RUNNING"
    assert "aside" not in slurm.run("sinfo", "--all").stdout
    slurm.cancel_all()


def test_a_script_that_the_site_has_since_made_its_own_stays_in_force(site):
    before = site.slurm.conf_path.read_bytes()
    site.apply()
    site.script.write_text(
        site.script.read_text().replace("    return", '    job_desc.comment = "ours"\n    return', 1)
    )
    site.apply("--undo")
    assert "hpcpower.chain" not in site.script.read_text()
    assert site.slurm.show(site.slurm.sbatch("--hold"))["Comment"] == "ours"
    site.slurm.conf_path.write_bytes(before)
    site.script.unlink()
    site.slurm.run("scontrol", "reconfigure")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--holder-node", "nowhere"), "Slurm has no node 'nowhere'"),
        (("--watts", "3000MW"), "from 1 to 2,147,483,647"),
        (("--plugin-prefix", "/nonexistent"), "install the hpcpower-slurm package"),
        (("--idle-node-w", 500, "--rated-node-w", 400), "idle_node_w must be below rated_node_w"),
        (("--name", "head"), "needs --listen"),
        (("--listen", "7461"), "10.0.0.1:7461"),
    ],
)
def test_what_would_break_slurm_or_the_daemon_is_refused(site, options, message):
    result = site.setup(*options, "--apply")
    assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_a_dormant_script_is_not_put_into_force(site):
    site.script.write_text("-- rules from years ago\n")
    assert "move it away" in site.setup("--apply").stderr
    site.script.unlink()


def test_the_certificates_work_and_stay(site):
    address = f"127.0.0.1:{free_ports('127.0.0.1', 1)[0]}"
    site.apply("--listen", address)
    made = (site.folder / "tls/server.pem").read_bytes()
    assert "PRIVATE" not in site.setup("--name", "another").stdout
    assert site.apply()["steps"] == []
    assert (site.folder / "tls/server.pem").read_bytes() == made
    assert (site.folder / "tls/ca.key").stat().st_mode & 0o077 == 0
    assert f'daemons = ["{address}"]' in (site.folder / "collector.toml").read_text()
    assert site.ctl("setup", "certificate", "user:ada", "--output", site.folder, "--apply").exit_code == 0
    with site.daemon.config_path.open("a") as config:
        config.write('auth = "certificates"\n')
    own = {"cert_file": site.folder / "user:ada.pem", "key_file": site.folder / "user:ada.key"}
    network = Network(address=address, auth="certificates", ca_file=site.folder / "ca.pem", **own)
    with site.daemon, contextlib.closing(AdminClient(network, None)) as client:
        assert client.call("Status", admin_pb2.StatusRequest()).daemon_running
    site.apply("--undo")
