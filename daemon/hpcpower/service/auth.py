"""Who is calling. On the admin socket its permissions decide; over TCP, MUNGE or a client certificate."""

import os
import pwd
from typing import Any, Protocol

import grpc

from hpcpower.app.caller import Caller
from hpcpower.app.client import ACTOR_KEY
from hpcpower.app.config import Network
from hpcpower.domain.errors import DeniedError, UnavailableError
from hpcpower.domain.job import clean_text
from hpcpower_proto import munge

USER_PREFIX = "user:"


class UnprovenError(DeniedError):
    """The caller has not shown who it is."""


class Authenticator(Protocol):
    def caller(self, context: grpc.ServicerContext) -> Caller: ...

    def check_node(self, context: grpc.ServicerContext, node: str) -> None: ...


def _metadata(context: grpc.ServicerContext, key: str) -> str:
    value = dict(context.invocation_metadata()).get(key, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class SocketOwner:
    def caller(self, context: grpc.ServicerContext) -> Caller:
        return Caller(clean_text(_metadata(context, ACTOR_KEY)) or "admin socket", admin=True)

    def check_node(self, context: grpc.ServicerContext, node: str) -> None:
        pass


class Munge:
    def __init__(self, network: Network) -> None:
        self._network = network

    def _uid(self, context: grpc.ServicerContext, payload: bytes) -> int:
        if not (credential := _metadata(context, munge.METADATA_KEY)):
            raise UnprovenError("the call has no MUNGE credential")
        try:
            identity = munge.decode(credential, self._network.munge_socket)
        except munge.MungeUnavailableError as error:
            raise UnavailableError(str(error)) from error
        except munge.MungeError as error:
            raise UnprovenError(str(error)) from error
        if identity.payload != payload:
            raise UnprovenError("the MUNGE credential was made for another purpose")
        return identity.uid

    def caller(self, context: grpc.ServicerContext) -> Caller:
        uid = self._uid(context, munge.payload_for("Admin"))
        try:
            name = pwd.getpwuid(uid).pw_name
        except KeyError as error:
            raise DeniedError(f"the daemon's host has no user with id {uid}") from error
        return Caller(name, uid in (0, os.geteuid()) or name in self._network.admins)

    def check_node(self, context: grpc.ServicerContext, node: str) -> None:
        if self._uid(context, munge.payload_for("Telemetry", node)) != 0:
            raise DeniedError("only a node's root may report its samples")


class Certificates:
    """A node's certificate has the node's name as its common name; a person's has `user:NAME`."""

    def __init__(self, network: Network) -> None:
        self._admins = network.admins

    def _common_name(self, context: grpc.ServicerContext) -> str:
        names: list[Any] = list(context.auth_context().get("x509_common_name", ()))
        if len(names) != 1:
            raise UnprovenError("the call has no client certificate with one common name")
        return str(names[0], errors="replace")

    def caller(self, context: grpc.ServicerContext) -> Caller:
        prefix, _, name = self._common_name(context).partition(USER_PREFIX)
        if prefix or not name:
            raise DeniedError(f"this needs a certificate whose common name is {USER_PREFIX}NAME")
        return Caller(name, name in self._admins)

    def check_node(self, context: grpc.ServicerContext, node: str) -> None:
        if self._common_name(context) != node or node.startswith(USER_PREFIX):
            raise DeniedError(f"the certificate is not that of node {clean_text(node)!r}")
