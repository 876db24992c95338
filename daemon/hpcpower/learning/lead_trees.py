"""Boosted trees that forecast many leads from one row of features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hpcpower.learning.forest import Array

if TYPE_CHECKING:
    from xgboost import Booster

OPTIONS = {"objective": "reg:absoluteerror", "max_depth": 6, "eta": 0.12, "max_bin": 64, "min_child_weight": 20}
PATIENCE_ROUNDS = 10


@dataclass(frozen=True, eq=False)
class LeadTrees:
    """One booster for each knot; the leads between knots are interpolated.

    They stay in XGBoost's own form, which answers for thousands of rows far sooner than a Forest and accepts NaN.
    """

    knots: Array
    boosters: Sequence["Booster"]
    leads: int

    @classmethod
    def fit(
        cls,
        rows: Array,
        targets: Array,
        validation: tuple[Array, Array] | None = None,
        *,
        knots: Sequence[int] | None = None,
        rounds: int = 100,
        options: Mapping[str, object] | None = None,
    ) -> "LeadTrees":
        """`targets` is (rows, leads), NaN where unknown; `knots` are its columns to fit, by default all.

        Fit the change from the last value: a lead that has no known target forecasts 0.
        """
        import xgboost

        chosen = np.arange(targets.shape[1]) if knots is None else np.array(sorted(knots))
        settings = {"nthread": 1, "base_score": 0.0, **OPTIONS, **(options or {})}
        boosters = []
        for knot in chosen:
            known = ~np.isnan(targets[:, knot])
            features, truth = (rows[known], targets[known, knot]) if known.any() else (rows[:1], np.zeros(1))
            data = xgboost.QuantileDMatrix(features, truth, nthread=1, max_bin=int(str(settings["max_bin"])))
            checks = []
            if validation is not None and (known := ~np.isnan(validation[1][:, knot])).any():
                checks = [(xgboost.DMatrix(validation[0][known], validation[1][known, knot], nthread=1), "held")]
            patience = PATIENCE_ROUNDS if checks else None
            grown = xgboost.train(
                settings, data, rounds, evals=checks, early_stopping_rounds=patience, verbose_eval=False
            )
            boosters.append(grown[: grown.best_iteration + 1] if checks else grown)
        return cls(chosen, boosters, targets.shape[1])

    def predict(self, rows: Array) -> Array:
        """(rows, leads)"""
        at_knots = np.column_stack([booster.inplace_predict(rows) for booster in self.boosters])
        shares = np.array([np.interp(np.arange(self.leads), self.knots, unit) for unit in np.eye(len(self.knots))])
        return np.asarray(at_knots @ shares, np.float32)

    def arrays(self, prefix: str) -> dict[str, Array]:
        raw = {f"{prefix}{n}": np.frombuffer(each.save_raw("ubj"), np.uint8) for n, each in enumerate(self.boosters)}
        return {**raw, prefix + "knots": self.knots, prefix + "leads": np.array(self.leads)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], prefix: str) -> "LeadTrees":
        import xgboost

        knots = arrays[prefix + "knots"]
        raw = (bytearray(arrays[f"{prefix}{n}"].tobytes()) for n in range(len(knots)))
        boosters = [xgboost.Booster({"nthread": 1}, model_file=each) for each in raw]
        return cls(knots, boosters, int(arrays[prefix + "leads"]))
