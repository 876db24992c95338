"""The connection to a daemon: TLS over TCP, or a Unix socket."""

from pathlib import Path

import grpc

from hpcpower_collector.config import Config
from hpcpower_collector.errors import CollectorError
from hpcpower_proto import munge
from hpcpower_proto.v1 import telemetry_pb2 as pb
from hpcpower_proto.v1.telemetry_pb2_grpc import TelemetryStub

# A site's proxy settings are for the internet. A private pool keeps a new channel clear of an old one's back-off.
_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1))


class Link:
    """Stays with the daemon that answers, and moves to the next address after a failure."""

    def __init__(self, config: Config) -> None:
        if not config.daemons:
            raise CollectorError('there is no daemon to report to; set daemons = ["HOST:PORT"] in the configuration')
        self._config = config
        self._index = 0
        self._channel: grpc.Channel | None = None
        self._tls()  # a wrong path should stop the start

    def report(self, request: pb.ReportRequest, timeout_s: float) -> pb.ReportReply:
        address = self._config.daemons[self._index]
        local = address.startswith("unix:")
        try:
            if self._channel is None and local:
                self._channel = grpc.insecure_channel(address, _OPTIONS)
            elif self._channel is None:
                self._channel = grpc.secure_channel(address, self._tls(), _OPTIONS)
            metadata = () if local or self._config.cert_file else ((munge.METADATA_KEY, self._credential()),)
            call = TelemetryStub(self._channel).Report
            return call(request, timeout=timeout_s, metadata=metadata, compression=grpc.Compression.Gzip)
        except munge.MungeError as error:
            problem = str(error)
        except grpc.RpcError as error:
            problem = f"{error.code().name}: {error.details()}"
        self.close()
        self._index = (self._index + 1) % len(self._config.daemons)
        raise CollectorError(f"cannot report to {address}: {problem}")

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _credential(self) -> str:
        socket = self._config.munge_socket
        return munge.encode(munge.payload_for("Telemetry", self._config.node), str(socket) if socket else None)

    def _tls(self) -> grpc.ChannelCredentials:
        """Read for each connection, so that renewed certificates need no restart."""
        config = self._config
        return grpc.ssl_channel_credentials(*map(_pem, (config.ca_file, config.key_file, config.cert_file)))


def _pem(path: Path | None) -> bytes | None:
    try:
        data = path.read_bytes() if path else None
    except OSError as error:
        raise CollectorError(f"cannot read {path}: {error.strerror}") from error
    if data is not None and b"-----BEGIN " not in data:
        raise CollectorError(f"{path} is not a PEM file")
    return data
