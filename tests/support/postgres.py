"""A real PostgreSQL on a Unix socket in a scratch folder."""

import contextlib
import os
import pathlib
import pwd
import secrets
import shutil
import signal
import subprocess

import pytest

from support.collector import eventually
from support.services import open_folder, require


class Postgres:
    def __init__(self, folder):
        self._folder = folder
        initdb = shutil.which("initdb") or max(
            pathlib.Path("/usr/lib/postgresql").glob("*/bin/initdb"), default="initdb"
        )
        require(str(initdb))
        self._bin, self._as = pathlib.Path(initdb).resolve().parent, {}
        if os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._as = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._run("initdb", "--no-sync", "--auth=trust", "--username=test", "--encoding=UTF8", folder / "data")

    def _run(self, program, *arguments, check=True):
        argv = [self._bin / program, *arguments]
        return subprocess.run(argv, cwd=self._folder, capture_output=True, check=check, **self._as).returncode

    def start(self):
        argv = [self._bin / "postgres", "-D", self._folder / "data", "-k", self._folder, "-h", ""]
        self._process = subprocess.Popen(argv, cwd=self._folder, stderr=subprocess.DEVNULL, **self._as)
        eventually(lambda: self._run("pg_isready", "-h", self._folder, "-U", "test", check=False) == 0)

    @property
    def pid(self):
        return self._process.pid

    @property
    def alive(self):
        return self._process.poll() is None

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def new_url(self):
        name = f"store_{secrets.token_hex(4)}"
        self._run("createdb", "-h", self._folder, "-U", "test", name)
        return f"postgresql://test@/{name}?host={self._folder}"


@contextlib.contextmanager
def running_postgres():
    if os.environ.get("HPCPOWER_REQUIRE_SERVICES") != "1":
        pytest.importorskip("psycopg")
    with open_folder() as folder:
        server = Postgres(folder)
        try:
            server.start()
            yield server
        finally:
            server.stop()
