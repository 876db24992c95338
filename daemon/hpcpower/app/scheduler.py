"""The configured scheduler."""

import os

from hpcpower.app.config import Config
from hpcpower.schedulers.base import Scheduler
from hpcpower.schedulers.commands import CommandRunner
from hpcpower.schedulers.slurm.adapter import Slurm
from hpcpower.schedulers.slurm.text import environment


def scheduler_environment(config: Config) -> dict[str, str]:
    conf = config.scheduler.slurm_conf
    return environment(os.environ) | ({"SLURM_CONF": str(conf)} if conf else {})


def open_scheduler(config: Config) -> Scheduler | None:
    settings = config.scheduler
    if settings.kind == "none":
        return None
    return Slurm(
        CommandRunner(scheduler_environment(config), settings.timeout_s),
        note_field=settings.note_field,
        holder_partition=config.budget.holder_partition,
        own_uid=os.geteuid(),
    )
