"""The clock, kernel files and systemd."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

Clock = Callable[[], float]

log = logging.getLogger("hpcpower-collector")


def uptime_s() -> float:
    """The clock of /proc/uptime. It never steps, and the prolog and a restarted collector share it."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_id() -> str:
    return read_text("/proc/sys/kernel/random/boot_id").replace("-", "")


def read_text(path: str | Path) -> str:
    """A small kernel file, at a fifth of the cost of Path.read_text."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 65536).decode(errors="replace").strip()
    finally:
        os.close(descriptor)


def text_or_empty(path: str | Path) -> str:
    try:
        return read_text(path)
    except OSError:
        return ""


def number_or_none(path: str | Path, scale: float = 1.0) -> float | None:
    text = text_or_empty(path)
    return int(text) * scale if text.isdecimal() else None


def names_in(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 - this runs every second, and Path objects are most of its cost
    except OSError:
        return []


def notify_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)


class Problem:
    """What is wrong with one part just now. A lasting or flapping fault is logged once in ten minutes."""

    def __init__(self, subject: str) -> None:
        self.text = ""
        self._subject = subject
        self._quiet_until_s = 0.0
        self._logged = False

    def set(self, text: str) -> None:
        self.text = text
        if text and uptime_s() >= self._quiet_until_s:
            log.warning("%s: %s", self._subject, text)
            self._quiet_until_s, self._logged = uptime_s() + 600, True
        elif not text and self._logged:
            log.info("%s: working again", self._subject)
            self._logged = False
