"""A job as it is asked for, before the scheduler has filled in what was left out."""

from math import ceil
from typing import NamedTuple

from hpcpower.domain.job import Request, normalise_request
from hpcpower.domain.site import Partition, Site

MAX_SCRIPT_BYTES = 16 * 1024


class Ask(NamedTuple):
    """The fields of the API's Submission; 0 and empty mean "not asked"."""

    user: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    name: str = ""
    min_nodes: int = 0
    max_nodes: int = 0
    tasks: int = 0
    tasks_per_node: int = 0
    cpus_per_task: int = 0
    min_cpus: int = 0
    gpus_per_job: int = 0
    gpus_per_node: int = 0
    gpus_per_task: int = 0
    gpus_per_socket: int = 0
    sockets_per_node: int = 0
    mem_per_node_mb: int = 0
    mem_per_cpu_mb: int = 0
    time_limit_s: int = 0
    exclusive: bool = False


class Submitted(NamedTuple):
    """What is remembered of a submission until the scheduler shows its job."""

    token: str
    time_s: float
    request: Request


def resolve(ask: Ask, site: Site, script_tokens: tuple[str, ...] = ()) -> list[Request]:
    """The request as the scheduler would complete it, once for each partition that the job names."""
    names = dict.fromkeys(site.named(ask.partition))
    # A name that the scheduler will refuse is not worth a prediction of its own.
    known = [name for name in names if name in site.partitions] or [next(iter(names))]
    return [_completed(ask, name, site.partition(name), script_tokens) for name in known]


def _nodes(ask: Ask, partition: Partition) -> int:
    if ask.max_nodes:  # given a range, Slurm takes as many as it can
        return max(min(ask.max_nodes, len(partition.nodes) or ask.max_nodes), ask.min_nodes)
    cpus = max(ask.tasks * (ask.cpus_per_task or 1), ask.min_cpus)
    gpus = ask.gpus_per_job or ask.gpus_per_task * ask.tasks
    return max(
        ask.min_nodes,
        ceil(ask.tasks / ask.tasks_per_node) if ask.tasks_per_node else 0,
        ceil(cpus / partition.fewest_cpus) if partition.fewest_cpus else 0,
        ceil(gpus / partition.gpus) if partition.gpus else 0,
        1,
    )


def _completed(ask: Ask, name: str, partition: Partition, script_tokens: tuple[str, ...]) -> Request:
    nodes = _nodes(ask, partition)
    tasks = ask.tasks or nodes * (ask.tasks_per_node or 1)
    cpus = max(tasks * (ask.cpus_per_task or 1), ask.min_cpus, nodes)
    gpus_per_node = ask.gpus_per_node or ask.gpus_per_socket * (ask.sockets_per_node or partition.sockets)
    mem_mb = (
        ask.mem_per_node_mb * nodes
        or ask.mem_per_cpu_mb * cpus
        or (partition.default_mem_per_cpu_mb or 0) * cpus
        or (partition.default_mem_per_node_mb or partition.mem_mb or 0) * nodes
    )
    return normalise_request(
        user=ask.user,
        account=ask.account,
        partition=name,
        qos=ask.qos,
        name=ask.name,
        nodes=nodes,
        cpus=cpus,
        gpus=max(ask.gpus_per_job, gpus_per_node * nodes, ask.gpus_per_task * tasks),
        mem_mb=mem_mb,
        time_limit_s=ask.time_limit_s or partition.default_time_s,
        exclusive=ask.exclusive or partition.exclusive,
        script_tokens=script_tokens,
    )
