"""setup and doctor on a real OpenPBS. They run in its namespaces, since setup signals pbs_sched by its pid."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hpcpower.app.setup.pbs import with_resources, without_resources
from support.pbs_server import running_pbs
from support.services import open_folder

UNIT = Path(__file__).parents[2] / "systemd/hpcpowerd.service"


def test_sched_config_is_restored_exactly():
    before = '#resources: "old"\nresources: "ncpus,mem, megawatts" # counted\nbackfill: true ALL'
    after = with_resources(before, ["watts", "watts_a"])
    assert '\nresources: "ncpus,mem, megawatts, watts, watts_a" # counted\n' in after
    assert with_resources(after, ["watts"]) == after
    assert without_resources(after) == before


@pytest.mark.pbs
def test_setting_up_checking_and_undoing():
    with running_pbs() as pbs, open_folder() as folder:
        config, sched_config = folder / "hpcpower.toml", pbs.home / "sched_priv/sched_config"
        config.write_text(f'state_dir = "{folder}/state"\n[scheduler]\npoll_interval_s = 0.5\n')
        sched_config.write_text(sched_config.read_text().replace("watts, ", ""))
        pbs.qmgr(*(f"delete resource {name}" for name in re.findall(r"Resource (\S+)", pbs.qmgr("list resource"))))
        pbs.signal("sched_priv/sched.lock", "HUP")

        def state():
            return sched_config.read_text(), pbs.qmgr("print hook", "print server")

        def ctl(*arguments):
            done = pbs.run(sys.executable, "-m", "hpcpower.cli", "--config", config, *arguments, "--json", check=False)
            assert done.stdout, done.stderr
            return json.loads(done.stdout)

        def faults():
            return " ".join(each["message"] for each in ctl("doctor")["findings"] if each["level"] == "fault")

        before, options = state(), ("--idle-node-w", 100, "--rated-node-w", 500, "--listen", "127.0.0.1:7461")
        assert ctl("setup", "pbs", *options)["steps"]
        assert state() == before
        ctl("setup", "pbs", *options, "--apply")
        assert ctl("setup", "pbs", *options)["steps"] == []

        # With no more privilege than its unit gives it. It ends with the namespaces.
        granted = re.search("CapabilityBoundingSet=(.*)", UNIT.read_text())[1].lower().replace("cap_", "+").split()
        limited = ("setpriv", "--no-new-privs", f"--bounding-set=-all,{','.join(granted)}")
        command = pbs.command(*limited, sys.executable, "-m", "hpcpower.service.main", "--config", config)
        subprocess.Popen(command, env=pbs.env)
        pbs.wait_for(lambda: (folder / "state/admin.sock").exists() and ctl("status")["polled_s"])
        ctl("budget", "set", 200, "--mode", "enforce")
        job = pbs.qsub("-l", "select=1:ncpus=32")
        pbs.wait_for(lambda: "resource: watts" in pbs.show(job).get("comment", ""))
        assert pbs.show(job)["job_state"] == "Q"
        assert faults() == "not running, so no measured watts are given back"

        pbs.qmgr("set hook hpcpower enabled=false", "set hook hpcpower event -= runjob")
        listed = sched_config.read_text()
        sched_config.write_text(before[0])
        found = faults()
        sched_config.write_text(listed)
        assert all(fault in found for fault in ("hpcpower is disabled", "lacks runjob", "has no watts"))

        notes = " ".join(ctl("setup", "pbs", "--undo", "--apply")["notes"])
        assert "delete resource watts" in notes
        pbs.wait_for(lambda: pbs.show(job)["job_state"] == "R")
        pbs.cancel_all()
        pbs.qmgr(*re.findall(r"qmgr -c '(.*?)'", notes))
        assert state() == before
