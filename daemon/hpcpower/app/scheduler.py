"""The configured scheduler."""

import os
from pathlib import Path

from hpcpower.app.config import Config
from hpcpower.schedulers.base import Scheduler
from hpcpower.schedulers.commands import CommandRunner
from hpcpower.schedulers.pbs.adapter import Pbs
from hpcpower.schedulers.pbs.text import DEFAULT_CONF, read_conf
from hpcpower.schedulers.slurm.adapter import Slurm
from hpcpower.schedulers.slurm.library import LibraryRows
from hpcpower.schedulers.slurm.queue import squeue_rows
from hpcpower.schedulers.slurm.text import environment
from hpcpower.store.folder import StateFolder


def scheduler_environment(config: Config) -> dict[str, str]:
    conf = config.scheduler.slurm_conf
    return environment(os.environ) | ({"SLURM_CONF": str(conf)} if conf else {})


def open_scheduler(config: Config) -> Scheduler | None:
    kind = config.scheduler.kind
    return None if kind == "none" else {"slurm": _slurm, "pbs": _pbs}[kind](config)


def _slurm(config: Config) -> Scheduler:
    settings, env = config.scheduler, scheduler_environment(config)
    run = CommandRunner(env, settings.timeout_s)
    rows = squeue_rows(run, settings.note_field)
    if settings.reader != "commands":
        rows = LibraryRows(rows, settings.note_field, env.get("SLURM_CONF"), required=settings.reader == "pyslurm")
    holder_partition = config.budget.holder_partition
    return Slurm(
        run, note_field=settings.note_field, holder_partition=holder_partition, own_uid=os.geteuid(), rows=rows
    )


def _pbs(config: Config) -> Scheduler:
    path = config.scheduler.pbs_conf or Path(os.environ.get("PBS_CONF_FILE") or DEFAULT_CONF)
    conf, folder = read_conf(path), StateFolder(config.state_dir)
    search_path = f"{conf['PBS_EXEC']}/bin:{os.environ.get('PATH', os.defpath)}"
    # UTC, because an hour of local time comes twice each autumn.
    env = {**os.environ, "PATH": search_path, "PBS_CONF_FILE": str(path), "TZ": "UTC", "LC_ALL": "C.UTF-8"}
    room = folder.policy.with_name(f"{folder.policy.name}.room")
    return Pbs(
        CommandRunner(env, config.scheduler.timeout_s),
        home=Path(conf["PBS_HOME"]),
        licences=config.budget.licences,
        own_uid=os.geteuid(),
        publish_room=lambda text: folder.write(room, text.encode(), 0o644),
        # By then the watchdog has taken over, if the daemon has fallen silent.
        room_lasts_s=config.budget.lease_s + 3 * config.scheduler.poll_interval_s,
    )
