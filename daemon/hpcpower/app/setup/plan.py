"""Steps to show, and applying them with backups."""

import contextlib
import difflib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hpcpower.domain.errors import DeniedError, HpcpowerError, InputError, UnavailableError
from hpcpower.store.folder import make_folder


class Edit(NamedTuple):
    """None stands for a missing file. `mode` is for a new one."""

    summary: str
    path: Path
    old: str | None
    new: str | None
    mode: int = 0o644
    shown: bool = True

    @property
    def diff(self) -> str:
        old, new = ((text or "").encode(errors="replace").decode().splitlines() for text in (self.old, self.new))
        lines = list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:] if self.shown else []
        return "\n".join(lines)


class Action(NamedTuple):
    summary: str
    run: Callable[[], object]
    # Run after a failure, once the files are as they were.
    revert: Callable[[], object] | None = None


@dataclass
class Plan:
    steps: list[Edit | Action] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what is left to the administrator

    def edit(self, summary: str, path: Path, new: str | None, mode: int = 0o644, *, shown: bool = True) -> bool:
        """Says whether that is a change."""
        old = read_text(path)
        if old != new:
            self.steps.append(Edit(summary, path, old, new, mode, shown))
        return old != new

    def described(self) -> list[dict[str, str | None]]:
        return [
            {"summary": step.summary, "path": str(step.path), "diff": step.diff}
            if isinstance(step, Edit)
            else {"summary": step.summary, "path": None, "diff": None}
            for step in self.steps
        ]


def read_text(path: Path) -> str | None:
    """Every byte survives being written back, whatever the encoding and the line ends."""
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return None
    except PermissionError as error:
        raise DeniedError(f"cannot read {path}: run this as root") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def apply(plan: Plan, state_dir: Path) -> Path | None:
    """Returns the folder of backups, if any were needed. After a failure the files are put back."""
    backups = _back_up([step for step in plan.steps if isinstance(step, Edit) and step.old is not None], state_dir)
    begun: list[Edit | Action] = []
    try:
        for step in plan.steps:
            if isinstance(step, Edit):
                _write(step, step.new)
                begun.append(step)
            else:
                begun.append(step)
                step.run()
    except (HpcpowerError, KeyboardInterrupt) as error:
        _take_back(begun)
        kind = type(error) if isinstance(error, HpcpowerError) else HpcpowerError
        raise kind(f"{step.summary}: {str(error) or 'interrupted'}. The files are as they were.") from error
    return backups


def _take_back(begun: list[Edit | Action]) -> None:
    for step in reversed(begun):
        if isinstance(step, Edit):
            _write(step, step.old)
    for step in reversed(begun):
        if isinstance(step, Action) and step.revert:
            with contextlib.suppress(HpcpowerError):  # the first failure is the one to report
                step.revert()


def _back_up(edits: list[Edit], state_dir: Path) -> Path | None:
    if not edits:
        return None
    make_folder(state_dir / "setup-backups")
    with _writing(state_dir):
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=state_dir / "setup-backups"))
        for edit in edits:
            copy = folder / edit.path.resolve().relative_to("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(edit.path, copy)
    return folder


def _write(edit: Edit, text: str | None) -> None:
    """In one step, through a link, and keeping the owner and mode."""
    path = edit.path.resolve()
    with _writing(path):
        if text is None:
            path.unlink(missing_ok=True)
            return
        make_folder(path.parent)
        with tempfile.TemporaryDirectory(prefix=".hpcpower-", dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            with draft.open("wb") as file:
                file.write(text.encode(errors="surrogateescape"))
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(edit.mode)
            if path.exists():
                old = path.stat()
                os.chown(draft, old.st_uid, old.st_gid)
                shutil.copystat(path, draft)
                # Slurm reloads a script only if its time, in whole seconds, has advanced.
                os.utime(draft, (time.time(), max(time.time(), old.st_mtime + 1)))
            draft.replace(path)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise DeniedError(f"cannot write {path}: run this as root") from error
    except OSError as error:
        raise UnavailableError(f"cannot write {path}: {error.strerror}") from error
