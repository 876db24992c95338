"""Tests of real services skip where one is missing, except in CI, which sets HPCPOWER_REQUIRE_SERVICES=1."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

import pytest

from hpcpower.sandbox.processes import missing_programs


def _unavailable(reason):
    if os.environ.get("HPCPOWER_REQUIRE_SERVICES") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(*programs):
    if missing := missing_programs(*programs):
        _unavailable(f"needs {', '.join(missing)}")


def require_root():
    if os.geteuid() != 0:
        _unavailable("needs root")


@contextlib.contextmanager
def open_folder():
    """Unlike tmp_path, short enough for Unix sockets and within other users' reach."""
    with tempfile.TemporaryDirectory(prefix="hpcpower-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@contextlib.contextmanager
def cgroups_alone():
    """Every private Slurm names its cgroups alike, so only one may use them at a time."""
    with Path(tempfile.gettempdir(), "hpcpower-cgroups.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
