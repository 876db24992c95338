"""Serves /metrics."""

from collections.abc import Callable

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from hpcpower.app.config import DEFAULT_STATE_DIR
from hpcpower.app.core import Core
from hpcpower.app.metrics import DaemonMetrics

log = structlog.get_logger()


def start_metrics(core: Core) -> Callable[[], None]:
    """Returns what stops it. The daemon's work matters more than its metrics, so a port in use is only a problem."""
    address = core.config.metrics.address(system=core.config.state_dir == DEFAULT_STATE_DIR)
    if address is None or core.live is None:
        return lambda: None
    host, port = address
    registry = CollectorRegistry()
    registry.register(DaemonMetrics(core, core.live))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        core.set_problem("metrics", f"metrics: cannot listen on {host}:{port} ({error}); change metrics.listen")
        return lambda: None
    log.info("serving metrics", host=host, port=port)

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return stop
