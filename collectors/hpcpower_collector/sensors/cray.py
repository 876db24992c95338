"""The node's energy counter on HPE Cray systems. It includes the accelerators."""

from hpcpower_collector.config import Config
from hpcpower_collector.errors import AbsentError, CollectorError
from hpcpower_collector.sensors.base import EnergyCounter, Part, Reading
from hpcpower_collector.system import Clock, read_text, text_or_empty


class Cray:
    def __init__(self, config: Config, clock: Clock) -> None:
        self._folder = config.sysfs_root / "cray/pm_counters"
        if not (self._folder / "energy").exists():
            raise AbsentError(f"no {self._folder}/energy")
        self._clock = clock
        self._counter = EnergyCounter(Part.NODE, "pm_counters")
        self._startup = self._freshness = ""

    def read(self) -> list[Reading]:
        startup, freshness = text_or_empty(f"{self._folder}/startup"), text_or_empty(f"{self._folder}/freshness")
        stale = freshness and freshness == self._freshness
        if startup != self._startup:
            self._counter.restart()
        self._startup, self._freshness = startup, freshness
        if stale:
            return [Reading(Part.NODE, "pm_counters", None, problem="pm_counters are no longer updated")]
        try:
            # "4711 J 1700000000123456 us". Older systems give no time.
            joules, _, *stamp = read_text(f"{self._folder}/energy").split()
            return [self._counter.update(int(joules), int(stamp[0]) / 1e6 if stamp else self._clock())]
        except (OSError, ValueError) as error:
            raise CollectorError(f"cannot read {self._folder}/energy: {error}") from error

    def close(self) -> None:
        pass
