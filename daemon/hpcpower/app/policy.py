"""What the daemon leaves for the submit plugin, which must hold the budget without it."""

import math
from collections.abc import Sequence

from hpcpower.app.core import Core
from hpcpower.budget.domains import Domain
from hpcpower.domain.budget import Budget, Mode, PartitionPolicy, PluginPolicy
from hpcpower.domain.hardware import UNKNOWN_NODE_CPUS
from hpcpower.domain.job import Request
from hpcpower.schedulers.policy import policy_text


def plugin_policy(core: Core, budget: Budget, enforced: Sequence[Domain]) -> PluginPolicy:
    site, per_node = core.site, f"{core.config.budget.licence}_per_node"

    def partition(name: str) -> PartitionPolicy:
        hardware, whole_node = core.machine.partitions.get(name, core.machine.other), Request(exclusive=True)
        return PartitionPolicy(
            enforce=bool(enforced) and budget.mode_of(name) is Mode.ENFORCE,
            fallback_node_w=max(math.ceil(hardware.above_idle_w(whole_node, hardware.peak_node_w(whole_node))), 1),
            cpus=site.partition(name).fewest_cpus or UNKNOWN_NODE_CPUS,
            gpus=hardware.gpus,
            nodes=len(site.partition(name).nodes) or len(core.node_states) or 1,
            domain_limits_w={domain.licence: domain.limit_w for domain in enforced[1:] if name in domain.partitions},
        )

    return PluginPolicy(
        licence=core.config.budget.licence,
        limit_w=enforced[0].limit_w if enforced else 0,
        trusted_uids=site.admin_uids,
        component_licences=site.component_licences,
        partitions={name: partition(name) for name in site.partitions},
        other=partition("*"),
        node_layers=site.layers.get(per_node, ()) if enforced and per_node in core.totals else (),
    )


def write_policy(core: Core, policy: PluginPolicy) -> None:
    text, path = policy_text(policy, core.config.scheduler.note_field).encode(), core.folder.policy
    if not path.exists() or path.read_bytes() != text:
        core.folder.write(path, text, 0o644)
