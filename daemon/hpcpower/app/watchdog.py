"""What acts when the daemon cannot: the watchdog, and the emergency stop. Neither needs the database."""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import structlog

from hpcpower.app.config import Config
from hpcpower.app.core import open_store
from hpcpower.app.election import another_acts
from hpcpower.app.log import keep_off_standard_output
from hpcpower.app.scheduler import open_scheduler
from hpcpower.domain.budget import PartitionPolicy, PluginPolicy
from hpcpower.domain.errors import HpcpowerError, InputError, UnavailableError
from hpcpower.domain.job import JobState
from hpcpower.domain.queue import JobChange
from hpcpower.schedulers.base import Scheduler
from hpcpower.schedulers.policy import policy_text
from hpcpower.store.folder import StateFolder

log = structlog.get_logger()


class Lease(NamedTuple):
    """Watts that measurements have freed are lent until `until_s`. Amounts are by licence."""

    until_s: float
    withheld_w: Mapping[str, int]  # with no job running
    bounds_w: Mapping[str, Mapping[str, int]]  # by job id: what it reserves when nobody measures it


def write_lease(folder: StateFolder, lease: Lease | None) -> None:
    if lease is None:
        folder.lease.unlink(missing_ok=True)
    else:
        folder.write(folder.lease, json.dumps(lease._asdict()).encode())


def watchdog_runs(folder: StateFolder) -> bool:
    return folder.holder_note(folder.watchdog_lock) is not None


def call_back(config: Config, scheduler: Scheduler, now_s: float) -> Mapping[str, int] | None:
    """If the lease has run out, withholds what was lent and returns the amounts."""
    folder = StateFolder(config.state_dir)
    if folder.disabled.exists() or not folder.lease.exists():
        return None
    lease = Lease(**json.loads(folder.lease.read_bytes()))
    # A lease from far in the future means that the clock has been set back.
    if now_s < lease.until_s <= now_s + 2 * config.budget.lease_s:
        return None
    if another_acts(config):
        return None
    site, totals = scheduler.survey().site, scheduler.totals()
    queue = scheduler.queue(site)
    withheld = dict(lease.withheld_w)
    for queued in queue.jobs:
        if queued.job.state is not JobState.ENDED:
            for licence, bound_w in lease.bounds_w.get(queued.job.key.job_id, {}).items():
                withheld[licence] += max(bound_w - queued.licences.get(licence, 0), 0)
    withheld = {licence: min(watts, totals[licence]) for licence, watts in withheld.items() if licence in totals}
    scheduler.withhold(site, queue.holders, withheld)
    return withheld


def watch(config: Config, stop: threading.Event) -> None:
    folder, scheduler = StateFolder(config.state_dir), _scheduler(config)
    folder.create()
    # The daemon's test of the lock takes it for an instant.
    lock = folder.lock(folder.watchdog_lock) or (not stop.wait(0.2) and folder.lock(folder.watchdog_lock))
    if not lock:
        raise UnavailableError(f"another watchdog already watches {folder.path}")
    last: Mapping[str, int] | None = None
    with lock:
        while not stop.is_set():
            try:
                withheld = call_back(config, scheduler, time.time())
                if withheld != last:
                    log.warning("the daemon is silent" if withheld else "the daemon is back", withheld_w=withheld)
                last = withheld
            except HpcpowerError as error:
                log.error("cannot withhold the lent watts", error=str(error))
            stop.wait(min(config.scheduler.poll_interval_s, config.budget.lease_s / 4))


def disable(config: Config) -> dict[str, Any]:
    """Releases all that hpcpower holds. The plugin is told first, so that no new job takes a licence."""
    folder, scheduler = StateFolder(config.state_dir), _scheduler(config)
    try:
        # Removing needs no free space, and a plugin without the file only annotates.
        folder.policy.unlink(missing_ok=True)
        folder.lease.unlink(missing_ok=True)
        folder.disabled.touch()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UnavailableError(f"cannot change {error.filename}: {error.strerror}") from error
    _tell_other_daemons(config, disabled=True)
    site = scheduler.survey().site
    queue, ours = scheduler.queue(site), config.budget.licences
    scheduler.withhold(site, queue.holders, {})
    scheduler.drain(config.budget.licence, [])
    changes = [
        JobChange(queued, {name: count for name, count in queued.licences.items() if name not in ours})
        for queued in queue.jobs
        if queued.job.state is not JobState.ENDED
        and queued.can_carry
        and not queued.fixed
        and not queued.licences.keys().isdisjoint(ours)
    ]
    refusals = scheduler.change(changes)
    if folder.path.is_dir():
        nowhere = PartitionPolicy(False, 1, 1, 0, 1)
        policy = PluginPolicy(config.budget.licence, 0, site.admin_uids, site.component_licences, {}, nowhere)
        folder.write(folder.policy, policy_text(policy, config.scheduler.note_field).encode(), 0o644)
    return {"released_jobs": len(changes), "refusals": refusals}


def enable(config: Config) -> bool:
    """Says whether it had been disabled."""
    marker = StateFolder(config.state_dir).disabled
    was = marker.exists()
    marker.unlink(missing_ok=True)
    _tell_other_daemons(config, disabled=False)
    return was


def _tell_other_daemons(config: Config, *, disabled: bool) -> None:
    if config.store_url is None:
        return
    try:
        store = open_store(config)
        with contextlib.closing(store.database):
            store.documents.put("disabled", disabled)
    except UnavailableError as error:
        print(f"Run this on the other daemon's host too, since {error}", file=sys.stderr)


def _scheduler(config: Config) -> Scheduler:
    keep_off_standard_output()
    scheduler = open_scheduler(config)
    if scheduler is None:
        raise InputError('there is no scheduler to act on: scheduler.kind is "none"')
    return scheduler
