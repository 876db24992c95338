"""The budget as administrators have set it. Watts are at the site's metering point."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

WHOLE_MACHINE = ""  # the name of the domain that holds every node
MAX_BUDGET_W = 2**31 - 1  # Slurm's largest licence count


class Mode(StrEnum):
    ANNOTATE = "annotate"
    SHADOW = "shadow"
    ENFORCE = "enforce"


@dataclass(frozen=True)
class Window:
    """A time of lower power. A daily one comes again at the same time on the local clock."""

    start_s: float
    end_s: float
    watts: float
    daily: bool = False
    number: int = 0


@dataclass(frozen=True)
class Budget:
    watts: Mapping[str, float] = field(default_factory=dict)  # by power domain
    mode: Mode | None = None  # None until an administrator has chosen
    partition_modes: Mapping[str, Mode] = field(default_factory=dict)
    windows: tuple[Window, ...] = ()
    overrides: Mapping[str, float] = field(default_factory=dict)  # by job id: the most that it reserves to start

    def mode_of(self, partition: str) -> Mode:
        if not self.watts:
            return Mode.ANNOTATE
        return self.partition_modes.get(partition) or self.mode or Mode.ANNOTATE


class Drain(NamedTuple):
    """Watts that a job must leave free if its time limit reaches into this interval."""

    start_s: int
    end_s: int
    watts: int


class PartitionPolicy(NamedTuple):
    enforce: bool
    fallback_node_w: int
    cpus: int
    gpus: int
    nodes: int
    domain_limits_w: Mapping[str, int] = {}  # by licence


class PluginPolicy(NamedTuple):
    """All that the submit plugin needs to know when the daemon does not answer."""

    licence: str
    limit_w: int  # 0: write no licence
    trusted_uids: frozenset[int]
    component_licences: bool
    partitions: Mapping[str, PartitionPolicy]
    other: PartitionPolicy
    node_layers: tuple[tuple[int, int], ...] = ()  # of the hierarchical resource LICENCE_per_node
