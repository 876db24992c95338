"""Where hpcpowerctl's questions go: to the daemon if one owns the store, else to the store itself."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from google.protobuf.message import Message

from hpcpower.app.caller import local_caller
from hpcpower.app.config import DEFAULT_STATE_DIR, Config
from hpcpower.app.messages import as_dict, job_message
from hpcpower.app.use_cases import perform
from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.job import Job
from hpcpower.store.folder import StateFolder
from hpcpower_proto.v1 import admin_pb2 as pb

if TYPE_CHECKING:
    from hpcpower.app.core import Core

# Commands on a store without a daemon take turns.
TURN_WAIT_S = 60


class Session(Protocol):
    def call(self, method: str, request: Message) -> dict[str, Any]: ...

    def add_jobs(self, jobs: Sequence[Job]) -> int:
        """Returns how many were new."""


class _Local:
    def __init__(self, core: "Core") -> None:
        self._core = core

    def call(self, method: str, request: Message) -> dict[str, Any]:
        return as_dict(perform(self._core, method, request, local_caller()))

    def add_jobs(self, jobs: Sequence[Job]) -> int:
        return len(self._core.store.jobs.add_finished(jobs))


class _Remote:
    def __init__(self, config: Config, socket: Path | None) -> None:
        from hpcpower.app.client import AdminClient

        self.client = AdminClient(config.network, socket)

    def call(self, method: str, request: Message) -> dict[str, Any]:
        return as_dict(self.client.call(method, request))

    def add_jobs(self, jobs: Sequence[Job]) -> int:
        return int(self.call("Import", pb.ImportRequest(jobs=map(job_message, jobs)))["imported"])


@contextlib.contextmanager
def open_session(config: Config, *, create: bool = False) -> Iterator[Session]:
    """`create` makes the system's state directory if it is missing; one that the caller named is always made."""
    folder = StateFolder(config.state_dir)
    deadline_s = time.monotonic() + TURN_WAIT_S
    while True:
        owner = None if config.network.address else folder.holder_note(folder.owner_lock)
        if config.network.address or owner:
            remote = _Remote(config, Path(owner) if owner else None)
            with contextlib.closing(remote.client):
                yield remote
            return
        if not (create or folder.path.is_dir() or folder.path != DEFAULT_STATE_DIR):
            raise UnavailableError(
                f"no daemon is running and {folder.path} is missing; start hpcpowerd, or give --state-dir"
            )
        folder.create()
        if lock := folder.lock(folder.owner_lock):
            from hpcpower.app.core import Core

            with lock:
                core = Core(config)
                with contextlib.closing(core.store.database):
                    yield _Local(core)
            return
        if time.monotonic() > deadline_s:
            raise UnavailableError(f"another command is still working on {folder.path}")
        time.sleep(0.05)
