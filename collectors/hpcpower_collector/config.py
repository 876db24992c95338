"""The collector's settings, and their TOML file."""

import difflib
import re
import socket
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from hpcpower_collector.errors import CollectorError

DEFAULT_PATH = Path("/etc/hpcpower/collector.toml")
# Whole-node meters come first, the best one first.
SENSOR_NAMES = ("cray", "ipmi", "acpi", "rapl", "grace", "nvml", "amdgpu")

_MAX_BYTES = 2**20
_RANGES = {
    "sample_s": (0.1, 60),
    "interval_s": (0.1, 600),
    "report_s": (0.1, 3600),
    "rest_of_node_w": (0, 50_000),
    "cpus": (1, 65_536),
    "max_lease_s": (1, 7 * 86_400),
    "spool_mb": (1, 10_000),
    "ipmi_period_s": (0.1, 600),
    "ipmi_timeout_s": (0.1, 600),
}


@dataclass(frozen=True)
class Config:
    node: str = field(default_factory=lambda: socket.gethostname().partition(".")[0])
    daemons: tuple[str, ...] = ()
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    munge_socket: Path | None = None
    sample_s: float = 1.0
    interval_s: float = 10.0
    report_s: float = 30.0
    sensors: tuple[str, ...] = SENSOR_NAMES
    rest_of_node_w: float | None = None
    cpus: int | None = None
    gpu_order: str = ""
    ipmi_options: tuple[str, ...] = ()
    ipmi_sensor: str = ""
    ipmi_period_s: float = 5.0
    ipmi_timeout_s: float = 20.0
    allow_caps: bool = False
    max_lease_s: float = 86_400.0
    spool_mb: float = 64.0
    state_dir: Path = Path("/var/lib/hpcpower-collector")
    notice_dir: Path = Path("/run/hpcpower-collector")
    sysfs_root: Path = Path("/sys")
    cgroup_root: Path = Path("/sys/fs/cgroup")
    proc_root: Path = Path("/proc")

    def __post_init__(self) -> None:
        for key, (low, high) in _RANGES.items():
            value = getattr(self, key)
            if value is not None and not low <= value <= high:
                raise CollectorError(f"{key} is {value}; it must be from {low} to {high}")
        if self.interval_s < self.sample_s:
            raise CollectorError(f"interval_s ({self.interval_s}) must be at least sample_s ({self.sample_s})")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", self.node, re.ASCII):
            raise CollectorError(f"node is {self.node!r}; give this node's NodeName from slurm.conf")
        if unknown := sorted(set(self.sensors) - set(SENSOR_NAMES)):
            raise CollectorError(f"sensors has {unknown[0]!r}; choose from {', '.join(SENSOR_NAMES)}")
        if self.gpu_order not in ("", "pci", "minor"):
            raise CollectorError(f'gpu_order is {self.gpu_order!r}; it must be "pci" or "minor"')
        if any(option.startswith("-P") for option in self.ipmi_options):
            raise CollectorError("ipmi_options has -P, which the node's users could read with ps; use -f FILE")
        self._check_daemons()

    def _check_daemons(self) -> None:
        if (self.cert_file is None) != (self.key_file is None):
            raise CollectorError("cert_file and key_file go together; give both, or neither to use MUNGE")
        for address in self.daemons:
            if address.startswith("unix:/"):
                continue
            match = re.fullmatch(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", address)
            if not match or not 0 < int(match[1]) < 65_536:
                raise CollectorError(f"daemons has {address!r}; write HOST:PORT or unix:/PATH")
            if self.ca_file is None:
                raise CollectorError(
                    f"{address} is reached over TLS; set ca_file to the CA that signed its certificate"
                )


def load_config(path: Path | None, node: str | None = None) -> Config:
    """With no path, the default file is read if there is one."""
    file = path or DEFAULT_PATH
    try:
        if file.exists() and file.stat().st_size > _MAX_BYTES:
            raise CollectorError("it is over 1 MiB, too large for a configuration")
        table = tomllib.loads(file.read_text(encoding="utf-8-sig")) if path or file.exists() else {}
        if node:
            table["node"] = node
        return Config(**{key: _convert(key, value, file.absolute().parent) for key, value in table.items()})
    except OSError as error:
        raise CollectorError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CollectorError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, CollectorError) as error:
        raise CollectorError(f"{file}: {error}") from error


def _convert(key: str, value: object, folder: Path) -> Any:
    kinds: dict[str, object] = {setting.name: setting.type for setting in fields(Config)}
    if key not in kinds:
        close = difflib.get_close_matches(key.lower(), kinds, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(kinds)}"
        raise CollectorError(f"unknown {'section' if isinstance(value, dict) else 'setting'} {key!r}; {hint}")
    kind = kinds[key]
    if kind == tuple[str, ...]:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return tuple(value)
        wanted = 'a list of strings, such as ["a", "b"]'
    elif kind in (Path, Path | None):
        if isinstance(value, str) and value and "\0" not in value:
            return folder / value
        wanted = "a path in quotes"
    else:
        types, wanted = _SCALARS[kind]
        if type(value) in types:
            return value
    raise CollectorError(f"{key} is {value!r}; it must be {wanted}")


_SCALARS: dict[object, tuple[tuple[type, ...], str]] = {
    str: ((str,), "text in quotes"),
    bool: ((bool,), "true or false, without quotes"),
    int | None: ((int,), "a whole number, without quotes"),
    **dict.fromkeys((float, float | None), ((int, float), "a number, without quotes")),
}
