"""A real one-node OpenPBS, in namespaces of its own. HPCPOWER_TEST_PBS names the installation (its PBS_EXEC)."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from hpcpower.sandbox import sources

HOST = "pbs1"
NODE_CPUS = 32
USER = "daemon"  # PBS runs no job for root
# PBS wants its configuration in /etc and an address outside 127/8. The network has no way out.
_START = """
mount -t overlay overlay -o lowerdir=/etc,upperdir="$1/etc",workdir="$1/etc.work" /etc
mount -t tmpfs tmpfs /var/tmp
[ ! -d /run/postgresql ] || mount -t tmpfs tmpfs /run/postgresql
hostname pbs1
ip link set lo up
ip address add 192.0.2.1/32 dev lo
. /etc/pbs.conf
# Without sameconf, this would add a service to the host.
"$PBS_EXEC/libexec/pbs_postinstall" server any "$PBS_EXEC" "$PBS_HOME" postgres sameconf
"$PBS_EXEC/libexec/pbs_habitat"
for daemon in comm mom sched server; do "$PBS_EXEC/sbin/pbs_$daemon"; done
touch "$1/started"
while sleep 3600; do :; done
"""


def installation():
    found = os.environ.get("HPCPOWER_TEST_PBS") or (shutil.which("qmgr") and Path(shutil.which("qmgr")).parents[1])
    if not found or not Path(found, "sbin", "pbs_server").exists():
        pytest.skip("needs OpenPBS: put it on PATH, or name its folder in HPCPOWER_TEST_PBS")
    if os.geteuid() != 0:
        pytest.skip("a private OpenPBS needs root")
    return Path(found)


class PrivatePbs:
    """`conf_path` serves programs outside the namespaces: its commands step inside."""

    def __init__(self, folder, init_pid, installed):
        self.folder, self.home, self.conf_path = folder, folder / "home", folder / "pbs.conf"
        self.installed = installed
        self.inside = ["nsenter", f"--target={init_pid}", "--mount", "--net", "--uts", "--pid"]
        self.env = {"PATH": f"{installed}/bin:{installed}/sbin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
        (folder / "bin").mkdir()
        for name in ("qstat", "qmgr", "qalter", "pbsnodes"):
            # In a session of its own, since nsenter does not always wake when its caller's group has been stopped.
            command = shlex.join(
                ["setsid", "--wait", *self.inside, "env", "-u", "PBS_CONF_FILE", f"{installed}/bin/{name}"]
            )
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        self.conf_path.write_text(f"PBS_SERVER={HOST}\nPBS_EXEC={folder}\nPBS_HOME={self.home}\n")

    def command(self, *argv, user=None):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"] if user else []
        return [*self.inside, *become, "env", f"--chdir={self.folder}/work", *map(str, argv)]

    def run(self, *argv, user=None, check=True, stdin=""):
        done = subprocess.run(
            self.command(*argv, user=user), env=self.env, input=stdin, capture_output=True, text=True, timeout=120
        )
        assert not (check and done.returncode), f"{argv}: {done.stderr}{done.stdout}"
        return done

    def qmgr(self, *lines):
        return self.run("qmgr", "-a", stdin="".join(f"{line}\n" for line in lines)).stdout

    def qsub(self, *options, seconds=600):
        quiet = ("-o", "/dev/null", "-e", "/dev/null", "-k", "oed")
        return self.run("qsub", "-f", *quiet, *options, "--", "/bin/sleep", seconds, user=USER).stdout.strip()

    def show(self, job_id):
        """Empty once the job has gone."""
        lines = self.run("qstat", "-fw", job_id, check=False).stdout.splitlines()
        return dict(line.strip().split(" = ", 1) for line in lines if " = " in line)

    def wait_for(self, predicate, timeout_s=45):
        deadline_s = time.monotonic() + timeout_s
        while not (value := predicate()):
            assert time.monotonic() < deadline_s, f"waited {timeout_s} s in vain"
            time.sleep(0.1)
        return value

    def cancel_all(self):
        def gone():
            if jobs := self.run("qselect").stdout.split():
                self.run("qdel", "-Wforce", *jobs, check=False)
            return not jobs

        self.wait_for(gone)

    def add_hook(self, name, script, events, settings=None, options=""):
        self.qmgr(
            f'create hook {name} event="{events}"{options}', f"import hook {name} application/x-python default {script}"
        )
        if settings is not None:
            (path := self.folder / f"{name}.json").write_text(json.dumps(settings, default=str))
            self.qmgr(f"import hook {name} application/x-config default {path}")

    def add_resources(self):
        """The administrator's steps in docs/pbs.md."""
        self.qmgr((sources.pbs_hooks() / "resources.qmgr").read_text())
        path = self.home / "sched_priv" / "sched_config"
        path.write_text(path.read_text().replace('\nresources: "', '\nresources: "watts, '))
        self.signal("sched_priv/sched.lock", "HUP")

    def signal(self, lock, signal):
        self.run("sh", "-c", f"kill -{signal} $(head -1 {self.home / lock})")

    def restart_server(self):
        lock = self.home / "server_priv" / "server.lock"
        pid = lock.read_text().split()[0]
        self.run("qterm", "-t", "quick")
        self.wait_for(lambda: self.run("kill", "-0", pid, check=False).returncode)
        self.run("sh", "-c", "pbs_server > /dev/null 2>&1")
        self.wait_for(lambda: "state = free" in self.run("pbsnodes", "-a", check=False).stdout)

    def server_log(self):
        return "".join(path.read_text(errors="replace") for path in sorted((self.home / "server_logs").iterdir()))


@contextlib.contextmanager
def running_pbs():
    installed = installation()
    # PBS refuses a home below a folder that anyone may write.
    with tempfile.TemporaryDirectory(prefix="hpcpower-", dir="/run") as name:
        folder = Path(name)
        folder.chmod(0o755)
        for part in ("etc", "etc.work", "work"):
            (folder / part).mkdir()
        (folder / "work").chmod(0o1777)
        (folder / "etc" / "hosts").write_text(f"127.0.0.1 localhost\n192.0.2.1 {HOST}\n")
        starts = "".join(f"PBS_START_{daemon}=1\n" for daemon in ("SERVER", "SCHED", "COMM", "MOM"))
        (folder / "etc" / "pbs.conf").write_text(
            f"PBS_SERVER={HOST}\nPBS_EXEC={installed}\nPBS_HOME={folder}/home\nPBS_SCP=/bin/false\n{starts}"
        )
        accounts = [line.split(":") for line in Path("/etc/passwd").read_text().splitlines()]
        accounts = [[*each[:5], f"{folder}/work", "/bin/sh"] if each[0] == USER else each for each in accounts]
        (folder / "etc" / "passwd").write_text("".join(":".join(each) + "\n" for each in accounts))
        # Every process inside ends with the first one.
        unshare = ["unshare", "--mount", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        with (folder / "start.log").open("w") as log:
            outer = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *unshare, "bash", "-ec", _START, "bash", folder],
                env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        inside = []
        try:
            while not (folder / "started").exists():
                assert outer.poll() is None, (folder / "start.log").read_text()
                time.sleep(0.2)
            inside = psutil.Process(outer.pid).children()
            pbs = PrivatePbs(folder, inside[0].pid, installed)
            pbs.wait_for(lambda: "state = free" in pbs.run("pbsnodes", "-a", check=False).stdout)
            pbs.qmgr(f"set node {HOST} resources_available.ncpus={NODE_CPUS}", "set server scheduling=true")
            pbs.add_resources()
            yield pbs
        finally:
            for process in inside:
                process.kill()
            if not inside:
                outer.kill()
            outer.wait()
