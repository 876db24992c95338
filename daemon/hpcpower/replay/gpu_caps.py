"""What caps would have freed and clipped on recorded traces, divided by the collector's own rule."""

from typing import Any

import numpy as np

from hpcpower.learning.forest import Array
from hpcpower_collector.caps.plan import Range, share_out

GPUS_PER_CAP = 8
CUTS = (0.1, 0.2, 0.3)
# Traces do not say how low a limit can be set. This is about so for an RTX 3090, an A100 or an H100.
LOWEST_LIMIT_SHARE = 0.3


def compare_caps(demand_w: Array, peak_w: Array, rated_w: float) -> list[dict[str, Any]]:
    """Each window is a GPU. They are dealt into groups under one cap, which is shared out by forecast or evenly."""
    known = ~np.isnan(peak_w) & ~np.isnan(demand_w).all(axis=1)
    if not known.any():
        return []
    order = np.random.default_rng(0).permutation(np.flatnonzero(known))
    demand_w, span = demand_w[order], Range(LOWEST_LIMIT_SHARE * rated_w, rated_w)
    needs_w = np.clip(np.ceil(peak_w[order]), *span)
    groups = np.array_split(needs_w, max(len(needs_w) // GPUS_PER_CAP, 1))
    cases = {"at each bound": needs_w}
    for cut in CUTS:
        cases[f"{cut:.0%} off"] = np.concatenate([_limits(group, span, 1 - cut) for group in groups])

    def clipped_w(limits_w: Array) -> float:
        return float(np.nanmean(np.maximum(demand_w - limits_w.reshape(-1, 1), 0)))

    return [
        {
            "cap": name,
            "freed_w": float(rated_w - limits_w.mean()),
            "clipped_w": clipped_w(limits_w),
            "uniform_clipped_w": clipped_w(limits_w.mean(keepdims=True)),
        }
        for name, limits_w in cases.items()
    ]


def _limits(needs_w: Array, span: Range, share: float) -> list[float]:
    by_gpu = {str(number): float(need_w) for number, need_w in enumerate(needs_w)}
    return list(share_out(share * span.high_w * len(by_gpu), dict.fromkeys(by_gpu, span), by_gpu).values())
