"""The [gpu_forecast] section of the configuration."""

import math
from dataclasses import dataclass

NETWORKS = ("rnn", "lstm", "transformer", "transformer-t")
MEMBERS = ("naive", "ridge", "analogue", "trees", *NETWORKS)
MODELS = ("auto", *MEMBERS)
TARGETS = ("power_w", "util_pct")
SHORTEST_STEP_S = 0.25
MAX_STEPS = 4000
PAPER_SIZES = {"patch": 1, "units": (128, 84, 64), "width": 256, "layers": 6, "heads": 8, "dropout": 0.1}


@dataclass(frozen=True)
class GpuSettings:
    enabled: bool = True
    model: str = "auto"  # for each target, the one of `members` that validates best
    members: tuple[str, ...] = ("naive", "ridge", "analogue", "trees", "lstm", "transformer-t")
    step_s: float = 1.0  # of the daemon's traces; a file keeps its own
    context: int = 360  # steps that a forecast sees
    horizon: int = 60  # steps ahead
    univariate: bool = False  # each target is forecast from its own past alone
    refit_s: float = 6 * 3600.0
    max_windows: int = 16_000  # in a fit
    patch: int = 12  # steps that a network reads at once
    units: tuple[int, ...] = (96, 64, 48)  # of the recurrent layers
    width: int = 48  # this and the next two size the Transformer
    layers: int = 2
    heads: int = 4
    dropout: float = 0.0
    epochs: int = 15
    train_s: float = 300.0  # the most CPU time for one network

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"model is one of {', '.join(MODELS)}, not {self.model!r}")
        if not self.members or not set(self.members) <= set(MEMBERS):
            raise ValueError(f"members lists one or more of {', '.join(MEMBERS)}, not {list(self.members)}")
        if not SHORTEST_STEP_S <= self.step_s < math.inf:
            raise ValueError(f"step_s must be {SHORTEST_STEP_S} seconds or more, not {self.step_s}")
        if not (self.horizon >= 1 and max(2 * self.horizon, 16) <= self.context <= MAX_STEPS):
            raise ValueError(f"horizon must be 1 or more, and context from 16 and twice the horizon to {MAX_STEPS}")
        for name in ("refit_s", "max_windows", "patch", "width", "layers", "heads", "epochs", "train_s"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}")
        if not self.units or min(self.units) < 1:
            raise ValueError(f"units lists the size of each recurrent layer, not {list(self.units)}")
        if self.patch > self.context or self.width % self.heads or not 0 <= self.dropout < 1:
            raise ValueError("patch must be at most the context, width a multiple of heads, and dropout a share")
