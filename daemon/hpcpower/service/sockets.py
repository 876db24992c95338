"""Unix sockets that are never open wider than meant, and that change hands without a gap."""

import grp
import os
import stat
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from hpcpower.domain.errors import InputError

MAX_PATH_BYTES = 107


def group_id(name: str | None) -> int | None:
    try:
        return None if name is None else grp.getgrnam(name).gr_gid
    except KeyError as error:
        raise InputError(f"there is no group {name!r} to own a socket") from error


def listen(server: grpc.Server, path: Path, gid: int | None) -> None:
    """Starts the server under a private name, then moves its socket over whatever had the public one."""
    private = path.with_name(f".{os.getpid()}{path.name[:2]}")
    if max(len(bytes(private)), len(bytes(path))) > MAX_PATH_BYTES:
        raise InputError(f"{path} is too long for a Unix socket; set a shorter one under [sockets]")
    if path.exists() and not stat.S_ISSOCK(path.stat().st_mode):
        raise InputError(f"{path} exists and is not a socket")
    try:
        server.add_insecure_port(f"unix:{private}")
        server.start()
        if gid is not None:
            os.chown(private, -1, gid)
        private.chmod(0o600 if gid is None else 0o660)
        private.replace(path)
    except (RuntimeError, OSError) as error:
        raise InputError(f"cannot listen on {path}: {error}") from error


def add_health(server: grpc.Server, *services: str) -> None:
    servicer = health.HealthServicer()
    for service in services:
        servicer.set(f"hpcpower.v1.{service}", health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
