"""Each sensor is read on a thread of its own, so that a slow or failed one holds up no other."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import NamedTuple

from hpcpower_collector.config import SENSOR_NAMES, Config
from hpcpower_collector.errors import AbsentError, CollectorError
from hpcpower_collector.sensors.base import Reading, Sensor
from hpcpower_collector.sensors.cray import Cray
from hpcpower_collector.sensors.hwmon import AcpiMeter, AmdGpu, Grace
from hpcpower_collector.sensors.ipmi import Ipmi
from hpcpower_collector.sensors.nvml import Nvml
from hpcpower_collector.sensors.rapl import Rapl
from hpcpower_collector.system import Clock, Problem

Opener = Callable[[Config, Clock], Sensor]

SENSORS: dict[str, Opener] = {
    "cray": Cray,
    "ipmi": Ipmi,
    "acpi": AcpiMeter,
    "rapl": Rapl,
    "grace": Grace,
    "nvml": Nvml,
    "amdgpu": AmdGpu,
}
METERS = ("cray", "ipmi", "acpi")

_FAILURES_BEFORE_REOPENING = 3
_LONGEST_PAUSE_S = 300.0


class Snapshot(NamedTuple):
    readings: list[Reading]
    complete: bool  # no component sensor that this node has is silent


class Poller:
    def __init__(self, name: str, opener: Opener, config: Config, clock: Clock) -> None:
        self.name = name
        self.absent = ""  # why, when the node has no such sensor
        self.standing_by = False
        self.period_s = max(config.sample_s, config.ipmi_period_s if name == "ipmi" else 0)
        self._open: Callable[[], Sensor] = lambda: opener(config, clock)
        self._clock = clock
        self._slack_s = config.sample_s / 2
        self._problem = Problem(f"sensor {name}")
        self._sensor: Sensor | None = None
        self._was_found = self._busy = False
        self._failures = 0
        self._asked_s = self._due_s = 0.0
        self._latest: tuple[float, list[Reading]] = (0.0, [])
        self._requests: SimpleQueue[SimpleQueue[None] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def ask(self, now_s: float, answers: SimpleQueue[None]) -> bool:
        """Starts a read if one is due. There is never more than one under way."""
        if self._busy or now_s + self._slack_s < self._due_s:
            return False
        self._busy, self._asked_s = True, now_s
        self._requests.put(answers)
        return True

    def readings(self, now_s: float) -> list[Reading]:
        read_s, readings = self._latest
        return readings if now_s - read_s < 3 * self.period_s else []

    def problem(self, now_s: float) -> str:
        if self._busy and not self.readings(now_s) and not self._problem.text:
            return f"no answer for {now_s - self._asked_s:.0f} s"
        return self._problem.text

    def stop(self) -> None:
        self._requests.put(None)

    def _serve(self) -> None:
        while (answers := self._requests.get()) is not None:
            self._poll()
            self._busy = False
            answers.put(None)
        self._close()

    def _poll(self) -> None:
        try:
            self._sensor = self._sensor or self._open()
            self._was_found, self.absent = True, ""
            readings = self._sensor.read()
            self._latest = self._clock(), readings
            problem = next((reading.problem for reading in readings if reading.problem), "")
            failed = bool(problem) and all(reading.power_w is None for reading in readings)
        except Exception as error:  # whatever a vendor's library does, the other sensors go on
            if isinstance(error, AbsentError) and not self._was_found:
                # Drivers are sometimes loaded after the collector starts.
                self.absent, self._due_s = str(error), self._clock() + 60
                return
            self.absent = ""
            problem, failed = str(error) if isinstance(error, CollectorError) else repr(error), True
        self._problem.set(problem)
        self._due_s = self._asked_s + self.period_s
        if failed:
            self._failures += 1
            if (excess := self._failures - _FAILURES_BEFORE_REOPENING) >= 0:
                self._due_s = self._clock() + min(self.period_s * 2 ** min(excess, 12), _LONGEST_PAUSE_S)
                if excess % 2 == 0:
                    self._close()
        elif any(reading.power_w for reading in self._latest[1]):
            self._failures = 0

    def _close(self) -> None:
        if self._sensor:
            self._sensor.close()
        self._sensor = None


class Sensors:
    def __init__(self, config: Config, clock: Clock, openers: Mapping[str, Opener] = SENSORS) -> None:
        self._clock = clock
        self._sample_s = config.sample_s
        self.pollers = [Poller(name, openers[name], config, clock) for name in SENSOR_NAMES if name in config.sensors]

    def read(self, wait_s: float, wait_for_slow: bool = False) -> Snapshot:
        """The newest readings, from one whole-node meter at most. An answer later than wait_s serves the next call."""
        now_s = self._clock()
        answers: SimpleQueue[None] = SimpleQueue()
        awaited = 0
        metered = False
        for poller in self.pollers:
            # A lesser meter is left alone: on some servers each read of the ACPI meter logs a kernel error.
            poller.standing_by = metered and poller.name in METERS
            if poller.standing_by:
                continue
            if wait_for_slow or poller.period_s <= self._sample_s:
                awaited += poller.ask(now_s, answers)
            else:
                poller.ask(now_s, SimpleQueue())
            metered = metered or (poller.name in METERS and _has_power(poller.readings(now_s)))
        deadline_s = time.monotonic() + wait_s
        with contextlib.suppress(Empty):
            for _ in range(awaited):
                answers.get(timeout=max(0, deadline_s - time.monotonic()))
        return self._snapshot(self._clock())

    def _snapshot(self, now_s: float) -> Snapshot:
        meter: list[Reading] = []
        components: list[Reading] = []
        complete = True
        for poller in self.pollers:
            readings = poller.readings(now_s)
            if poller.name not in METERS:
                components += readings
                complete = complete and bool(readings or poller.absent)
            elif not meter and _has_power(readings):
                meter = readings
        return Snapshot(meter + components, complete)

    def problems(self) -> dict[str, str]:
        """For each sensor in use; empty text when it works."""
        now_s = self._clock()
        return {p.name: p.problem(now_s) for p in self.pollers if not p.absent and not p.standing_by}

    def stop(self) -> None:
        for poller in self.pollers:
            poller.stop()


def _has_power(readings: list[Reading]) -> bool:
    return bool(readings) and readings[0].power_w is not None
