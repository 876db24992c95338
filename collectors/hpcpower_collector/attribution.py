"""Divides a node's power between its jobs. docs/collector.md gives the formula and its limits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Until the node has been seen without jobs, power is taken to rise in a line with CPU use from this part of its peak.
ASSUMED_IDLE_OF_PEAK = 0.4


class Power(NamedTuple):
    node_w: float
    cpu_w: float  # packages and DRAM; 0 when they are not measured
    gpu_w: Mapping[str, float]

    @property
    def rest_w(self) -> float:
        return max(0.0, self.node_w - self.cpu_w - sum(self.gpu_w.values()))


class Idle(NamedTuple):
    node_w: float
    cpu_w: float
    rest_w: float


class Claim(NamedTuple):
    presence: float  # the part of the interval that the job was here; the other figures hold while it was
    cpu_share: float
    share: float
    cpu_cores: float
    gpus: Mapping[str, float]


def assumed_idle(power: Power, cpu_load: float) -> Idle:
    part = ASSUMED_IDLE_OF_PEAK / (ASSUMED_IDLE_OF_PEAK + (1 - ASSUMED_IDLE_OF_PEAK) * min(1.0, cpu_load))
    # With a CPU sensor the rest is fans, disks and boards, which change little.
    return Idle(power.node_w, power.cpu_w * part, power.rest_w * (1 if power.cpu_w else part))


def attribute(power: Power, idle: Idle, claims: Sequence[Claim], system_cores: float) -> tuple[list[float], float]:
    """Each job's mean watts while it was present, and the watts of the interval that are no job's."""
    presences = [claim.presence for claim in claims]
    by_cpus = _at_most_whole([claim.cpu_share * claim.presence for claim in claims])
    by_share = _at_most_whole([claim.share * claim.presence for claim in claims])
    # The system's own work is spread by allocation, so a job that holds the whole node is given all of it.
    busy_cores = system_cores + sum(claim.cpu_cores * claim.presence for claim in claims)
    by_use = by_cpus
    if busy_cores > 1e-6:
        by_use = [
            (claim.cpu_cores * claim.presence + system_cores * part) / busy_cores
            for claim, part in zip(claims, by_cpus, strict=True)
        ]

    cpu_idle_w, rest_idle_w = min(idle.cpu_w, power.cpu_w), min(idle.rest_w, power.rest_w)
    parts_w = [
        gpu_w + cpu_idle_w * held + (power.cpu_w - cpu_idle_w) * used
        for gpu_w, held, used in zip(_gpu_watts(power, claims), by_cpus, by_use, strict=True)
    ]
    # Fans and supply losses follow the measured parts. With no CPU sensor, the rest is mostly the CPUs.
    measured_w = power.cpu_w + sum(power.gpu_w.values())
    by_heat = [part_w / measured_w for part_w in parts_w] if power.cpu_w else by_use
    # A meter that lags can read less than its parts.
    scale = power.node_w / measured_w if measured_w > power.node_w else 1.0
    jobs_w = [
        part_w * scale + rest_idle_w * held + (power.rest_w - rest_idle_w) * heat
        for part_w, held, heat in zip(parts_w, by_share, by_heat, strict=True)
    ]
    while_present_w = [job_w / presence for job_w, presence in zip(jobs_w, presences, strict=True)]
    return while_present_w, max(0.0, power.node_w - sum(jobs_w))


def _at_most_whole(parts: list[float]) -> list[float]:
    total = max(1.0, sum(parts))
    return [part / total for part in parts]


def _gpu_watts(power: Power, claims: Sequence[Claim]) -> list[float]:
    """A GPU's power goes to its holders by their parts, for as long as any of them was here."""
    watts = [0.0] * len(claims)
    for uuid, gpu_w in power.gpu_w.items():
        holders = [(n, claim) for n, claim in enumerate(claims) if claim.gpus.get(uuid)]
        held = min(1.0, sum(claim.presence for _, claim in holders))
        total = sum(claim.gpus[uuid] * claim.presence for _, claim in holders)
        for n, claim in holders:
            watts[n] += gpu_w * held * claim.gpus[uuid] * claim.presence / total
    return watts
