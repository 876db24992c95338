"""The default model: boosted trees over the request, its tokens and the recent results of similar jobs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hpcpower.domain.job import Request
from hpcpower.learning.archive import pack
from hpcpower.learning.forest import Array, Forest
from hpcpower.predict.examples import Estimate
from hpcpower.predict.recent import ABSENT, COLUMNS
from hpcpower.predict.settings import DEFAULT_MODEL
from hpcpower.predict.traits import traits

FORMAT = 3  # raise it whenever COLUMNS or an output changes its meaning


@dataclass(frozen=True, eq=False)
class BoostedModel:
    terms: Sequence[str]
    outputs: Sequence[str]  # the fields of Estimate that the forest gives
    forest: Forest
    trained_jobs: int
    trained_s: float  # when the newest job that it learnt from ended
    # The same model before it saw the newest jobs: its errors on those calibrate the bounds after a restart.
    rehearsal: "BoostedModel | None" = None
    name: str = DEFAULT_MODEL

    @cached_property
    def _places(self) -> dict[str, int]:
        return term_places(self.terms)

    @cached_property
    def _absent(self) -> Array:
        return np.full(len(self.terms), ABSENT, np.float32)

    def inputs(self, request: Request, row: Array) -> Array:
        inputs = np.concatenate((row, self._absent))
        set_terms(inputs, request, self._places)
        return inputs

    def estimate(self, request: Request, row: Array) -> Estimate:
        return Estimate(**dict(zip(self.outputs, self.forest.predict(self.inputs(request, row)).tolist(), strict=True)))

    def fields(self, request: Request, row: Array) -> Mapping[str, float]:
        names = [field for field, _ in COLUMNS] + [term.partition("=")[0].partition("#")[0] for term in self.terms]
        gains: Counter[str] = Counter()
        if "avg" in self.outputs:
            for name, gain in zip(names, self.forest.importance(self.inputs(request, row)).tolist(), strict=True):
                gains[name] += gain
        return gains

    def to_bytes(self) -> bytes:
        arrays = self.forest.arrays("")
        header = {"format": FORMAT, "name": self.name, "model": self._header(), "rehearsal": None}
        if self.rehearsal is not None:
            header["rehearsal"] = self.rehearsal._header()
            arrays |= self.rehearsal.forest.arrays("rehearsal_")
        return pack(header, arrays)

    def _header(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("terms", "outputs", "trained_jobs", "trained_s")}

    @classmethod
    def from_parts(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> "BoostedModel":
        def read(part: Mapping[str, Any], prefix: str) -> "BoostedModel":
            return cls(forest=Forest.from_arrays(arrays, prefix, len(COLUMNS) + len(part["terms"])), **part)

        rehearsal = header["rehearsal"] and read(header["rehearsal"], "rehearsal_")
        return replace(read(header["model"], ""), rehearsal=rehearsal)


def term_places(terms: Sequence[str]) -> dict[str, int]:
    return {term: place for place, term in enumerate(terms, len(COLUMNS))}


def set_terms(inputs: Array, request: Request, places: Mapping[str, int]) -> None:
    for term, value in traits(request).terms.items():
        if term in places:
            inputs[places[term]] = value
