"""This machine booted again under systemd, on a throwaway overlay and with no network."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil

from support.collector import eventually

PROGRAMS = ("systemd-nspawn", "unshare", "nsenter", "setpriv")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"

# None of the machine's own services starts, and its MUNGE key is not used.
_BOOT = """
set -e
folder=$1 name=$2
shift 2
for group; do echo $$ >"$group/cgroup.procs"; done
mount -t tmpfs none /run
mount -t overlay none -o "lowerdir=/,upperdir=$folder/upper,workdir=$folder/work" "$folder/root"
cd "$folder/root"
rm -rf etc/systemd/system/*.wants etc/munge/munge.key etc/slurm/* usr/sbin/policy-rc.d
echo "127.0.0.1 localhost $name" >etc/hosts
echo "$name" >etc/hostname
exec systemd-nspawn --directory=. --machine="$name" --bind-ro="$folder/shared:/mnt" --private-network --boot \
    --register=no --keep-unit --link-journal=no --resolv-conf=off --timezone=off --console=pipe \
    --kill-signal=SIGKILL systemd.unit=basic.target
"""


class Container:
    def __init__(self, init_pid):
        self._init_pid = init_pid

    def run(self, script, check=True, stdin=""):
        """Runs in /mnt, and returns standard output."""
        enter = ["nsenter", f"--target={self._init_pid}", "--mount", "--uts", "--ipc", "--net", "--pid", "--root"]
        done = subprocess.run(
            [*enter, "bash", "-ec", f"cd /mnt\n{script}"],
            env={"PATH": PATH, "LANG": "C.UTF-8", "DEBIAN_FRONTEND": "noninteractive"},
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), f"{script}\n{done.stdout}\n{done.stderr}\n{self.journal()}"
        return done.stdout

    def write(self, path, text):
        self.run(f"mkdir -p {Path(path).parent}; cat >{path}", stdin=text)

    def journal(self):
        return self.run("journalctl --no-pager --lines=60", check=False)


@contextlib.contextmanager
def booted(folder, shared, hostname):
    """`shared` is a folder that it can read as /mnt."""
    for name in ("upper", "work", "root"):
        (folder / name).mkdir(mode=0o755)
    (folder / "shared").symlink_to(shared)
    cgroups = Path("/sys/fs/cgroup")
    trees = [tree for tree in (cgroups, cgroups / "unified", cgroups / "systemd") if (tree / "cgroup.procs").exists()]
    groups = [tree / f"hpcpower-test-{os.getpid()}" for tree in trees]
    for group in groups:
        group.mkdir()
    log = folder / "console.log"
    argv = ["setpriv", "--pdeathsig", "TERM", "unshare", "--mount", "sh", "-c", _BOOT, "sh", folder, hostname, *groups]
    with log.open("w") as console:
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=console, stderr=console)

    def init():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(psutil.NoSuchProcess):
            return next((each for each in psutil.Process(process.pid).children() if each.name() == "systemd"), None)

    try:
        container = Container(eventually(init).pid)
        eventually(lambda: container.run("systemctl is-active basic.target", check=False).strip() == "active")
        yield container
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()
        for group in groups:
            for path, _, _ in os.walk(group, topdown=False):
                Path(path).rmdir()
