"""The core process: owns the store, starts the others, and runs the round until it is told to stop."""

import contextlib
import ctypes
import gc
import grp
import os
import resource
import threading
import time

import structlog

from hpcpower.app.config import Config
from hpcpower.app.core import Core
from hpcpower.app.live import Live
from hpcpower.app.log import set_up_logging
from hpcpower.app.prometheus_feed import start_feed
from hpcpower.app.startup import open_live
from hpcpower.service import servers
from hpcpower.service.metrics import start_metrics
from hpcpower.service.priority import give_way
from hpcpower.service.process import stop_on_signals
from hpcpower.service.replica import SubmitReplica
from hpcpower.service.sockets import group_id
from hpcpower.service.trainer import Trainer
from hpcpower_collector.system import notify_systemd

M_ARENA_MAX = -8

log = structlog.get_logger()


def serve(config: Config) -> None:
    os.umask(0o077)
    # Each collector keeps a connection open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # glibc would give each of the servers' threads a heap of its own, and keep every one at its peak.
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 2)
    # A full collection walks every queued job, and the round makes few cycles.
    gc.set_threshold(50_000, 20, 100)
    set_up_logging(config.log_level, "core")
    stop = stop_on_signals()
    replica, trainer = SubmitReplica(config.submit_socket, _submit_gid(config), give_way()), Trainer(config)
    with contextlib.ExitStack() as stack:
        core, live = stack.enter_context(open_live(config, replica, trainer.run))
        stack.callback(config.submit_socket.unlink, missing_ok=True)
        stack.callback(replica.retire)
        live.start()
        started = [servers.start_admin(core, live.ingest)]
        stack.callback(config.admin_socket.unlink, missing_ok=True)
        stack.callback(lambda: [server.stop(grace=2).wait() for server in started])
        stack.callback(trainer.stop)
        if config.network.listen:
            started.append(servers.start_network(core, live.ingest, config.network))
        stack.callback(start_metrics(core))
        stack.callback(start_feed(core, live))
        log.info("ready", state_dir=str(config.state_dir), submit_socket=str(config.submit_socket))
        notify_systemd("READY=1")
        training = threading.Thread()
        while not stop.is_set():
            began_s = time.monotonic()
            live.round()
            if not training.is_alive():
                training = threading.Thread(target=live.train_if_due, name="training", daemon=True)
                training.start()
            # A slow controller is given at least as much peace as our round took.
            took_s = live.round_s = time.monotonic() - began_s
            _pause(max(config.scheduler.poll_interval_s - took_s, took_s), stop, replica, core, live)
        notify_systemd("STOPPING=1")
        log.info("stopping")


def _pause(pause_s: float, stop: threading.Event, replica: SubmitReplica, core: Core, live: Live) -> None:
    until_s = time.monotonic() + pause_s
    while not stop.wait(min(max(until_s - time.monotonic(), 0), 1.0)):
        notify_systemd("WATCHDOG=1")
        with live.turn:
            if not replica.alive:
                with core.attempt("submit process"):
                    log.warning("starting the submit process again")
                    live.publish()
        # A standby does little each round, and the acting daemon needs its submissions promptly.
        if time.monotonic() >= until_s or live.role_is_due_to_change or not live.acting:
            return


def _submit_gid(config: Config) -> int | None:
    """slurmctld usually runs as `slurm`, and could not otherwise reach a socket that root has made."""
    if config.sockets.submit_group is None and os.geteuid() == 0:
        with contextlib.suppress(KeyError):
            return grp.getgrnam("slurm").gr_gid
    return group_id(config.sockets.submit_group)
