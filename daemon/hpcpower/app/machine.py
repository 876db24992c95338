"""Each partition's hardware: what the site has stated, else what the scheduler and the collectors show."""

from collections.abc import Mapping

from hpcpower.app.config import Config, NodeRatings
from hpcpower.domain.hardware import Hardware, Machine
from hpcpower.domain.site import Site


def describe_machine(config: Config, site: Site, measured_idle_w: Mapping[str, float]) -> Machine:
    def hardware(name: str) -> Hardware:
        own, shared = config.hardware.partitions.get(name, NodeRatings()), config.hardware
        idle_w = next(w for w in (own.idle_node_w, shared.idle_node_w, measured_idle_w.get(name), 0.0) if w is not None)
        partition = site.partition(name)
        return Hardware(partition.cpus, partition.gpus, idle_w, own.rated_node_w or shared.rated_node_w)

    names = {*site.partitions, *config.hardware.partitions}
    return Machine({name: hardware(name) for name in names}, hardware(""), site.default_partition)
