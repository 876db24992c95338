"""Which nodes bear on each other: those that share a job, follow each other's jobs, or share a switch."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpcpower.learning.forest import Array

SELF, SHARED_JOB, DEPENDENCY, RACK = range(4)
KINDS = 4
# A large job or rack would otherwise add edges by the square of its size.
LINKS = {SHARED_JOB: 3, DEPENDENCY: 2, RACK: 4}


class Stint(NamedTuple):
    """A job's stay on its nodes."""

    job_id: str
    nodes: tuple[str, ...]
    start_s: float
    end_s: float  # infinite while it runs
    after: tuple[str, ...] = ()  # the jobs that it waited for


def in_rack_order(nodes: Sequence[str]) -> list[str]:
    """n2 before n10."""
    return sorted(nodes, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(12), name), name))


def rack_of(node: str, switches: Mapping[str, str]) -> str:
    """Its switch, or else its name without the last number: r3n12 is in r3n."""
    return switches.get(node) or re.sub(r"\d+\D*$", "", node)


class Graph:
    def __init__(self, nodes: Sequence[str], switches: Mapping[str, str], stints: Sequence[Stint]) -> None:
        number = {node: n for n, node in enumerate(nodes)}
        placed = [[number[node] for node in stint.nodes if node in number] for stint in stints]
        runs = defaultdict(list)
        for stint, members in zip(stints, placed, strict=True):
            runs[stint.job_id].append((stint.start_s, members))
        edges: list[list[tuple[float, ...]]] = [[(n, SELF, -np.inf, np.inf)] for n in range(len(nodes))]

        def link(members: list[int], others: list[int], kind: int, start_s: float, end_s: float) -> None:
            for place, node in enumerate(members if others else ()):
                near = dict.fromkeys(others[(place + n + 1) % len(others)] for n in range(LINKS[kind]))
                edges[node] += [(other, kind, start_s, end_s) for other in near if other != node]

        for stint, members in zip(stints, placed, strict=True):
            link(members, members, SHARED_JOB, stint.start_s, stint.end_s)
            earlier = [n for job in stint.after for began_s, own in runs[job] if began_s <= stint.start_s for n in own]
            link(members, earlier, DEPENDENCY, stint.start_s, stint.end_s)
        racks = defaultdict(list)
        for node, n in number.items():
            racks[rack_of(node, switches)].append(n)
        for members in racks.values():
            link(members, members, RACK, -np.inf, np.inf)
        self._edges = [np.array(own) for own in edges]

    def neighbours(self, nodes: Array, times_s: Array, most: int) -> tuple[Array, Array]:
        """(rows, most) each: the node itself and then its neighbours at that time, and each edge's kind or -1."""
        found, kinds = np.repeat(nodes[:, None], most, axis=1), np.full((len(nodes), most), -1)
        order = np.argsort(nodes, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(nodes[order])) + 1) if len(nodes) else ():
            other, kind, start_s, end_s = self._edges[nodes[rows[0]]].T
            absent = (times_s[rows, None] < start_s) | (times_s[rows, None] >= end_s)
            first = np.argsort(absent, axis=1, kind="stable")[:, :most]
            lacking = np.take_along_axis(absent, first, axis=1)
            found[rows, : first.shape[1]] = np.where(lacking, nodes[rows, None], other[first])
            kinds[rows, : first.shape[1]] = np.where(lacking, -1, kind[first])
        return found, kinds
