"""A real four-node Slurm that lives in one scratch folder."""

import contextlib
import os
import pwd
import re
import secrets
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from hpcpower.domain.errors import InputError, UnavailableError
from hpcpower.sandbox import slurm_files, sources
from hpcpower.sandbox.energy import FakeMeter
from hpcpower.sandbox.processes import Children, find_loopback, free_ports, listens, missing_programs, search_path
from hpcpower.sandbox.slurm_files import HOLDER_NODE, NODE_GPUS, NODES, Site

T = TypeVar("T")

PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "setpriv")
ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd", "mariadb-install-db")
_MAX_FOLDER_LENGTH = 75  # a Unix socket's path has 107 bytes, and slurmstepd's are the longest here
_FREE_TEXT = "JobName|AdminComment|SystemComment|Comment|Command|WorkDir|StdErr|StdIn|StdOut"
_FIELD = re.compile(rf"(?<!\S)(?:({_FREE_TEXT})=(.*)|([A-Za-z][\w:/]*)=(\S*))")


class PrivateSlurm:
    """Partitions: `main` (the default) and `other` on n1-n4, and the hidden `holder` on a small node of its own.

    `licences` are further totals beside watts, `features` gives nodes theirs ({"n1": "cool,fast"}), and `settings` go
    to the plugin's chain{}. To act as another user, run as root in a folder that the user can reach.
    """

    def __init__(
        self,
        folder: Path,
        *,
        watts: int | None = 1000,
        accounting: bool = False,
        plugin: bool = True,
        cgroups: bool = False,
        energy: bool = False,
        licences: Mapping[str, int] | None = None,
        features: Mapping[str, str] | None = None,
        extra_conf: Sequence[str] = (),
        extra_files: Mapping[str, str] | None = None,
        site_lua: str = "",
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.folder = folder = folder.resolve()
        _check(folder, accounting=accounting, needs_root=cgroups or energy)
        self._loopback = find_loopback()
        controller, dbd, database, *nodes = free_ports(self._loopback.address, len(NODES) + 4)
        user = pwd.getpwuid(os.geteuid()).pw_name
        licences = {**({} if watts is None else {"watts": watts}), **(licences or {})}
        address = self._loopback.address
        self._site = Site(folder, "sandbox", user, address, controller, dbd, database, nodes, licences, features or {})
        self._conf = slurm_files.slurm_conf(
            self._site, accounting=accounting, plugin=plugin, cgroups=cgroups, energy=energy
        ) + "".join(f"{line}\n" for line in extra_conf)
        self._accounting, self._plugin, self._cgroups = accounting, plugin, cgroups
        self._site_lua, self._settings = site_lua, settings or {}
        self._extra_files = extra_files or {}
        self._meter = FakeMeter(folder / "energy") if energy else None

        self.conf_path = folder / "etc" / "slurm.conf"
        self.munge_socket = self._site.munge_socket
        self.submit_socket = folder / "run" / "submit.sock"
        self.policy_path = folder / "run" / "plugin.policy"
        self.module_folder = folder / "lib"
        self.work_folder = folder / "work"
        # Variables of a surrounding job or of the user's profile would change requests and output formats.
        foreign = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        self.env |= {"SLURM_CONF": str(self.conf_path), "PATH": search_path()}
        self._children = Children(folder / "spool", folder / "log", self.env)

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            # Only a job that ends in the usual way has its cgroups removed.
            if self._cgroups and self.controller_alive():
                self.cancel_all()
        finally:
            self._kill()

    def run(
        self, *argv: str | bytes, user: str | None = None, check: bool = True, stdin: str | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command against this cluster. With `check`, a failure raises UnavailableError."""
        become: list[str] = []
        if user is not None:
            account = pwd.getpwnam(user)
            become = ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
        command: list[str | bytes] = [*self._loopback.prefix, *become, *argv]
        done = subprocess.run(
            command,
            cwd=self.work_folder,
            env=self.env,
            input=stdin or "",
            capture_output=True,
            errors="replace",
            timeout=120,
            check=False,
        )
        if check and done.returncode:
            raise UnavailableError(f"{' '.join(map(os.fsdecode, argv))} failed: {done.stderr.strip()}")
        return done

    def sbatch(self, *options: str | bytes, script: str = "#!/bin/sh\nsleep 600\n", user: str | None = None) -> int:
        return int(self.run("sbatch", "--parsable", *options, stdin=script, user=user).stdout.split(";")[0])

    def show(self, job_id: int | str) -> dict[str, str]:
        """The fields of `scontrol show job`; of the first record, for an array or a heterogeneous job."""
        record = self.run("scontrol", "show", "job", str(job_id)).stdout.split("\n\nJobId=")[0]
        return {text_key or key: text.rstrip() or value for text_key, text, key, value in _FIELD.findall(record)}

    def wait_for(self, predicate: Callable[[], T | None], timeout_s: float = 30) -> T:
        """Returns the predicate's first true value."""
        deadline = time.monotonic() + timeout_s
        while not (value := predicate()):
            self._children.check()
            if time.monotonic() > deadline:
                raise UnavailableError(f"Waited {timeout_s:g} s in vain for Slurm; see {self.folder / 'log'}.")
            time.sleep(0.05)
        return value

    def cancel_all(self) -> None:
        def gone() -> bool:
            jobs = self.run("squeue", "--all", "--noheader", "--format=%F").stdout.split()
            if jobs:
                self.run("scancel", *set(jobs), check=False)
            return not jobs

        self.wait_for(gone)

    @property
    def controller_pid(self) -> int:
        return self._children.pid("slurmctld")

    def controller_alive(self) -> bool:
        return self._children.alive("slurmctld") and "is UP" in self.run("scontrol", "ping", check=False).stdout

    def controller_log(self) -> str:
        return self._children.log_path("slurmctld").read_text(errors="replace")

    def stop_controller(self) -> None:
        self._children.stop("slurmctld")

    def start_controller(self) -> None:
        self._start_slurm("slurmctld", "slurmctld", "-D")
        self.wait_for(lambda: listens(self._site.address, self._site.controller_port) and self.controller_alive())

    def restart_controller(self) -> None:
        self.stop_controller()
        self.start_controller()

    def set_node_power_w(self, power_w: float) -> None:
        if self._meter is None:
            raise InputError("This private Slurm has no energy counter; start it with energy=True.")
        self._meter.power_w = power_w

    def write_job_submit(self, site_lua: str = "", settings: Mapping[str, object] | None = None) -> None:
        """A running controller loads it at the next submission."""
        ours = {"socket": self.submit_socket, "policy": self.policy_path, "module_folder": self.module_folder}
        path = self.conf_path.with_name("job_submit.lua")
        # Slurm reloads it only if its time, in whole seconds, has advanced.
        changed_s = max(time.time(), path.stat().st_mtime + 1 if path.exists() else 0)
        path.write_text(slurm_files.job_submit_lua(site_lua, sources.lua_script(), {**ours, **(settings or {})}))
        os.utime(path, (changed_s, changed_s))

    def _start(self) -> None:
        self._write_files()
        self._start_munge()
        if self._accounting:
            self._start_accounting()
        if self._meter:
            self._meter.start()
        self.start_controller()
        if self._plugin:  # for the Lua that this Slurm was built with
            sources.build_shim(self.module_folder, self.wait_for(self._lua_version))
        nodes = (*NODES, HOLDER_NODE)
        for node in nodes:
            self._start_slurm(node, *(self._meter.prefix if self._meter else ()), "slurmd", "-D", "-N", node)
        idle = ("sinfo", "--all", "--Node", "--noheader", "--responding", "--format=%N %t")
        self.wait_for(lambda: {f"{node} idle" for node in nodes} <= set(self.run(*idle).stdout.splitlines()))

    def _lua_version(self) -> str:
        said = re.search(r"the sandbox runs Lua (\d\.\d)", self.controller_log())
        return said[1] if said else ""

    def _write_files(self) -> None:
        for name in ("", "etc", "run", "log", "state", "work", "spool"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
            (self.folder / name).chmod(0o1777 if name == "work" else 0o755)
        cgroup = "CgroupPlugin=cgroup/v1\nConstrainCores=yes\n" if self._cgroups else "CgroupPlugin=autodetect\n"
        files = {"slurm.conf": self._conf, "gres.conf": slurm_files.gres_conf(self._site), "cgroup.conf": cgroup}
        for name, text in {**files, **self._extra_files}.items():
            self.conf_path.with_name(name).write_text(text)
            self.conf_path.with_name(name).chmod(0o644)
        # Any character device passes for a GPU, and links to one need no root.
        for index, device in enumerate(("/dev/zero", "/dev/full")[:NODE_GPUS]):
            (self.folder / "run" / f"gpu{index}").symlink_to(device)
        if self._plugin:
            self.write_job_submit(self._site_lua, self._settings)

    def _start_munge(self) -> None:
        key = self.folder / "etc" / "munge.key"
        self.run("mungekey", "--create", f"--keyfile={key}")
        files = [f"--{kind}-file={self.folder}/run/munge.{kind}" for kind in ("pid", "seed")]
        # --force: munged objects to a socket below a private or world-writable folder.
        argv = ["munged", "--foreground", "--force", f"--key-file={key}", f"--socket={self.munge_socket}", *files]
        self._children.start("munged", argv)
        self.wait_for(self.munge_socket.exists)

    def _start_accounting(self) -> None:
        site, password = self._site, secrets.token_hex(16)
        data = self.folder / "database"
        data.mkdir(mode=0o700)
        options = ["--no-defaults", f"--datadir={data}", f"--user={site.user}", "--innodb-log-file-size=8M"]
        options += [f"--tmpdir={data}", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync", "--skip-name-resolve"]
        self.run("mariadb-install-db", *options, "--skip-test-db")
        grants = data / "grants.sql"
        grants.write_text(f"GRANT ALL ON slurm_acct_db.* TO 'slurm'@'127.%' IDENTIFIED BY '{password}';\n")
        options += [f"--socket={data}/sock", f"--bind-address={site.address}", f"--port={site.database_port}"]
        self._children.start("mariadbd", ["mariadbd", *options, f"--init-file={grants}"])
        self.wait_for(lambda: "ready for connections" in self._children.log_path("mariadbd").read_text())
        conf = self.conf_path.with_stem("slurmdbd")
        conf.touch(mode=0o600)
        conf.write_text(slurm_files.slurmdbd_conf(site, password))
        self._start_slurm("slurmdbd", "slurmdbd", "-D")
        self.wait_for(lambda: listens(site.address, site.dbd_port), 60)

    def _start_slurm(self, name: str, *argv: str) -> None:
        self._children.start(name, [*self._loopback.prefix, *argv])

    def _kill(self) -> None:
        self._children.kill_all()
        if self._meter:
            self._meter.stop()
        if self._cgroups:
            for node in (*NODES, HOLDER_NODE):
                for group in Path("/sys/fs/cgroup").glob(f"*/slurm_{node}"):
                    for path, _, _ in os.walk(group, topdown=False):
                        with contextlib.suppress(OSError):  # still in use by another private Slurm
                            Path(path).rmdir()


def _check(folder: Path, *, accounting: bool, needs_root: bool) -> None:
    if missing := missing_programs(*PROGRAMS, *(ACCOUNTING_PROGRAMS if accounting else ())):
        packages = "slurm-wlm and munge" + (", with slurmdbd and mariadb-server" if accounting else "")
        raise UnavailableError(f"A private Slurm needs {', '.join(missing)}. On Debian, install {packages}.")
    if needs_root and os.geteuid() != 0:
        raise InputError("A private Slurm with cgroups or an energy counter needs root.")
    if len(str(folder)) > _MAX_FOLDER_LENGTH or not re.fullmatch(r"[\w./+-]+", str(folder), re.ASCII):
        raise InputError(
            f"Slurm cannot run in {folder}: choose a path of at most {_MAX_FOLDER_LENGTH} letters, digits and ./_+-"
        )
    if (folder / "etc").exists():
        raise InputError(f"{folder} has been used before; choose an empty folder.")
