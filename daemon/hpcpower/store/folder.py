"""The state directory: who owns it, and the files beside the database."""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import IO

from hpcpower.domain.errors import DeniedError, InputError, UnavailableError


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "hpcpower.db"
        self.model = path / "submit.model"
        self.model_info = path / "submit.model.json"
        self.policy = path / "plugin.policy"
        self.lease = path / "lease.json"
        self.disabled = path / "disabled"
        self.owner_lock = path / "owner.lock"
        self.watchdog_lock = path / "watchdog.lock"

    def create(self) -> None:
        make_folder(self.path)

    def lock(self, path: Path, note: str = "") -> IO[str] | None:
        """Held until the returned file is closed or the process dies; None if another holds it."""
        try:
            file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+")
        except PermissionError as error:
            raise DeniedError(f"cannot write {path}: run this as the user that owns {self.path}") from error
        except OSError as error:
            raise UnavailableError(f"cannot open {path}: {error.strerror}") from error
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        self._adopt(file.fileno(), 0o644)
        file.truncate()
        file.write(note)
        file.flush()
        return file

    def holder_note(self, path: Path) -> str | None:
        """What the lock's holder wrote in it; None if nobody holds it."""
        try:
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return file.read()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except PermissionError as error:
            raise DeniedError(f"cannot read {path}: run this as the user that owns {self.path}") from error
        return None

    def touch(self, path: Path) -> None:
        """Creates a private file before a library would create it with wider permissions."""
        if not path.exists():
            self.write(path, b"")

    def write(self, path: Path, data: bytes, mode: int = 0o600) -> None:
        """A reader sees the old content or the new, whole, also after a power cut."""
        try:
            with tempfile.NamedTemporaryFile(dir=self.path, prefix=f".{path.name}.") as file:
                self._adopt(file.fileno(), mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                # The context removes its own name, so the finished file moves by a second one.
                finished = Path(f"{file.name}.done")
                finished.hardlink_to(file.name)
                finished.replace(path)
        except OSError as error:
            raise UnavailableError(f"cannot write {path}: {error.strerror}") from error

    def _adopt(self, descriptor: int, mode: int) -> None:
        """What root writes here must stay usable by the daemon's own user."""
        os.fchmod(descriptor, mode)
        if os.geteuid() == 0:
            folder = self.path.stat()
            os.fchown(descriptor, folder.st_uid, folder.st_gid)


def make_folder(path: Path) -> None:
    """Anyone may pass through, since the scheduler's user must reach the policy file and the submit socket."""
    if path.is_dir():
        return
    if path.exists():
        raise InputError(f"{path} is not a directory")
    make_folder(path.parent)
    try:
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    except OSError as error:
        raise DeniedError(f"cannot create {path}: {error.strerror}; choose another with --state-dir") from error
