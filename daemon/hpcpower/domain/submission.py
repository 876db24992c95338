"""A job as it is asked for, before the scheduler has filled in what was left out."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Protocol

from hpcpower.domain.job import Request, normalise_request
from hpcpower.domain.site import Site

MAX_SCRIPT_BYTES = 16 * 1024


class Asked(Protocol):
    """The fields of the API's Submission; 0 and empty mean "not asked"."""

    user: bytes
    account: bytes
    partition: bytes
    qos: bytes
    name: bytes
    script: bytes
    min_nodes: int
    max_nodes: int
    tasks: int
    tasks_per_node: int
    cpus_per_task: int
    min_cpus: int
    gpus_per_job: int
    gpus_per_node: int
    gpus_per_task: int
    gpus_per_socket: int
    sockets_per_node: int
    mem_per_node_mb: int
    mem_per_cpu_mb: int
    time_limit_s: int
    exclusive: bool


class Submitted(NamedTuple):
    """What is remembered of a submission until the scheduler shows its job."""

    token: str
    time_s: float
    request: Request


@dataclass(frozen=True, slots=True)
class _Size:
    nodes: int
    cpus: int
    gpus: int


def text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def resolve(asked: Asked, site: Site, script_tokens: tuple[str, ...]) -> list[Request]:
    """The request as the scheduler would complete it, once for each partition that the job names."""
    names = dict.fromkeys(site.named(text(asked.partition)))
    # A name that the scheduler will refuse is not worth a prediction of its own.
    known = [name for name in names if name in site.partitions] or [next(iter(names))]
    return [_in_partition(asked, name, site, script_tokens) for name in known]


def _size(asked: Asked, name: str, site: Site) -> _Size:
    partition = site.partition(name)
    per_task = asked.cpus_per_task or 1
    gpus_per_node = asked.gpus_per_node or asked.gpus_per_socket * (asked.sockets_per_node or partition.sockets)
    gpus = asked.gpus_per_job or asked.gpus_per_task * (asked.tasks or 1)
    # Given a range, Slurm takes as many nodes as it can.
    nodes = min(asked.max_nodes, len(partition.nodes) or asked.max_nodes)
    if not nodes:
        cpus = max(asked.tasks * per_task, asked.min_cpus)
        nodes = max(
            ceil(asked.tasks / asked.tasks_per_node) if asked.tasks_per_node else 1,
            ceil(cpus / partition.fewest_cpus) if partition.fewest_cpus else 1,
            ceil(gpus / partition.gpus) if partition.gpus else 1,
        )
    nodes = max(nodes, asked.min_nodes, 1)
    tasks = asked.tasks or nodes * (asked.tasks_per_node or 1)
    return _Size(
        nodes,
        max(tasks * per_task, asked.min_cpus, nodes),
        max(asked.gpus_per_job, gpus_per_node * nodes, asked.gpus_per_task * tasks),
    )


def _in_partition(asked: Asked, name: str, site: Site, script_tokens: tuple[str, ...]) -> Request:
    partition, size = site.partition(name), _size(asked, name, site)
    mem_mb = (
        asked.mem_per_node_mb * size.nodes
        or asked.mem_per_cpu_mb * size.cpus
        or (partition.default_mem_per_cpu_mb or 0) * size.cpus
        or (partition.default_mem_per_node_mb or partition.mem_mb or 0) * size.nodes
    )
    return normalise_request(
        user=text(asked.user),
        account=text(asked.account),
        partition=name,
        qos=text(asked.qos),
        name=text(asked.name),
        nodes=size.nodes,
        cpus=size.cpus,
        gpus=size.gpus,
        mem_mb=mem_mb,
        time_limit_s=asked.time_limit_s or partition.default_time_s,
        exclusive=asked.exclusive or partition.exclusive,
        script_tokens=script_tokens,
    )
