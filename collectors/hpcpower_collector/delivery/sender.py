"""Reports the spool to the daemon, oldest first, and takes the caps from its replies."""

import random
import threading
from collections.abc import Callable, Mapping

from hpcpower_collector import __version__
from hpcpower_collector.caps.capper import Capper
from hpcpower_collector.config import Config
from hpcpower_collector.delivery.link import Link
from hpcpower_collector.delivery.spool import Spool
from hpcpower_collector.errors import CollectorError
from hpcpower_collector.system import Clock, Problem
from hpcpower_proto.v1 import telemetry_pb2 as pb

_TIMEOUT_S = 20.0
_PARTING_TIMEOUT_S = 2.0


class Sender:
    def __init__(
        self,
        config: Config,
        spool: Spool,
        capper: Capper,
        sensor_problems: Callable[[], Mapping[str, str]],
        clock: Clock,
        wall_clock: Clock,
    ) -> None:
        self._config = config
        self._link = Link(config)
        self._spool = spool
        self._capper = capper
        self._sensor_problems = sensor_problems
        self._clock = clock
        self._wall_clock = wall_clock
        self._failures = 0
        self._problem = Problem("delivery")
        self._wake = threading.Event()
        self._stopping = False

    def hurry(self) -> None:
        # While the daemon is away, a large job's start must not bring all its nodes to the door at once.
        if not self._failures:
            self._wake.set()

    def run(self) -> None:
        # Nodes that start together should not report together.
        self._wake.wait(random.uniform(0, min(self._config.report_s, 5)))
        while not self._stopping:
            self._wake.clear()
            pause_s = self.step()
            if not self._stopping:
                self._wake.wait(pause_s)
        self.step(_PARTING_TIMEOUT_S)
        self._link.close()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def step(self, timeout_s: float = _TIMEOUT_S) -> float:
        """Sends one request, and returns the seconds to wait before the next."""
        ahead_s = self._wall_clock() - self._clock()
        batch = self._spool.oldest(ahead_s)
        request = pb.ReportRequest(
            node=self._config.node,
            stream_id=batch.stream_id,
            sent_at=self._clock() + ahead_s,
            sensors=[pb.SensorState(name=n, ok=not why, problem=why) for n, why in self._sensor_problems().items()],
            samples=batch.samples,
            dropped_samples=self._spool.dropped,
            backlog_samples=batch.backlog,
            caps_allowed=self._config.allow_caps,
            caps=self._capper.states,
            version=__version__,
        )
        try:
            reply = self._link.report(request, timeout_s)
        except CollectorError as error:
            self._problem.set(str(error))
            self._failures += 1
            # Every address is tried before the pause grows.
            rounds = min(self._failures // len(self._config.daemons), 10)
            return random.uniform(0.25, 1) * min(2**rounds, 2 * self._config.report_s)
        self._problem.set("")
        self._failures = 0
        self._capper.set_leases(reply.caps)
        sent = batch.samples[-1].sequence if batch.samples else 0
        self._spool.acknowledge(batch.stream_id, min(reply.acked_sequence, sent))
        if batch.backlog and reply.acked_sequence >= sent:
            return random.uniform(0, min(0.2, self._config.report_s))
        return self._config.report_s * random.uniform(0.9, 1.1)
