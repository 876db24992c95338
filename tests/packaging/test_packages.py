"""Builds the packages, or takes those in $HPCPOWER_PACKAGES, and follows docs/install.md on a booted Debian."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hpcpower.cli.main import main as hpcpowerctl
from support import container
from support.collector import eventually
from support.services import require, require_root

pytestmark = [pytest.mark.packages, pytest.mark.timeout(900)]

REPO = Path(__file__).parents[2]
SLURM_CONF = """\
ClusterName=site
SlurmctldHost=cn1
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmctldPidFile=/run/slurmctld.pid
SlurmdSpoolDir=/var/spool/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
JobSubmitPlugins=lua
licenses=matlab:2  # two seats
Include scheduling.conf
NodeName=cn1,cn2,login1 NodeHostname=localhost Port=[7001-7003] CPUs=4 RealMemory=1000
PartitionName=main Nodes=cn1,cn2 Default=YES MaxTime=1-0
"""
SITE_RULES = """\
function slurm_job_submit(job_desc, part_list, submit_uid)
    if job_desc.name == "forbidden" then return slurm.ERROR end
    job_desc.comment = "seen by the site"
    return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
    return slurm.SUCCESS
end

return slurm.SUCCESS
"""
SLURM_STATE = """
find /etc/slurm -type f -printf '%p %u %g %m\\n' -exec cat {} +
scontrol show config | grep -E '^(JobSubmitPlugins|SchedulerParameters)'
scontrol show licenses; scontrol -a show partition; scontrol show reservation
"""
START_SLURM = """
ip address add 127.0.0.2/8 dev lo  # or no name resolves
echo 'APT::Get::Assume-Yes "true";' >/etc/apt/apt.conf.d/yes
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/quick
rm -rf /var/lib/man-db/auto-update /var/lib/slurm/slurmctld/*
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
runuser -u munge -- mungekey
systemctl start munge slurmctld
for node in cn1 cn2 login1; do systemd-run --unit=slurmd-$node slurmd -D -N $node; done
"""
STAND_IN_METER = """
meter=/srv/sys/class/hwmon/hwmon0/device
mkdir -p $meter; echo power_meter >$meter/name; echo 200000000 >$meter/power1_average
printf 'sysfs_root = "/srv/sys"\\ninterval_s = 1\\nreport_s = 1\\n' >>/etc/hpcpower/collector.toml
"""


def guide(heading):
    """The commands under a heading."""
    section = (REPO / "docs/install.md").read_text().partition(f"\n## {heading}")[2].partition("\n## ")[0]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert blocks
    return blocks


def output(*argv):
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    require("dpkg-deb", "rpmbuild", "rpm", "lintian")
    if built := os.environ.get("HPCPOWER_PACKAGES"):
        return Path(built).resolve()
    folder = tmp_path_factory.mktemp("packages")
    output(sys.executable, REPO / "packaging/build.py", "--quick", "--output", folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def lintian(packages):
    """It takes a minute, so it runs beside the other tests."""
    argv = ["lintian", "--allow-root", "--fail-on=error", *sorted(packages.glob("*.deb"))]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        yield process
        process.terminate()


@pytest.fixture
def host(packages, tmp_path):
    require(*container.PROGRAMS, "slurmctld", "slurmd", "munged", "man")
    require_root()
    with container.booted(tmp_path, packages, "cn1") as booted:
        booted.write("/etc/slurm/slurm.conf", SLURM_CONF)
        booted.write("/etc/slurm/scheduling.conf", "SchedulerParameters=sched_interval=1,batch_sched_delay=0\n")
        booted.write("/etc/slurm/job_submit.lua", SITE_RULES)
        booted.run(START_SLURM)
        eventually(lambda: booted.run("sinfo -h -o '%D %t'", check=False).strip() == "2 idle")
        yield booted


def submit(host, options=""):
    script = f"cd /tmp; runuser -u nobody -- sbatch --parsable --exclusive {options} --wrap 'sleep 900'"
    return host.run(script, check=False).strip()


def show(host, job_id):
    return host.run(f"scontrol show job {job_id}")


def node(host, name):
    return next(each for each in json.loads(host.run("hpcpowerctl nodes --json"))["nodes"] if each["name"] == name)


def check_manuals_and_units(host):
    manual = host.run("MANWIDTH=200 man hpcpowerctl hpcpowerd hpcpower-collector")
    assert all(f"hpcpowerctl {name} " in manual for name in hpcpowerctl.list_commands(None))
    assert "--holder-node" in manual
    complete = """
        source /usr/share/bash-completion/completions/hpcpowerctl
        source /usr/share/bash-completion/completions/hpcpower-collector
        COMP_WORDS=(hpcpowerctl budget sh) COMP_CWORD=2; _hpcpowerctl_completion hpcpowerctl; echo $COMPREPLY
        _hpcpower_collector hpcpower-collector pro; echo $COMPREPLY
    """
    assert host.run(complete).split() == ["show", "probe"]
    assert host.run("systemd-analyze verify /lib/systemd/system/hpcpower*.service 2>&1") == ""


def test_the_guide_from_installation_to_removal(host):
    as_it_was = host.run(SLURM_STATE)
    host.run(*guide("1."))
    shown, applied = guide("2.")[0].splitlines()
    assert "+licenses=matlab:2,watts:400000  # two seats" in host.run(shown)
    assert host.run(SLURM_STATE) == as_it_was
    host.run(applied)
    assert "nothing to change" in host.run(applied)
    eventually(lambda: re.search(r"AdminComment=hpcpower\[", show(host, submit(host, "--hold"))))
    assert not submit(host, "--job-name=forbidden")

    host.run(STAND_IN_METER)
    host.run(*guide("3."))
    eventually(lambda: node(host, "cn1")["power_w"] == pytest.approx(200))
    check_manuals_and_units(host)
    assert re.search(r"ok +test job", host.run(*guide("4.")))

    # Both nodes idle take 400 W, which leaves room for one job.
    host.run("hpcpowerctl budget set 1500")
    first = submit(host, "--licenses=matlab --nodelist=cn2")
    eventually(lambda: "JobState=RUNNING" in show(host, first))
    second = submit(host)
    eventually(lambda: "Reason=Licenses" in show(host, second))
    assert re.search(r"Licenses=matlab(:1)?,watts:\d+ .*Comment=seen by the site", show(host, first), re.DOTALL)

    processes = "systemctl show --value -p MainPID slurmctld hpcpower-collector hpcpowerd"
    *others, daemon = host.run(processes).split()
    host.run(*guide("Upgrade"))
    *others_now, daemon_now = host.run(processes).split()
    assert others_now == others
    assert daemon_now not in (daemon, "0")
    eventually(lambda: re.search(r"watts:\d+.*AdminComment=hpcpower\[", show(host, submit(host, "-H")), re.DOTALL))
    eventually(lambda: not node(host, "cn1")["stale"])
    assert "JobState=PENDING" in show(host, second)
    host.run("systemctl stop hpcpowerd; systemctl is-active hpcpower-watchdog; systemctl start hpcpowerd")
    assert not re.search("Traceback|Permission denied|Read-only", host.run("journalctl -u 'hpcpower*'"))

    for commands in guide("Remove"):
        host.run(commands)
    eventually(lambda: "JobState=RUNNING" in show(host, second))
    assert "JobState=RUNNING" in show(host, first)
    assert not re.search("watts|hpcpower", host.run("squeue --all -O Name:40,Licenses:80"))
    host.run("scancel --user=nobody; systemctl restart slurmctld")
    eventually(lambda: host.run(SLURM_STATE, check=False) == as_it_was)
    assert re.search(r"^ +Comment=seen by the site", after := show(host, submit(host)), re.MULTILINE)
    assert "hpcpower" not in after
    left = "find /etc /run /usr/bin /usr/lib /usr/share /var/lib -maxdepth 4 -name '*hpcpower*' -prune"
    assert host.run(left).split() == ["/var/lib/hpcpower"]


def test_rpms_have_the_programs_and_ask_for_no_python_library(packages):
    def query(name, *options):
        return output("rpm", "--query", "--package", *options, next(packages.glob(f"{name}-[0-9]*.rpm")))

    files = query("hpcpower", "--list").split()
    assert {"/usr/bin/hpcpowerd", "/usr/lib/systemd/system/hpcpower-watchdog.service"} <= set(files)
    needs = [line for line in query("hpcpower", "--requires").splitlines() if "python" in line]
    assert needs == [f"/usr/bin/python3.{sys.version_info.minor}"]
    collector = query("hpcpower-collector", "--list")
    assert "/usr/bin/hpcpower-collector\n" in collector
    assert not re.search("/(numpy|pandas|sklearn|xgboost|torch)/", collector)
    assert "libnghttp2.so" in query("hpcpower-slurm", "--requires")


def test_lintian_reports_no_error(lintian):
    said, _ = lintian.communicate()
    assert lintian.returncode == 0, said
