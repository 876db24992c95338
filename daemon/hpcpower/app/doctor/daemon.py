"""Checks of the daemon and its host."""

import contextlib
import os
import pwd
import shutil
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hpcpower.app.config import Config
from hpcpower.app.doctor.findings import Facts, Finding, fault, ok, skipped, warning
from hpcpower.app.setup.tls import RENEW_WITHIN, read_certificate
from hpcpower.app.watchdog import watchdog_runs
from hpcpower.store.folder import StateFolder

LEAST_FREE_MB = 500
ANSWER_S = 5
READ, WRITE, SEARCH = 4, 2, 1


def configuration(config: Config, path: Path) -> Iterator[Finding]:
    if not path.exists():
        yield ok(f"there is no {path}, so the defaults apply")
        return
    mode = path.stat().st_mode
    url = config.store_url.get_secret_value() if config.store_url else ""
    has_password = "password=" in url or ":" in url.partition("://")[2].rpartition("@")[0]
    if mode & stat.S_IWOTH:
        yield fault(f"any user can change {path}", f"chmod o-w {path}")
    elif has_password and mode & stat.S_IROTH:
        yield fault(f"any user can read the database's password in {path}", f"chmod o-r {path}")
    else:
        yield ok(str(path))


def health(facts: Facts) -> Iterator[Finding]:
    status, config = facts.status or {}, facts.config
    found = [fault(problem, "see journalctl -u hpcpowerd") for problem in status["problems"]]
    if status["version"] != (installed := version("hpcpower")):
        found.append(warning(f"{status['version']} runs, but {installed} is installed", "systemctl restart hpcpowerd"))
    if status["mode"] == "disabled":
        found.append(warning("hpcpower is disabled, so no budget is held", "hpcpowerctl enable"))
    silent_s = facts.now_s - (status["polled_s"] or status["started_s"])
    polls = config.scheduler.kind != "none" and not status["standing_by"]
    if polls and silent_s > 3 * config.scheduler.poll_interval_s + config.scheduler.timeout_s:
        found.append(fault(f"it has not read the queue for {silent_s:,.0f} s", "see journalctl -u hpcpowerd"))
    role = "standing by" if status["standing_by"] else f"in mode {status['mode']}"
    yield from found or [ok(f"hpcpowerd {status['version']}, {role}")]


def watchdog(facts: Facts) -> Iterator[Finding]:
    if watchdog_runs(StateFolder(facts.config.state_dir)):
        yield ok("running")
    elif facts.enforcing:
        yield fault("not running, so no measured watts are given back", "systemctl enable --now hpcpower-watchdog")
    else:
        yield skipped("not running; only an enforced budget needs it")


def disk(facts: Facts) -> Iterator[Finding]:
    folder = next(path for path in _and_parents(facts.config.state_dir) if path.exists())
    free_mb = shutil.disk_usage(folder).free // 2**20
    if free_mb < LEAST_FREE_MB:
        yield warning(f"only {free_mb} MB are free in {folder}", "free some, or lower telemetry.keep_days")
    else:
        yield ok(f"{free_mb / 1024:,.1f} GB free in {folder}")


def certificates(facts: Facts) -> Iterator[Finding]:
    network = facts.config.network
    if not (network.listen and network.cert_file and network.key_file):
        yield skipped("the daemon does not listen on the network")
        return
    renew = f"hpcpowerctl setup {facts.config.scheduler.kind} --apply renews one that it made"
    paths = [path for path in (network.cert_file, network.ca_file) if path]
    end, path = min((read_certificate(path).not_valid_after_utc, path) for path in paths)
    left = end - datetime.fromtimestamp(facts.now_s, UTC)
    if left.total_seconds() < 0:
        yield fault(f"{path} expired on {end:%Y-%m-%d}", renew)
    elif left < RENEW_WITHIN:
        yield warning(f"{path} expires on {end:%Y-%m-%d}", renew)
    else:
        yield ok(f"valid until {end:%Y-%m-%d}")
    if not network.key_file.exists():
        yield fault(f"{network.key_file} is missing", renew)
    elif network.key_file.stat().st_mode & stat.S_IROTH:
        yield fault(f"any user can read {network.key_file}", f"chmod 600 {network.key_file}")


def submit_socket(facts: Facts, user: pwd.struct_passwd) -> Iterator[Finding]:
    """`user` is the one that the plugin runs as."""
    path, policy = facts.config.submit_socket, StateFolder(facts.config.state_dir).policy
    if facts.status is None:
        yield skipped("the daemon does not answer")
        return
    if not _answers(path):
        yield fault(f"nothing answers at {path}", "systemctl restart hpcpowerd")
    elif barrier := out_of_reach(path, user, WRITE):
        fix = "set sockets.submit_group to its group, and restart" if barrier == path else f"chmod o+x {barrier}"
        yield fault(f"{user.pw_name} may not use {path}", fix)
    else:
        yield ok(f"{path} answers, and {user.pw_name} may use it")
    if policy.exists() and (barrier := out_of_reach(policy, user, READ)):
        fix = f"chmod o+{'r' if barrier == policy else 'x'} {barrier}"
        yield fault(f"{user.pw_name} may not read {policy}, so new jobs reserve nothing", fix)
    admin = facts.config.admin_socket
    if admin.exists() and admin.stat().st_mode & stat.S_IWOTH:
        yield fault(f"any user can change the budget through {admin}", f"chmod o-rwx {admin}")


def out_of_reach(path: Path, user: pwd.struct_passwd, need: int) -> Path | None:
    """The file or folder whose mode keeps the user out."""
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    for each in _and_parents(path) if user.pw_uid else ():
        found = each.stat()
        shift = 6 if found.st_uid == user.pw_uid else 3 if found.st_gid in groups else 0
        if not found.st_mode >> shift & (need if each == path else SEARCH):
            return each
    return None


def _and_parents(path: Path) -> list[Path]:
    return [path, *path.absolute().parents]


def _answers(path: Path) -> bool:
    with contextlib.suppress(grpc.RpcError), grpc.insecure_channel(f"unix:{path}") as channel:
        request = health_pb2.HealthCheckRequest(service="hpcpower.v1.Submit")
        health_pb2_grpc.HealthStub(channel).Check(request, timeout=ANSWER_S)  # type: ignore[attr-defined]
        return True
    return False
