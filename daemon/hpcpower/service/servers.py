"""Core's gRPC servers: the admin socket, and TLS over TCP where it is configured."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import structlog
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from hpcpower.app.client import MAX_MESSAGE_BYTES, STATUS_CODES, read_pem
from hpcpower.app.config import Network
from hpcpower.app.core import Core
from hpcpower.app.ingest import Ingest
from hpcpower.app.use_cases import SERVICES, perform
from hpcpower.domain.errors import HpcpowerError, InputError
from hpcpower.service.auth import Authenticator, Certificates, Munge, SocketOwner, UnprovenError
from hpcpower.service.sockets import add_health, group_id, listen
from hpcpower_proto.v1 import telemetry_pb2

ADMIN_WORKERS = 8
NETWORK_WORKERS = 32
# Past these a caller is refused at once. A collector keeps its samples, and tries again.
MAX_WAITING_CALLS = 2000
MAX_NETWORK_MESSAGE_BYTES = 4 * 2**20

log = structlog.get_logger()

Handle = Callable[[str, Any, grpc.ServicerContext], Message]


def start_admin(core: Core, ingest: Ingest) -> grpc.Server:
    server = _server(core, ingest, SocketOwner(), ADMIN_WORKERS, MAX_MESSAGE_BYTES)
    listen(server, core.config.admin_socket, group_id(core.config.sockets.admin_group))
    return server


def start_network(core: Core, ingest: Ingest, network: Network) -> grpc.Server:
    certificates = network.auth == "certificates"
    auth = Certificates(network) if certificates else Munge(network)
    server = _server(core, ingest, auth, NETWORK_WORKERS, MAX_NETWORK_MESSAGE_BYTES)
    own = [(read_pem(network.key_file) or b"", read_pem(network.cert_file) or b"")]
    credentials = grpc.ssl_server_credentials(own, read_pem(network.ca_file) if certificates else None, certificates)
    try:
        server.add_secure_port(network.listen or "", credentials)
    except RuntimeError as error:
        raise InputError(
            f"cannot listen on {network.listen}: it is in use, or the key or certificate is bad"
        ) from error
    server.start()
    return server


def _server(core: Core, ingest: Ingest, auth: Authenticator, workers: int, max_bytes: int) -> grpc.Server:
    def administer(method: str, request: Message, context: grpc.ServicerContext) -> Message:
        return perform(core, method, request, auth.caller(context))

    def report(_method: str, request: telemetry_pb2.ReportRequest, context: grpc.ServicerContext) -> Message:
        auth.check_node(context, request.node)
        return ingest.report(request)

    server = grpc.server(
        ThreadPoolExecutor(workers),
        [
            *(_handlers(service, administer) for service in SERVICES),
            _handlers(telemetry_pb2.DESCRIPTOR.services_by_name["Telemetry"], report),
        ],
        # Without the second, another daemon on the same port would silently get half of the calls.
        options=[("grpc.max_receive_message_length", max_bytes), ("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=MAX_WAITING_CALLS,
    )
    add_health(server, "Telemetry", *(service.name for service in SERVICES))
    return server


def _handlers(service: ServiceDescriptor, handle: Handle) -> grpc.GenericRpcHandler:
    def handler(name: str) -> Callable[[Message, grpc.ServicerContext], Message]:
        def call(request: Message, context: grpc.ServicerContext) -> Message:
            try:
                return handle(name, request, context)
            except UnprovenError as error:
                context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
            except HpcpowerError as error:
                code = next((code for kind, code in STATUS_CODES.items() if isinstance(error, kind)), None)
                context.abort(code or grpc.StatusCode.UNKNOWN, str(error)[:2000])
            except Exception:
                log.exception("unexpected error", method=name)
                context.abort(grpc.StatusCode.INTERNAL, "a bug in hpcpower; see the daemon's log")

        return call

    return grpc.method_handlers_generic_handler(
        service.full_name,
        {
            method.name: grpc.unary_unary_rpc_method_handler(
                handler(method.name),
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
            for method in service.methods
        },
    )
