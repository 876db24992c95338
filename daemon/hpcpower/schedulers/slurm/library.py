"""The queue through pyslurm, as the rows that squeue would print, so that one parser serves both."""

import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

import structlog

from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.site import Site
from hpcpower.schedulers.slurm.queue import Rows

NOT_INSTALLED = "pyslurm is not installed"

log = structlog.get_logger()


def mismatch(slurm_version: str) -> str:
    """Why pyslurm cannot be used; empty if it can. Importing the wrong one could end the process."""
    try:
        version = metadata.version("pyslurm")
    except metadata.PackageNotFoundError:
        return NOT_INSTALLED
    release, wanted = ([part.lstrip("0") for part in text.split(".")[:2]] for text in (version, slurm_version))
    if release != wanted:
        return f"pyslurm {version} is not for Slurm {slurm_version}"
    return "" if int(release[0]) >= 25 else f"pyslurm {version} is older than 25.11"


class LibraryRows:
    """`commands` serves where pyslurm cannot read a job and, unless it is `required`, where it does not match Slurm."""

    def __init__(self, commands: Rows, note_field: str, slurm_conf: str | None, *, required: bool) -> None:
        self._commands, self._note_field, self._slurm_conf, self._required = commands, note_field, slurm_conf, required
        self._pyslurm: Any = None
        self._version: str | None = None
        self._unusable = ""
        self.fallbacks = 0

    def __call__(self, site: Site) -> Iterable[Sequence[str]]:
        if site.version != self._version:
            self._version, self._unusable = site.version, mismatch(site.version) or self._load()
            if self._unusable not in ("", NOT_INSTALLED):
                log.warning("the queue is not read with pyslurm", why=self._unusable)
        if self._unusable and self._required:
            raise UnavailableError(f'{self._unusable}; install a matching one, or set scheduler.reader = "auto"')
        # pyslurm 25.11 cannot read `--gpus=N`, which then shows only among the tracked resources.
        misses_gpus = not site.counts_gpus and any(partition.gpus for partition in site.partitions.values())
        if not self._unusable and (self._required or not misses_gpus):
            try:
                users: dict[int, str] = {}
                return [self._cells(job, users) for job in self._pyslurm.Jobs.load().values()]
            except self._pyslurm.RPCError as error:
                raise UnavailableError(f"cannot read the queue: {error}") from error
            except (ValueError, TypeError, KeyError, OverflowError) as error:  # such as a name that is not UTF-8
                if not self.fallbacks:
                    log.warning("pyslurm cannot read a job, so squeue is used while it is queued", error=repr(error))
                self.fallbacks += 1
        return self._commands(site)

    def _load(self) -> str:
        flags = sys.getdlopenflags()
        os.environ["PYSLURM_DISABLE_AUTO_INIT"] = "1"
        try:
            self._pyslurm = importlib.import_module("pyslurm")
        except ImportError as error:
            return f"pyslurm does not load: {error}"
        finally:
            sys.setdlopenflags(flags)  # it changes them for every later import
        self._pyslurm.slurm_init(self._slurm_conf)
        return ""

    def _cells(self, job: Any, users: dict[int, str]) -> list[str]:
        raw_id, uid, waiting, het_id = job.id, job.user_id, job.array_tasks_waiting, job.heterogeneous_id
        if uid not in users:
            users[uid] = job.user_name
        job_id = f"{het_id}+{job.heterogeneous_offset or 0}" if het_id else raw_id
        if array_id := job.array_id:
            job_id = f"{array_id}_[{waiting}]" if waiting else f"{array_id}_{job.array_task_id or 0}"
        tres, limit = job.allocated_tres or job.requested_tres, job.time_limit
        sizes = f"{_gpus(tres)},node={_count(tres.node)},mem={_count(tres.mem)}M" if tres else ""
        per_node = ",".join(f"{name}:{count}" for name, count in job.gres_per_node.items())
        per_task, after = _gpus(job.tres_per_task), (job.dependencies or {}).values()
        # In the order of Row.
        row = (
            *(raw_id, job_id, waiting, het_id, job.heterogeneous_offset, job.state, job.submit_time, job.start_time),
            *(job.end_time, users[uid], uid, job.account, job.partition, job.qos, job.name, job.num_nodes),
            *(job.max_nodes, job.cpus, job.ntasks, sizes),
            *(per_node, "" if per_node or per_task else _gpus(tres), per_task, ""),
            *(limit, job.resource_sharing, ",".join(job.licenses), job.allocated_nodes),
            "".join(f":{each}" for ids in after if isinstance(ids, list) for each in ids),
            getattr(job, self._note_field),
        )
        return ["" if cell is None else str(cell) for cell in (*row, job.priority, job.state_reason)]


def _count(resource: Any) -> int:
    return int(resource.count) if resource else 0


def _gpus(tres: Any) -> str:
    gpus = (each for each in tres.gres.values() if type(each).__name__ == "GPU") if tres else ()
    return ",".join(f"gpu:{each.type}={each.count}" if each.type else f"gpu={each.count}" for each in gpus)
