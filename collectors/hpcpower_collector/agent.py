"""The running collector: a sampling loop, with delivery and caps on threads beside it."""

import contextlib
import functools
import signal
import threading
import time
from pathlib import Path
from queue import Empty, SimpleQueue

from hpcpower_collector.caps.capper import Capper
from hpcpower_collector.caps.ledger import Ledger
from hpcpower_collector.caps.limits import open_limit
from hpcpower_collector.config import Config
from hpcpower_collector.delivery.sender import Sender
from hpcpower_collector.delivery.spool import Spool
from hpcpower_collector.errors import CollectorError
from hpcpower_collector.jobs.energy import EnergyNotes
from hpcpower_collector.jobs.tracker import Tracker
from hpcpower_collector.jobs.usage import NodeUsage
from hpcpower_collector.sampler import Sampler
from hpcpower_collector.sensors.polling import Sensors
from hpcpower_collector.system import Clock, boot_id, log, notify_systemd, uptime_s

_FIRST_READ_S = 5.0
_WATCHDOG_PERIOD_S = 2.0
_SHORTEST_FRAME_S = 0.1  # counters move in steps, so a shorter one would be noise


def open_ledger(config: Config) -> Ledger:
    return Ledger(
        config.state_dir / config.node / "limits", functools.partial(open_limit, config.sysfs_root), boot_id()
    )


class Agent:
    def __init__(self, config: Config, notices: Path, clock: Clock = uptime_s, wall_clock: Clock = time.time) -> None:
        self._config = config
        self._clock = clock
        self._wall_clock = wall_clock
        self.capper = Capper(config, open_ledger(config), clock)
        self.capper.step()  # puts back what a killed run left
        self.spool = Spool(config.state_dir / config.node / "spool", int(config.spool_mb * 2**20), boot_id())
        self.sensors = Sensors(config, clock)
        self.sender = Sender(config, self.spool, self.capper, self.sensors.problems, clock, wall_clock)
        self.sensors.read(_FIRST_READ_S, wait_for_slow=True)
        self._energy = EnergyNotes(notices)
        self._sampled_s = clock()
        self._sampler = Sampler(config, Tracker(config, notices), NodeUsage(config.sysfs_root), self._sampled_s)

    def sample(self, wait_s: float, flush: bool = False) -> None:
        self._sampled_s = self._clock()
        closed = self._sampler.add(self._sampled_s, self.sensors.read(wait_s), self.capper.capped_jobs, flush)
        if closed:
            self._energy.add(closed.samples)
            for sample in closed.samples:
                self.spool.append(sample, self._wall_clock() - self._clock())
            self.capper.set_holdings(closed.holdings)
            if closed.jobs_changed:
                self.sender.hurry()

    def run(self) -> None:
        """Until SIGTERM or SIGINT."""
        signals: SimpleQueue[int] = SimpleQueue()  # the one queue that a signal handler may use
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: signals.put(number))
        capping = threading.Thread(target=self.capper.run, name="caps", daemon=True)
        sending = threading.Thread(target=self.sender.run, name="delivery", daemon=True)
        capping.start()
        sending.start()
        log.info("measuring %s with %s", self._config.node, ", ".join(self.sensors.problems()) or "no power sensor")
        notify_systemd("READY=1")
        try:
            self._loop(signals, capping, sending)
        finally:
            notify_systemd("STOPPING=1")
            self.capper.stop()
            capping.join(20)
            self.sender.stop()
            sending.join(3)
            self.sensors.stop()

    def _loop(self, signals: SimpleQueue[int], *threads: threading.Thread) -> None:
        sample_s = self._config.sample_s
        due_s = self._sampled_s + sample_s
        petted_s = 0.0
        while all(thread.is_alive() for thread in threads):
            with contextlib.suppress(Empty):
                signals.get(timeout=min(max(0.0, due_s - self._clock()), _WATCHDOG_PERIOD_S))
                time.sleep(max(0.0, self._sampled_s + _SHORTEST_FRAME_S - self._clock()))
                self.sample(sample_s / 2, flush=True)
                return
            now_s = self._clock()
            if now_s >= due_s:
                self.sample(min(sample_s / 2, 1))
                due_s = max(due_s + sample_s, now_s + sample_s / 2)
            if now_s - petted_s >= _WATCHDOG_PERIOD_S:
                notify_systemd("WATCHDOG=1")
                petted_s = now_s
        raise CollectorError("a thread of the collector has failed; its traceback is above")
