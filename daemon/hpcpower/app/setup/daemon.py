"""The steps that are the same for every scheduler: the daemon's configuration, its TLS material and its units."""

import os
import shutil
import socket
import sysconfig
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from pydantic import ValidationError

from hpcpower.app.config import DEFAULT_PATH, Config, load_config
from hpcpower.app.setup import tls
from hpcpower.app.setup.plan import Action, Plan, read_text
from hpcpower.domain.errors import InputError
from hpcpower.sandbox.sources import lua_script
from hpcpower.schedulers.commands import CommandRunner

UNITS = ("hpcpowerd.service", "hpcpower-watchdog.service")
PACKAGED_UNITS = (Path("/lib/systemd/system"), Path("/usr/lib/systemd/system"))
LOCAL_UNITS = Path("/etc/systemd/system")
OUR_UNIT = "# Written by hpcpower setup.\n"
SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
START_TIMEOUT_S = 1000
EVERY_ADDRESS = ("0.0.0.0", "::")

Sections = Mapping[str, Mapping[str, Any]]


class Wishes(NamedTuple):
    config_path: Path = DEFAULT_PATH
    listen: str | None = None
    names: Sequence[str] = ()  # by which nodes reach the daemon
    idle_node_w: float | None = None
    rated_node_w: float | None = None


def existing_config(path: Path) -> Config:
    return load_config(path) if path.exists() else Config()


def plan_daemon(plan: Plan, wishes: Wishes, scheduler: Sections, controllers: Sequence[str], program: str = "") -> None:
    """`scheduler` has the settings that it needs, and `program` is a command that must be on the services' PATH."""
    before = len(plan.steps)
    hardware = {key: w for key in ("idle_node_w", "rated_node_w") if (w := getattr(wishes, key)) is not None}
    network = _plan_network(plan, wishes, controllers)
    _plan_settings(plan, wishes.config_path, {**scheduler, "hardware": hardware, "network": network})
    if not _manages_units(wishes.config_path):
        plan.notes.append(
            f"Keep `hpcpowerd --config {wishes.config_path}` and `hpcpowerctl --config {wishes.config_path} watchdog` "
            "running, and restart them when that file changes."
        )
        return
    _plan_units(plan, program)
    if len(plan.steps) > before or not _running():
        was_running = _running()
        revert = _start if was_running else _stop
        plan.steps.append(Action(f"{'Restart' if was_running else 'Start'} {' and '.join(UNITS)}", _start, revert))


def plan_stop(plan: Plan, config_path: Path) -> None:
    if not _manages_units(config_path):
        plan.notes.append("Stop hpcpowerd and its watchdog.")
        return
    if _states("ActiveState") - {"inactive"} or "enabled" in _states("UnitFileState"):
        plan.steps.append(Action(f"Stop and disable {' and '.join(UNITS)}", _stop))
    for unit in UNITS:
        if (read_text(LOCAL_UNITS / unit) or "").startswith(OUR_UNIT):
            plan.edit("Delete the unit", LOCAL_UNITS / unit, None, shown=False)


def _plan_network(plan: Plan, wishes: Wishes, controllers: Sequence[str]) -> dict[str, str]:
    folder, network = wishes.config_path.parent, existing_config(wishes.config_path).network
    files, listen = tls.tls_files(folder), wishes.listen or network.listen
    if not listen:
        if wishes.names:
            raise InputError("--name is for the daemon's certificate, so it needs --listen")
        return {}
    if network.cert_file not in (None, files.server):
        return {"listen": listen}  # the site has certificates of its own
    host, _, port = listen.rpartition(":")
    bound = [] if (host := host.strip("[]")) in EVERY_ADDRESS else [host]
    own = socket.gethostname()
    reached_as = wishes.names or bound or controllers or [own]
    tls.plan_server(plan, files, {*reached_as, *bound, *controllers, own, own.partition(".")[0]})
    if wishes.names or listen != network.listen or not (folder / "collector.toml").exists():
        daemons = [f"[{name}]:{port}" if ":" in name else f"{name}:{port}" for name in reached_as]
        document = _document(folder / "collector.toml")
        document.update(daemons=daemons, ca_file=files.ca.name)
        if plan.edit("Configure the collectors", folder / "collector.toml", document.as_string()):
            plan.notes.append(f"Copy collector.toml and ca.pem from {folder} to /etc/hpcpower on each compute node.")
    paths = {"cert_file": files.server, "key_file": files.server_key, "ca_file": network.ca_file or files.ca}
    return {"listen": listen, **{key: str(path) for key, path in paths.items()}}


def _document(path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse((read_text(path) or "").removeprefix("\ufeff"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def _plan_settings(plan: Plan, path: Path, sections: Sections) -> None:
    document = _document(path)
    for section, settings in sections.items():
        for key, value in settings.items():
            if document.get(section, {}).get(key) != value:
                document.setdefault(section, tomlkit.table())[key] = value
    try:
        Config.model_validate(tomllib.loads(document.as_string()))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}") from error
    plan.edit("Configure the daemon", path, document.as_string())


def _manages_units(config_path: Path) -> bool:
    """The units serve the system's configuration, and no other."""
    return config_path == DEFAULT_PATH and Path("/run/systemd/system").is_dir()


def _plan_units(plan: Plan, program: str) -> None:
    found, environment = shutil.which(program), DEFAULT_PATH.with_name("environment")
    if found and not shutil.which(program, path=SYSTEMD_PATH) and not environment.exists():
        path = f'PATH="{Path(found).parent}:{SYSTEMD_PATH}"\n'
        plan.edit(f"Let the services find {program}", environment, path)
    for unit in UNITS:
        sites_own = not (read_text(LOCAL_UNITS / unit) or OUR_UNIT).startswith(OUR_UNIT)
        if not sites_own and not any((folder / unit).exists() for folder in PACKAGED_UNITS):
            text = (lua_script().parents[1] / "systemd" / unit).read_text()
            text = OUR_UNIT + text.replace("=/usr/bin/", f"={sysconfig.get_path('scripts')}/")
            plan.edit("Install the unit", LOCAL_UNITS / unit, text, shown=False)


def _systemctl(*arguments: str) -> str:
    return CommandRunner(os.environ, START_TIMEOUT_S)(["systemctl", *arguments])


def _states(name: str) -> set[str]:
    return set(_systemctl("show", "--value", f"--property={name}", *UNITS).split())


def _running() -> bool:
    return _states("ActiveState") == {"active"} and _states("UnitFileState") == {"enabled"}


def _start() -> None:
    _systemctl("enable", *UNITS)
    _systemctl("restart", *UNITS)


def _stop() -> None:
    _systemctl("disable", "--now", *UNITS)
