"""The admin API over gRPC: on the daemon's own host through its socket, from elsewhere through TLS."""

from collections.abc import Mapping
from pathlib import Path

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from hpcpower.app.caller import local_caller
from hpcpower.app.config import Network
from hpcpower.app.use_cases import SERVICES
from hpcpower.domain.errors import DeniedError, HpcpowerError, InputError, NotFoundError, UnavailableError
from hpcpower_proto import munge

STATUS_CODES: Mapping[type[HpcpowerError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_ERRORS = {code: kind for kind, code in STATUS_CODES.items()} | {
    grpc.StatusCode.UNAUTHENTICATED: DeniedError,
    grpc.StatusCode.DEADLINE_EXCEEDED: UnavailableError,
}
ACTOR_KEY = "hpcpower-actor-bin"
MAX_MESSAGE_BYTES = 64 * 2**20
TIMEOUT_S = 30
_LONG_TIMEOUTS_S = {
    "Train": 7200,
    "Import": 900,
    "ChangeBudget": 600,
    "Report": 120,
    "ForecastGpu": 120,
    "ForecastLoad": 120,
}


def read_pem(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


class AdminClient:
    def __init__(self, network: Network, socket: Path | None) -> None:
        self._network, self._socket = network, socket
        options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES), ("grpc.enable_http_proxy", 0)]
        if socket:
            self._where = str(socket)
            self._channel = grpc.insecure_channel(f"unix:{socket}", options)
        else:
            self._where = network.address or ""
            own = (network.key_file, network.cert_file) if network.auth == "certificates" else ()
            credentials = grpc.ssl_channel_credentials(*map(read_pem, (network.ca_file, *own)))
            self._channel = grpc.secure_channel(self._where, credentials, options)

    def call(self, method: str, request: Message) -> Message:
        [service] = [each for each in SERVICES if method in each.methods_by_name]
        reply_type = GetMessageClass(service.methods_by_name[method].output_type)
        send = self._channel.unary_unary(
            f"/{service.full_name}/{method}", type(request).SerializeToString, reply_type.FromString
        )
        timeout_s = _LONG_TIMEOUTS_S.get(method, TIMEOUT_S)
        try:
            reply: Message = send(request, timeout=timeout_s, metadata=self._metadata())
        except grpc.RpcError as error:
            details = error.details() or ""
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                details = f"hpcpowerd at {self._where} did not answer within {timeout_s} s"
            elif "failed to connect" in details:
                if "Permission denied" in details:
                    raise DeniedError(f"only an administrator may use {self._where}") from error
                details = f"cannot reach hpcpowerd at {self._where}; it may still be starting ({details})"
            raise _ERRORS.get(error.code(), HpcpowerError)(details) from error
        return reply

    def _metadata(self) -> tuple[tuple[str, str | bytes], ...]:
        if self._socket:
            return ((ACTOR_KEY, local_caller().name.encode(errors="replace")),)
        if self._network.auth == "certificates":
            return ()
        try:
            return ((munge.METADATA_KEY, munge.encode(munge.payload_for("Admin"), self._network.munge_socket)),)
        except munge.MungeError as error:
            raise UnavailableError(str(error)) from error

    def close(self) -> None:
        self._channel.close()
