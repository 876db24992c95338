"""Gathers the facts, and runs every check."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from hpcpower.app.client import AdminClient
from hpcpower.app.config import DEFAULT_PATH, load_config
from hpcpower.app.doctor import daemon, measurement
from hpcpower.app.doctor.findings import Check, Facts, Finding, fault, ok, skipped
from hpcpower.app.doctor.pbs import PbsChecks
from hpcpower.app.doctor.slurm import SlurmChecks
from hpcpower.app.messages import as_dict
from hpcpower.app.scheduler import open_scheduler
from hpcpower.domain.errors import DeniedError, HpcpowerError, InputError
from hpcpower.store.folder import StateFolder
from hpcpower_proto.v1 import admin_pb2 as pb


def examine(
    path: Path | None, state_dir: Path | None, *, meter_w: float | None = None, test_job: bool = True
) -> Iterator[tuple[str, Finding]]:
    """Each finding, with the name of its check."""
    try:
        config = load_config(path, state_dir)
    except InputError as error:
        yield "configuration", fault(str(error), "correct it; `hpcpowerd --check` tests it")
        return
    if config.network.address:
        raise InputError(f"doctor looks at the daemon's own host; run it on {config.network.address}")
    path = path or DEFAULT_PATH
    for finding in daemon.configuration(config, path):
        yield "configuration", finding
    facts, trouble = _ask_daemon(Facts(config, time.time()))
    for finding in [trouble] if trouble else daemon.health(facts):
        yield "daemon", finding
    facts, finding = _ask_scheduler(facts)
    yield "scheduler", finding
    checks: dict[str, Check] = {
        **_scheduler_checks(facts, test_job),
        "watchdog": daemon.watchdog,
        "disk": daemon.disk,
        "tls": daemon.certificates,
        "nodes": measurement.reporting,
        "sensors": measurement.sensors,
        "clocks": measurement.clocks,
        "meter": functools.partial(measurement.meter, meter_w=meter_w),
        "model": measurement.model,
    }
    for name, check in checks.items():
        try:
            for finding in check(facts):
                yield name, finding
        except DeniedError:
            raise
        except HpcpowerError as error:
            yield name, fault(str(error), "mend that, and run this again")


def _ask_daemon(facts: Facts) -> tuple[Facts, Finding | None]:
    """Only through its socket: opening the store would keep a starting daemon out."""
    folder = StateFolder(facts.config.state_dir)
    socket = folder.holder_note(folder.owner_lock)
    if not socket:
        return facts, fault("hpcpowerd is not running", "systemctl start hpcpowerd; journalctl -u hpcpowerd")
    try:
        with contextlib.closing(AdminClient(facts.config.network, Path(socket))) as client:
            facts = facts._replace(status=as_dict(client.call("Status", pb.StatusRequest())))
            facts = facts._replace(budget=as_dict(client.call("GetBudget", pb.BudgetQuery())))
            return facts._replace(nodes=as_dict(client.call("ListNodes", pb.NodeQuery()))["nodes"]), None
    except DeniedError:
        raise
    except HpcpowerError as error:
        return facts, fault(str(error), "see journalctl -u hpcpowerd; if it is stuck, systemctl restart hpcpowerd")


def _ask_scheduler(facts: Facts) -> tuple[Facts, Finding]:
    kind = facts.config.scheduler.kind
    try:
        if (scheduler := open_scheduler(facts.config)) is None:
            return facts, skipped('scheduler.kind is "none"')
        site, totals = scheduler.survey().site, scheduler.totals()
    except HpcpowerError as error:
        return facts, fault(str(error), f"start the scheduler, or correct PATH or scheduler.{kind}_conf")
    return facts._replace(site=site, totals=totals), ok(f"{kind} {site.version}, cluster {site.cluster}")


def _scheduler_checks(facts: Facts, test_job: bool) -> Mapping[str, Check]:
    if facts.site is None:
        return {}
    if facts.config.scheduler.kind == "pbs":
        return PbsChecks(facts.config).by_name()
    return SlurmChecks(facts.config, facts.site, test_job).by_name()
