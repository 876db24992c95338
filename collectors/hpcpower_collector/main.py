"""The hpcpower-collector command."""

import argparse
import contextlib
import dataclasses
import fcntl
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

# gRPC reads these when it is imported. Its fork handlers only get in the way of starting ipmitool.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from hpcpower_collector import __version__
from hpcpower_collector.agent import Agent, open_ledger
from hpcpower_collector.caps.capper import Capper
from hpcpower_collector.config import DEFAULT_PATH, Config, load_config
from hpcpower_collector.errors import CollectorError
from hpcpower_collector.jobs.notices import private_folder
from hpcpower_collector.probe import as_text, probe
from hpcpower_collector.system import uptime_s

_SCRIPTS = Path(__file__).parent / "slurm"
_EXIT_CODES = "Exit codes: 0 done; 1 failed (probe: no power figure); 2 wrong options or configuration."


def _claim_node(config: Config) -> Path:
    """Locks the notice folder until exit. It is in memory, so this works with a full disk."""
    try:
        folder = private_folder(config.notice_dir, config.node)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CollectorError(f"a collector for {config.node} is running; stop it first") from None
    except OSError as error:
        raise CollectorError(f"cannot use {config.notice_dir} ({error.strerror}); run this as root") from error
    # Whoever could write here could choose the limits that are restored. A full disk must not stop the start.
    with contextlib.suppress(OSError):
        private_folder(config.state_dir, config.node)
    return folder


def _run(config: Config, as_json: bool) -> int:
    Agent(config, _claim_node(config)).run()
    return 0


def _probe(config: Config, as_json: bool) -> int:
    found = probe(config)
    print(json.dumps(found) if as_json else as_text(found))
    return int(found["node_w"] is None)


def _restore_caps(config: Config, as_json: bool) -> int:
    _claim_node(config)
    ledger = open_ledger(config)
    capped = ledger.devices()
    problems = Capper(config, ledger, uptime_s).restore(capped)
    restored = sorted(capped - ledger.devices())
    text = f"restored: {', '.join(restored) or 'nothing'}"
    print(json.dumps({"restored": restored, "problems": problems}) if as_json else text)
    return int(bool(problems))


def _show_config(config: Config, as_json: bool) -> int:
    settings = dataclasses.asdict(config)
    options = config.ipmi_options
    settings["ipmi_options"] = [
        "***" if before in ("-k", "-y") else option for before, option in zip(("", *options), options, strict=False)
    ]
    lines = (f"{key} = {json.dumps(value, default=str)}" for key, value in settings.items() if value is not None)
    print(json.dumps(settings, default=str) if as_json else "\n".join(lines))
    return 0


def _scripts(config: Config, as_json: bool) -> int:
    paths = {name: str(_SCRIPTS / f"{name}.sh") for name in ("prolog", "epilog")}
    print(json.dumps(paths) if as_json else "\n".join(paths.values()))
    return 0


_COMMANDS: dict[str, tuple[Callable[[Config, bool], int], str]] = {
    "run": (_run, "measure and report until stopped (the default)"),
    "probe": (_probe, "show each sensor with a live reading, or why it is not used"),
    "restore-caps": (_restore_caps, "put back the power limits that a killed collector left"),
    "config": (_show_config, "check the configuration and show the settings in force"),
    "scripts": (_scripts, "print the paths of the Slurm prolog and epilog"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    listing = "\n".join(f"  {name:<14}{text}" for name, (_, text) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="hpcpower-collector",
        description=f"Measures the power of this node and of each job on it.\n\ncommands:\n{listing}",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", default="run", choices=_COMMANDS, metavar="COMMAND", help="see above")
    parser.add_argument("--config", type=Path, metavar="FILE", help=f"default: {DEFAULT_PATH}")
    parser.add_argument("--node", metavar="NAME", help="Slurm's name for this node; overrides the file")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    options = parser.parse_args(arguments)
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    config = None
    try:
        config = load_config(options.config, options.node)
        return _COMMANDS[options.command][0](config, options.json)
    except CollectorError as error:
        print(f"hpcpower-collector: {error}", file=sys.stderr)
        return 1 if config else 2
