"""A real hpcpowerd that lives in one scratch folder."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import psutil

from hpcpower.domain.errors import UnavailableError
from hpcpower.sandbox.slurm import PrivateSlurm

START_TIMEOUT_S = 120


def toml_lines(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from toml_lines(value, f"{prefix}{json.dumps(key)}.")
        else:
            yield f"{prefix}{json.dumps(key)} = {json.dumps(value, default=str)}\n"


class PrivateDaemon:
    """With `slurm` it serves that cluster, and polls it often; `settings` are sections of the configuration."""

    def __init__(self, folder: Path, slurm: PrivateSlurm | None = None, **settings: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.state_dir = slurm.policy_path.parent if slurm else folder / "state"
        self.submit_socket = self.state_dir / "submit.sock"
        self.config_path, self.log_path = folder / "hpcpower.toml", folder / "hpcpowerd.log"
        scheduler = {"slurm_conf": slurm.conf_path, "accounting_interval_s": 1} if slurm else {"kind": "none"}
        scheduler = {"poll_interval_s": 0.5, **scheduler, **settings.get("scheduler", {})}
        self.config_path.write_text(
            "".join(toml_lines({"state_dir": self.state_dir, **settings, "scheduler": scheduler}))
        )
        inherited = slurm.env if slurm else os.environ
        self.env = {name: value for name, value in inherited.items() if not name.startswith("HPCPOWER_")}
        self.env["HPCPOWER_CONFIG"] = str(self.config_path)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._processes):
            self.stop(name)

    @property
    def pid(self) -> int:
        return self._processes["daemon"].pid

    def submit_process(self) -> psutil.Process:
        """Raises ValueError during a swap, when there are two."""
        [found] = [child for child in psutil.Process(self.pid).children() if "service.submit" in str(child.cmdline())]
        return found

    def start(self) -> None:
        logged = self.log_path.stat().st_size if self.log_path.exists() else 0
        process = self._spawn("daemon", "hpcpower.service.main")
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while b'"event": "ready"' not in (said := self.log_path.read_bytes()[logged:]):
            if process.poll() is not None or time.monotonic() > deadline_s:
                raise UnavailableError(f"hpcpowerd did not start: {said.decode(errors='replace')[-2000:]}")
            time.sleep(0.05)

    def start_watchdog(self) -> None:
        self._spawn("watchdog", "hpcpower.cli", "watchdog")

    def send_signal(self, number: int) -> None:
        """To all of the daemon's processes."""
        os.killpg(self.pid, number)

    def stop(self, name: str = "daemon", number: int = signal.SIGTERM) -> int:
        process = self._processes.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
            os.killpg(process.pid, signal.SIGCONT)
        try:
            return process.wait(60)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return process.wait()

    def ctl(self, *arguments: object) -> Any:
        """Runs hpcpowerctl with --json, and returns what it printed."""
        argv = [sys.executable, "-m", "hpcpower.cli", *map(str, arguments), "--json"]
        done = subprocess.run(argv, env=self.env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UnavailableError(done.stderr.strip() or done.stdout.strip())
        return json.loads(done.stdout)

    def _spawn(self, name: str, *argv: str) -> subprocess.Popen[bytes]:
        with self.log_path.open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", *argv],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        return self._processes[name]
