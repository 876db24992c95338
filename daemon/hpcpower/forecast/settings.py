"""The [forecast] section of the configuration."""

from dataclasses import dataclass

DEFAULT = "default"
PAPER_MODELS = ("tpc", "prob", "ctpc", "vrnn", "integ")
MODELS = (DEFAULT, *PAPER_MODELS, "persistence")
NEED_TORCH = ("vrnn", "integ")
MAX_STEP_S = 3600
MAX_STEPS = 24


@dataclass(frozen=True)
class ForecastSettings:
    model: str = DEFAULT
    step_s: int = 300
    steps: int = 6  # how many steps ahead
    network: bool = True  # whether the default model uses a network where torch is installed
    raise_reservations: bool = True  # ahead of a rise that is forecast
    max_curves: int = 20_000  # the most stored curves to restore or train from

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"there is no forecast model {self.model!r}; choose from {', '.join(MODELS)}")
        if not 1 <= self.step_s <= MAX_STEP_S:
            raise ValueError(f"step_s must be from 1 to {MAX_STEP_S} seconds, not {self.step_s}")
        if not 2 <= self.steps <= MAX_STEPS:
            raise ValueError(f"steps must be from 2 to {MAX_STEPS}, not {self.steps}")
        if self.max_curves < 100:
            raise ValueError(f"max_curves must be at least 100, not {self.max_curves}")

    @property
    def horizon_s(self) -> int:
        return self.step_s * self.steps
