"""The [load_forecast] section of the configuration."""

import math
from dataclasses import dataclass

MEMBERS = ("persistence", "trees", "hybrid")
MODELS = ("auto", *MEMBERS)
METRICS = ("cpu", "mem", "io_kbs", "power_w", "runtime_s")
BRANCHES = ("informer", "lstm", "gnn")
PARTS = (*BRANCHES, "self-attention", "cross-attention", "uncertainty", "temporal", "cross-modal", "entropy")
MAX_STEPS = 10_000
PAPER_SIZES = {"context": 2016, "patch": 1, "width": 512, "layers": 3, "heads": 8}


@dataclass(frozen=True)
class LoadSettings:
    enabled: bool = True
    model: str = "auto"  # for each metric, the one of `members` that validates best
    members: tuple[str, ...] = MEMBERS
    step_s: int = 300  # of the daemon's series; a file keeps its own
    horizon: int = 12  # steps ahead
    keep_days: float = 14.0
    memory_mb: int = 128  # for the daemon's series, which are shortened to fit
    refit_s: float = 86400.0
    max_windows: int = 30_000  # in a fit
    context: int = 288  # steps that the Informer sees
    recent: int = 24  # steps that the LSTM sees
    patch: int = 12  # steps that the Informer reads at once
    width: int = 32
    layers: int = 2
    heads: int = 4
    without: tuple[str, ...] = ()  # parts of the hybrid to leave out
    epochs: int = 6
    train_s: float = 300.0  # the most CPU time for the network

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"model is one of {', '.join(MODELS)}, not {self.model!r}")
        if not self.members or not set(self.members) <= set(MEMBERS):
            raise ValueError(f"members lists one or more of {', '.join(MEMBERS)}, not {list(self.members)}")
        if not set(self.without) <= set(PARTS) or set(BRANCHES) <= set(self.without):
            raise ValueError(f"without lists some of {', '.join(PARTS)}, and must leave one of the first three")
        sizes = ("step_s", "keep_days", "memory_mb", "refit_s", "max_windows", "patch", "width", "layers", "heads")
        for name in (*sizes, "epochs", "train_s"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}")
        if not 1 <= self.horizon <= 288:
            raise ValueError(f"horizon is a number of steps from 1 to 288, not {self.horizon}")
        if self.recent < 2 or not max(self.recent, self.patch) <= self.context <= MAX_STEPS:
            raise ValueError(f"recent must be 2 or more, and context from recent and patch up to {MAX_STEPS}")
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
