"""Slurm's partitions, nodes and settings."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpcpower.domain.budget import MAX_BUDGET_W
from hpcpower.domain.site import NodeState, Partition, Site, Survey
from hpcpower.formats.slurm_fields import duration_s, expand_nodes, gpu_count
from hpcpower.schedulers.commands import RefusedError, Runner
from hpcpower.schedulers.slurm.text import WHOLE_NODES, number, records, table, value

_NODE_FIELDS = ("NodeList", "PartitionName", "CPUsState", "Sockets", "Memory", "Gres", "StateComplete", "Features")


class _Node(NamedTuple):
    name: str
    cpus: int
    sockets: int
    mem_mb: int
    gpus: int
    features: str


def read_settings(run: Runner) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += (.*)$", run(["scontrol", "show", "config"]), re.MULTILINE))


def read_qos_preemption(run: Runner) -> dict[str, frozenset[str]]:
    rows = run(["sacctmgr", "--noheader", "--parsable2", "show", "qos", "format=name,preempt"]).splitlines()
    pairs = (row.partition("|") for row in rows)
    return {name: frozenset(victims.split(",")) for name, _, victims in pairs if victims}


def read_licence_rows(run: Runner) -> list[dict[str, str]]:
    return records(run(["scontrol", "--oneliner", "show", "licenses"]), "LicenseName")


def read_layers(run: Runner, version: str) -> dict[str, tuple[tuple[int, int], ...]]:
    """Of the hierarchical resources that are counted per node. Before 25.11.7 a requeued job loses its licences."""
    layers: dict[str, set[tuple[int, int]]] = defaultdict(set)
    for row in read_licence_rows(run) if list(map(int, re.findall(r"\d+", version))) >= [25, 11, 7] else ():
        if row.get("Mode") == "3":
            layers[row["LicenseName"]].add((min(number(row["Total"]), MAX_BUDGET_W), len(expand_nodes(row["Nodes"]))))
    return {name: tuple(sorted(kinds)) for name, kinds in layers.items()}


def read_switches(run: Runner, settings: Mapping[str, str]) -> dict[str, str]:
    """Each node's leaf switch, or its block."""
    if not settings.get("TopologyPlugin", "").endswith(("tree", "block")):
        return {}
    try:
        shown = run(["scontrol", "show", "topology"])
    except RefusedError:
        return {}
    leaves = [(row["SwitchName"], row) for row in records(shown, "SwitchName") if row.get("Level") == "0"]
    leaves += [(row["BlockName"], row) for row in records(shown, "BlockName")]
    return {node: name for name, row in leaves for node in expand_nodes(row.get("Nodes", ""))}


def read_survey(run: Runner, settings: Mapping[str, str], qos_preempts: Mapping[str, frozenset[str]]) -> Survey:
    members: dict[str, list[_Node]] = defaultdict(list)
    states = {}
    gpus_of: dict[str, int] = {}
    for row in table(run, ["sinfo", "--all", "--Node"], _NODE_FIELDS):
        name, partition, cpus, sockets, mem_mb, gres, state, features = row
        busy, free, _, total = map(number, cpus.split("/"))
        if gres not in gpus_of:
            gpus_of[gres] = gpu_count(gres)
        members[partition].append(_Node(name, total, number(sockets), number(mem_mb), gpus_of[gres], value(features)))
        states[name] = NodeState("powered_down" not in state.lower(), free, busy)
    shown = records(run(["scontrol", "--oneliner", "--all", "show", "partition"]), "PartitionName")
    version = settings.get("SLURM_VERSION", "")
    site = Site(
        cluster=settings.get("ClusterName", ""),
        version=version,
        partitions={
            row["PartitionName"]: _partition(row, members[row["PartitionName"]], shown, settings) for row in shown
        },
        default_partition=next((row["PartitionName"] for row in shown if row.get("Default") == "YES"), ""),
        accounting="slurmdbd" in settings.get("AccountingStorageType", ""),
        counts_gpus="gres/gpu" in settings.get("AccountingStorageTRES", "").split(","),
        admin_uids=frozenset({0, *map(int, re.findall(r"\((\d+)\)", settings.get("SlurmUser", "")))}),
        qos_preempts=qos_preempts,
        component_licences=version < "23.02",
    )
    return Survey(site, states)


def _partition(
    row: Mapping[str, str], nodes: Sequence[_Node], others: Sequence[Mapping[str, str]], settings: Mapping[str, str]
) -> Partition:
    own_memory = any(number(row.get(key, "")) for key in ("DefMemPerCPU", "DefMemPerNode"))
    memory = row if own_memory else settings
    by_tier = "partition_prio" in settings.get("PreemptType", "")
    cpus, mem_mb, gpus = (
        max((getattr(node, size) for node in nodes), default=0) for size in ("cpus", "mem_mb", "gpus")
    )
    largest = [node for node in nodes if (node.cpus, node.mem_mb, node.gpus) == (cpus, mem_mb, gpus)]
    return Partition(
        nodes=frozenset(node.name for node in nodes),
        cpus=cpus or None,
        fewest_cpus=min((node.cpus for node in nodes), default=None),
        gpus=gpus,
        sockets=max((node.sockets for node in nodes), default=1),
        mem_mb=mem_mb or None,
        default_time_s=duration_s(row.get("DefaultTime", "")) or duration_s(row.get("MaxTime", "")),
        default_mem_per_cpu_mb=number(memory.get("DefMemPerCPU", "")) or None,
        default_mem_per_node_mb=number(memory.get("DefMemPerNode", "")) or None,
        exclusive=row.get("OverSubscribe") == "EXCLUSIVE"
        or row.get("Exclusive") in WHOLE_NODES
        or "linear" in settings.get("SelectType", ""),
        features=dict(Counter(name for node in largest for name in node.features.split(",") if name)),
        preempts=frozenset(
            other["PartitionName"]
            for other in others
            if by_tier and other["PreemptMode"] != "OFF" and int(other["PriorityTier"]) < int(row["PriorityTier"])
        ),
    )
