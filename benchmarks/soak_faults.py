"""What goes wrong during the soak. Each fault lasts as long as its context, and is then put right."""

import contextlib
import errno
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import psutil
from soak_site import Site

Fault = Callable[[Site, random.Random], AbstractContextManager[None]]


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children()]


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def _frozen(pid: int) -> Iterator[None]:
    processes = _family(pid)
    _signal(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(processes, signal.SIGCONT)


@contextlib.contextmanager
def kill_daemon(site: Site, rng: random.Random) -> Iterator[None]:
    site.daemon.stop(number=signal.SIGKILL)
    yield
    site.daemon.start()


@contextlib.contextmanager
def damage_models(site: Site, rng: random.Random) -> Iterator[None]:
    """With a restart, since the daemon reads them only then."""
    with kill_daemon(site, rng):
        for path in site.daemon.state_dir.glob("*.model*"):
            data = path.read_bytes()
            at = rng.randrange(len(data) + 1)
            path.write_bytes(data[:at] + rng.choice((b"", rng.randbytes(64) + data[at + 64 :])))
        yield


@contextlib.contextmanager
def kill_collector(site: Site, rng: random.Random) -> Iterator[None]:
    """One that has caps in force, if any has."""
    name = rng.choice([name for name, node in site.nodes.items() if node.capped] or list(site.nodes))
    site.collectors[name].kill()
    site.collectors[name].wait()
    yield
    site.start_node(name)


@contextlib.contextmanager
def kill_slurmctld(site: Site, rng: random.Random) -> Iterator[None]:
    _signal(_family(site.slurm.controller_pid), signal.SIGKILL)
    site.slurm.stop_controller()
    yield
    site.slurm.start_controller()


@contextlib.contextmanager
def kill_database(site: Site, rng: random.Random) -> Iterator[None]:
    with _frozen(site.postgres.pid):
        _signal(_family(site.postgres.pid), signal.SIGKILL)
    site.postgres.stop()
    yield
    site.postgres.start()


@contextlib.contextmanager
def fill_disk(site: Site, rng: random.Random) -> Iterator[None]:
    filler = site.disk / "filler"
    with filler.open("wb", buffering=0) as file:
        try:
            while file.write(bytes(2**20)):
                pass
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    yield
    filler.unlink()
    if site.postgres and not site.postgres.alive:  # it stops when it cannot write its log
        site.postgres.start()


@contextlib.contextmanager
def step_clock(site: Site, rng: random.Random) -> Iterator[None]:
    """Twice: away, and back."""
    host = rng.choice(("controller", rng.choice(list(site.nodes))))
    site.step_clock(host, rng.choice((-300, 300, -3600, 3600)))
    yield
    site.step_clock(host, 0)


FAULTS: dict[str, Fault] = {
    "kill daemon": kill_daemon,
    "freeze daemon": lambda site, _: _frozen(site.daemon.pid),
    "damage models": damage_models,
    "kill collector": kill_collector,
    "freeze collector": lambda site, rng: _frozen(rng.choice(list(site.collectors.values())).pid),
    "kill slurmctld": kill_slurmctld,
    "freeze slurmctld": lambda site, _: _frozen(site.slurm.controller_pid),
    "kill database": kill_database,
    "freeze database": lambda site, _: _frozen(site.postgres.pid),
    "fill disk": fill_disk,
    "step clock": step_clock,
}
# These would hide a leak.
RESTARTS = ("kill daemon", "damage models", "kill slurmctld")
