"""Original limits, one file a device. A file is on disk before its limit changes, and goes only after it is back."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from hpcpower_collector.caps.limits import Limit
from hpcpower_collector.errors import CollectorError

_READ_BACK_W = 0.5


class Ledger:
    def __init__(self, folder: Path, open_limit: Callable[[str], Limit], boot: str) -> None:
        self.open_limit = open_limit
        self._folder = folder
        self._boot = boot

    def devices(self) -> set[str]:
        return {file.stem for file in self._folder.glob("*.json")}

    def original_w(self, device: str) -> float:
        return self._load(device)[0] if self._file(device).exists() else self.open_limit(device).get_w()

    def lower(self, device: str, watts: float) -> float:
        """Returns the limit as read back."""
        limit = self.open_limit(device)
        if not self._file(device).exists():
            self._save(device, limit.get_w())
        return _set(limit, device, watts)

    def restore(self, device: str) -> None:
        original_w, boot = self._load(device)
        try:
            limit = self.open_limit(device)
            if abs(limit.get_w() - original_w) > 1e-7:
                _set(limit, device, original_w)
        except CollectorError:
            # A reboot resets limits, and may have been to replace this very device.
            if boot == self._boot:
                raise
        try:
            self._file(device).unlink()
        except OSError as error:
            raise CollectorError(f"cannot remove {self._file(device)}: {error.strerror}") from error

    def _file(self, device: str) -> Path:
        return self._folder / f"{device}.json"

    def _load(self, device: str) -> tuple[float, str]:
        try:
            saved = json.loads(self._file(device).read_text())
            return float(saved["original_w"]), saved["boot"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CollectorError(
                f"cannot read {self._file(device)} ({error!r}); set the limit of {device} by hand and remove that file"
            ) from error

    def _save(self, device: str, original_w: float) -> None:
        draft = self._file(device).with_suffix(".draft")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_text(json.dumps({"original_w": original_w, "boot": self._boot}))
            _sync(draft)
            draft.replace(self._file(device))
            _sync(self._folder)
        except OSError as error:
            raise CollectorError(
                f"{device} is not capped, since its limit cannot be saved in {self._folder}: {error.strerror}"
            ) from error


def _set(limit: Limit, device: str, watts: float) -> float:
    limit.set_w(watts)
    if abs((actual_w := limit.get_w()) - watts) > _READ_BACK_W:
        raise CollectorError(f"{device} was set to {watts:g} W but reads back {actual_w:g} W")
    return actual_w


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
