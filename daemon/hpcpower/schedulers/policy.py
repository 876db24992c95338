"""The text of the file that submit plugins read; docs/slurm-plugin.md describes it."""

from hpcpower.domain.budget import PartitionPolicy, PluginPolicy


def policy_text(policy: PluginPolicy, note_field: str) -> str:
    layers = ",".join(f"{total_w}:{nodes}" for total_w, nodes in policy.node_layers)
    lines = [
        "version=1",
        f"field={note_field}",
        f"licence={policy.licence}",
        f"limit_w={policy.limit_w}",
        f"trusted_uids={','.join(map(str, sorted(policy.trusted_uids)))}",
        f"het_components={policy.component_licences:d}",
        *([f"layers={layers}"] if layers else []),
        *(_partition(name, each) for name, each in (*sorted(policy.partitions.items()), ("*", policy.other))),
    ]
    return "\n".join(lines) + "\n"


def _partition(name: str, policy: PartitionPolicy) -> str:
    domains = ",".join(f"{licence}:{limit_w}" for licence, limit_w in sorted(policy.domain_limits_w.items()))
    return (
        f"partition={name} enforce={policy.enforce:d} node_w={policy.fallback_node_w} cpus={policy.cpus} "
        f"gpus={policy.gpus} nodes={policy.nodes}" + (f" domains={domains}" if domains else "")
    )
