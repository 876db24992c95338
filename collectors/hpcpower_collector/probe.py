"""What this node can measure, and why not the rest. It changes nothing, so it can run beside the collector."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hpcpower_collector.config import SENSOR_NAMES, Config
from hpcpower_collector.errors import AbsentError, CollectorError
from hpcpower_collector.folding import Frame, fold
from hpcpower_collector.jobs.cgroups import Cgroups
from hpcpower_collector.sensors.base import Part, Reading
from hpcpower_collector.sensors.polling import METERS, SENSORS, Snapshot
from hpcpower_collector.system import names_in, uptime_s


def probe(config: Config) -> dict[str, Any]:
    with ThreadPoolExecutor(len(SENSOR_NAMES)) as pool:
        trials = dict(zip(SENSOR_NAMES, pool.map(lambda name: _try(name, config), SENSOR_NAMES), strict=True))
    readings = [reading for _, _, found in trials.values() for reading in found]
    meter = [reading for reading in readings if reading.part is Part.NODE and reading.power_w][:1]
    parts = [reading for reading in readings if reading.part is not Part.NODE]
    complete = all(state != "failed" for name, (state, _, _) in trials.items() if name not in METERS)
    folded = fold([Frame(0, 1, Snapshot(meter + parts, complete))], config.rest_of_node_w)
    cgroups = Cgroups(config.cgroup_root, config.proc_root, config.node)
    noticed = {name.partition(".")[0] for name in names_in(config.notice_dir / config.node) if name.endswith(".start")}
    return {
        "node": config.node,
        "node_w": round(folded.power.node_w, 1) if folded.power else None,
        "scope": ("node" if folded.whole_node else "components") if folded.power else None,
        "sensors": [
            {"name": name, "state": state, "reason": reason, "devices": [_describe(reading) for reading in found]}
            for name, (state, reason, found) in trials.items()
        ],
        "jobs": sorted(noticed | {job_id for job_id, cgroup in cgroups.scan({}).items() if cgroup.populated()}),
        "cgroups": cgroups.hierarchy or None,
    }


def _try(name: str, config: Config) -> tuple[str, str, list[Reading]]:
    if name not in config.sensors:
        return "off", "not in the `sensors` setting", []
    try:
        sensor = SENSORS[name](config, uptime_s)
        try:
            sensor.read()
            time.sleep(min(config.sample_s, 1))
            readings = sensor.read()
        finally:
            sensor.close()
    except CollectorError as error:
        return "absent" if isinstance(error, AbsentError) else "failed", str(error), []
    problems = "; ".join(reading.problem for reading in readings if reading.problem)
    return "failed" if problems else "ok", problems, readings


def _describe(reading: Reading) -> dict[str, Any]:
    power_w = reading.power_w and round(reading.power_w, 1)
    gpu = reading.gpu._asdict() if reading.gpu else {}
    return {"device": reading.device, "part": reading.part.value, "power_w": power_w, **gpu}


def as_text(found: dict[str, Any]) -> str:
    lines = []
    for sensor in found["sensors"]:
        lines.append(f"{sensor['name']:<7} {sensor['state']:<7} {sensor['reason']}".rstrip())
        for device in sensor["devices"]:
            watts = "missing" if device["power_w"] is None else f"{device['power_w']:.1f} W"
            lines.append(f"{'':<15} {device['device']:<40} {watts:>9}")
    if found["node_w"] is None:
        summary = "no power figure; mend the failed sensors, or leave them out of the `sensors` setting"
        summary = summary if any(s["state"] == "failed" for s in found["sensors"]) else "no power sensor"
    elif found["scope"] == "node":
        summary = f"{found['node_w']:.0f} W for the whole node"
    else:
        summary = f"{found['node_w']:.0f} W for components only; set rest_of_node_w to cover the whole node"
    lines += ["", f"{found['node']}: {summary}", f"job cgroups: {found['cgroups'] or 'none yet'}"]
    return "\n".join([*lines, f"jobs: {', '.join(found['jobs']) or 'none'}"])
