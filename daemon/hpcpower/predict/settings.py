"""The [model] section of the configuration."""

import math
from dataclasses import dataclass

DAY_S = 86_400
DEFAULT_MODEL = "default"
PUBLISHED_MODELS = ("int+knn", "int+rf", "int+xg", "sb+knn", "sb+rf", "sb+xg", "mean", "mfreq")
MODELS = (DEFAULT_MODEL, *PUBLISHED_MODELS)


@dataclass(frozen=True)
class ModelSettings:
    name: str = DEFAULT_MODEL
    window_days: float = 30.0  # alpha: a fit sees the jobs that ended this long before the newest
    refit_days: float = 1.0  # beta: the default model is also refitted sooner, on drift and while history grows
    max_jobs: int = 100_000  # the most stored jobs to restore or train from
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"  # for sb+*: a local folder, or a name to download

    def __post_init__(self) -> None:
        if self.name not in MODELS:
            raise ValueError(f"there is no model {self.name!r}; choose from {', '.join(MODELS)}")
        for key, days in (("window_days", self.window_days), ("refit_days", self.refit_days)):
            if not (math.isfinite(days) and days > 0):
                raise ValueError(f"{key} must be a number above 0, not {days}")
        if self.max_jobs < 100:
            raise ValueError(f"max_jobs must be at least 100, not {self.max_jobs}")

    @property
    def needs_embedder(self) -> bool:
        return self.name.startswith("sb+")
