"""The whole node from its BMC: DCMI through ipmitool or FreeIPMI, or a watts sensor. It only ever reads."""

import os
import re
import subprocess
from collections.abc import Callable

from hpcpower_collector.config import Config
from hpcpower_collector.errors import AbsentError, CollectorError
from hpcpower_collector.sensors.base import Part, Reading, checked
from hpcpower_collector.system import Clock

# Other sensors in watts are for one supply, CPU or riser.
_WHOLE_NODE = re.compile(r"pwr consumption|power meter|(total|sys|system|node)[ _]?(power|pwr)", re.IGNORECASE)


def parse_dcmi(output: str) -> float:
    """The present reading only: the minimum, maximum and average cover a period that the BMC picks."""
    power = re.search(r"(?:Instantaneous power reading|Current Power)\s*:\s*([0-9]{1,9}) Watts", output, re.IGNORECASE)
    state = re.search(r"(?:Power reading state is|Power Measurement)\s*:\s*(.*\S)", output, re.IGNORECASE)
    if not power or not state:
        raise CollectorError("the BMC's answer has no DCMI power reading")
    if state[1].lower() not in ("activated", "active"):
        raise CollectorError(f"the BMC marks its DCMI power reading {state[1]!r}")
    return float(power[1])


def parse_watts_sensors(output: str) -> dict[str, float]:
    """Rows of `ipmitool -c sdr`, such as `Pwr Consumption,300,Watts,ok`."""
    rows = re.findall(r"^(.+),([0-9]+(?:\.[0-9]+)?),Watts,(?!ns)", output, re.MULTILINE)
    return {name.strip(): float(watts) for name, watts in rows}


class Ipmi:
    def __init__(self, config: Config, clock: Clock) -> None:
        if not config.ipmi_options and not any((config.sysfs_root / "class/ipmi").glob("ipmi*")):
            raise AbsentError(f"no device in {config.sysfs_root}/class/ipmi; is ipmi_devintf loaded?")
        self._timeout_s = config.ipmi_timeout_s
        self._ipmitool = ("ipmitool", *config.ipmi_options)
        self._sensor = config.ipmi_sensor
        methods: dict[str, Callable[[], float]] = {}
        if not self._sensor:
            methods["ipmitool dcmi"] = lambda: parse_dcmi(self._run(*self._ipmitool, "dcmi", "power", "reading"))
            if not config.ipmi_options:
                methods["ipmi-dcmi"] = lambda: parse_dcmi(self._run("ipmi-dcmi", "--get-system-power-statistics"))
        methods["ipmitool sdr"] = self._watts_sensor
        # Sources on one BMC disagree, so the first that works is kept.
        failures = []
        for self._name, self._method in methods.items():
            try:
                if not (problem := self.read()[0].problem):
                    return
            except CollectorError as error:
                problem = str(error)
            failures.append(f"{self._name}: {problem}")
        raise CollectorError("; ".join(failures))

    def read(self) -> list[Reading]:
        return [checked(Part.NODE, self._name, self._method())]

    def close(self) -> None:
        pass

    def _watts_sensor(self) -> float:
        query = ("get", self._sensor) if self._sensor else ("list", "full")
        sensors = parse_watts_sensors(self._run(*self._ipmitool, "-c", "sdr", *query))
        self._sensor = self._sensor or next(filter(_WHOLE_NODE.fullmatch, sensors), "")
        if not self._sensor:
            found = ", ".join(sensors) or "none"
            raise CollectorError(f"no sensor is known to cover the node; set ipmi_sensor (sensors in watts: {found})")
        if self._sensor not in sensors:
            raise CollectorError(f"the sensor {self._sensor!r} gives no reading in watts")
        return sensors[self._sensor]

    def _run(self, *command: str) -> str:
        # Messages name the program alone, since its options may hold a key.
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=self._timeout_s,
                env={**os.environ, "LC_ALL": "C"},
            )
        except subprocess.TimeoutExpired:
            raise CollectorError(f"{command[0]} did not answer in {self._timeout_s:g} s") from None
        except OSError as error:
            raise CollectorError(f"cannot run {command[0]} ({error.strerror}); is it installed?") from error
        if done.returncode:
            raise CollectorError(f"{command[0]} failed: {' '.join(done.stderr.split())[:200]}")
        return done.stdout
