"""Child processes that listen on loopback alone and end with their owner."""

import contextlib
import ipaddress
import os
import random
import shutil
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from hpcpower.domain.errors import UnavailableError


def search_path() -> str:
    """An ordinary user's PATH lacks the folders that daemons live in."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def missing_programs(*programs: str) -> list[str]:
    return [program for program in programs if not shutil.which(program, path=search_path())]


class Loopback(NamedTuple):
    address: str
    prefix: tuple[str, ...]  # goes before every Slurm command


def find_loopback() -> Loopback:
    """With NoInAddrAny, Slurm listens on the address of the host's name, whatever else it is told."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        addresses = {str(found[4][0]) for found in socket.getaddrinfo(name, None, socket.AF_INET)}
        if len(addresses) == 1 and ipaddress.ip_address(address := addresses.pop()).is_loopback:
            return Loopback(address, ())
    as_user = () if os.geteuid() == 0 else ("--map-current-user", "--keep-caps")
    prefix = ("unshare", *as_user, "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh")
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
        raise UnavailableError(
            f"A private Slurm would listen beyond loopback, because the host name {name!r} does not resolve to "
            "127.x.x.x, and namespaces are not allowed here. Map the name to 127.0.0.1 in /etc/hosts, or start the "
            "container with --hostname localhost."
        )
    return Loopback("127.0.0.1", prefix)


def free_ports(address: str, count: int) -> list[int]:
    """Below the ephemeral range, so that no outgoing connection takes one before its daemon starts."""
    ports: list[int] = []
    for port in random.SystemRandom().sample(range(10000, 32000), 200):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((address, port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise UnavailableError(f"Cannot find {count} free ports on {address}.")


def listens(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


class Children:
    """Named daemons in the foreground, each with its output in `logs`/NAME.log."""

    def __init__(self, home: Path, logs: Path, env: Mapping[str, str]) -> None:
        self._home = home
        self._logs = logs
        self._env = env
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, argv: Sequence[str]) -> None:
        with self.log_path(name).open("ab") as log:
            self._running[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig", "TERM", *argv],
                cwd=self._home,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must reach the owner alone, which cancels the jobs first
            )

    def log_path(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def pid(self, name: str) -> int:
        return self._running[name].pid

    def alive(self, name: str) -> bool:
        return name in self._running and self._running[name].poll() is None

    def check(self) -> None:
        for name in self._running:
            if not self.alive(name):
                tail = "\n".join(self.log_path(name).read_text(errors="replace").splitlines()[-10:])
                raise UnavailableError(f"The private {name} has stopped. Its last words:\n{tail}")

    def stop(self, name: str) -> None:
        """Gracefully, so that it saves its state."""
        child = self._running.pop(name)
        child.terminate()
        try:
            child.wait(15)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()

    def kill_all(self) -> None:
        for child in self._running.values():
            child.send_signal(signal.SIGSTOP)  # so that none forks while its offspring is listed
        offspring = self._offspring()
        for process in offspring:
            with contextlib.suppress(psutil.Error):
                process.kill()
        while self._running:
            _, child = self._running.popitem()
            child.kill()
            child.wait()

    def _offspring(self) -> set[psutil.Process]:
        """slurmstepd detaches from slurmd, but keeps the working folder that only these daemons were given."""
        pids = {child.pid for child in self._running.values() if child.returncode is None}
        found: set[psutil.Process] = set()
        for process in psutil.process_iter(["name", "cwd"]):
            detached = process.info["name"] == "slurmstepd" and process.info["cwd"] == str(self._home)
            if detached or process.pid in pids:
                with contextlib.suppress(psutil.Error):
                    found.update([process, *process.children(recursive=True)])
        return found
