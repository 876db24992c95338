"""The models of Antici et al. (2025): INT or SB encoding with KNN, RF or XG at library defaults; MEAN and MFREQ."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job, Request
from hpcpower.learning.archive import pack
from hpcpower.learning.forest import Array, Forest, Tree
from hpcpower.learning.growing import boosted_trees, constant, random_forest_trees
from hpcpower.predict.boosted import FORMAT
from hpcpower.predict.examples import Estimate

Embedder = Callable[[Sequence[str]], Array]

NEIGHBOURS = 5
MAX_EMBEDDING_WIDTH = 4096
TEXT_FIELDS = ("user", "name", "account", "partition", "qos")
NUMBER_FIELDS = ("nodes", "cpus", "gpus", "mem_mb", "time_limit_s")
TARGETS = ("avg_node_w", "max_node_w", "min_node_w")


def sentence(request: Request) -> str:
    return ", ".join(str(value) for field in TEXT_FIELDS + NUMBER_FIELDS if (value := getattr(request, field)))


def _encode(name: str, codes: Mapping[str, int], requests: Sequence[Request], embedder: Embedder | None) -> Array:
    if name.startswith("sb+"):
        if embedder is None:
            raise InputError(f"the model {name} needs sentence embeddings: pip install 'hpcpower[sbert]'")
        return embedder([sentence(request) for request in requests])
    rows = [
        [codes.get(f"{field}={getattr(request, field)}", len(codes)) for field in TEXT_FIELDS]
        + [getattr(request, field) or -1 for field in NUMBER_FIELDS]
        for request in requests
    ]
    return np.array(rows, np.float32)


@dataclass(frozen=True, eq=False)
class PublishedModel:
    name: str
    # Numbered by first appearance and kept with the model, so that a job is encoded as its training jobs were.
    # A value never seen gets the next number.
    codes: Mapping[str, int]
    targets: Sequence[str]
    trained_jobs: int
    trained_s: float
    forest: Forest | None
    neighbours: Mapping[str, Array]  # for KNN: the distinct `rows`, and the `watts` and `row_of` their latest jobs
    rehearsal: "PublishedModel | None" = None

    def estimate(self, request: Request, embedder: Embedder | None) -> Estimate:
        row = _encode(self.name, self.codes, [request], embedder)[0]
        if self.forest is not None:
            watts = self.forest.predict(row)
        else:
            distances = np.square(self.neighbours["rows"] - row).sum(axis=1)[self.neighbours["row_of"]]
            watts = self.neighbours["watts"][np.argpartition(distances, NEIGHBOURS - 1)[:NEIGHBOURS]].mean(axis=0)
        logs = {target: math.log(max(value, 1)) for target, value in zip(self.targets, watts.tolist(), strict=True)}
        avg = logs["avg_node_w"]
        return Estimate(avg, above=logs.get("max_node_w", avg) - avg, below=avg - logs.get("min_node_w", avg))

    def fields(self, request: Request) -> Mapping[str, float]:
        if self.forest is None or not self.name.startswith("int+"):
            return {}
        gains = self.forest.importance(_encode(self.name, self.codes, [request], None)[0])
        return dict(zip(TEXT_FIELDS + NUMBER_FIELDS, gains.tolist(), strict=True))

    def to_bytes(self) -> bytes:
        header = {"format": FORMAT, "name": self.name, "model": self._header(), "rehearsal": None}
        arrays = self._arrays("")
        if self.rehearsal is not None:
            header["rehearsal"] = self.rehearsal._header()
            arrays |= self.rehearsal._arrays("rehearsal_")
        return pack(header, arrays)

    def _header(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("name", "codes", "targets", "trained_jobs", "trained_s")}

    def _arrays(self, prefix: str) -> dict[str, Array]:
        if self.forest is not None:
            return self.forest.arrays(prefix)
        return {prefix + key: array for key, array in self.neighbours.items()}

    @classmethod
    def from_parts(cls, header: Mapping[str, Any], arrays: Mapping[str, Array], prefix: str = "") -> "PublishedModel":
        knn = header["name"].endswith("knn")
        width = MAX_EMBEDDING_WIDTH if header["name"].startswith("sb+") else len(TEXT_FIELDS + NUMBER_FIELDS)
        return cls(
            forest=None if knn else Forest.from_arrays(arrays, prefix, width),
            neighbours={key: arrays[prefix + key] for key in ("rows", "watts", "row_of") if knn},
            rehearsal=cls.from_parts(header, arrays, "rehearsal_") if header["rehearsal"] and not prefix else None,
            **header["rehearsal" if prefix else "model"],
        )


def fit_published(name: str, jobs: Sequence[Job], embedder: Embedder | None) -> PublishedModel:
    """`jobs` all have labels. An extreme is learnt if most of them have it."""
    jobs = sorted(jobs, key=lambda job: job.key.submit_s)
    values = (f"{field}={getattr(job.request, field)}" for job in jobs for field in TEXT_FIELDS)
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))} if name.startswith("int+") else {}
    rows = _encode(name, codes, [job.request for job in jobs], embedder)
    watts = np.array([[getattr(job.label, target) for target in TARGETS] for job in jobs], float)
    known = np.isnan(watts).mean(axis=0) < 0.5
    # A mixed history has jobs without extremes; their average stands in.
    watts = np.where(np.isnan(watts), watts[:, :1], watts)[:, known]
    targets = [target for target, present in zip(TARGETS, known, strict=True) if present]
    common = (name, codes, targets, len(jobs), max(job.end_s or 0 for job in jobs))
    if name.endswith("knn"):
        distinct, row_of = np.unique(rows, axis=0, return_inverse=True)
        kept = _latest_of_each(row_of)
        return PublishedModel(*common, None, {"rows": distinct, "watts": watts[kept], "row_of": row_of[kept]})
    return PublishedModel(*common, Forest.of([_trees(name, rows, column) for column in watts.T]), {})


def _latest_of_each(row_of: Array) -> Array:
    """Equal rows are equally near, so any five of them will do."""
    order = np.argsort(row_of, kind="stable")
    return order[np.searchsorted(row_of[order], row_of[order], side="right") - np.arange(len(order)) <= NEIGHBOURS]


def _trees(name: str, rows: Array, watts: Array) -> list[Tree]:
    if name.endswith("rf"):
        return random_forest_trees(rows, watts)
    if name.endswith("xg"):
        return boosted_trees(rows, watts, None, {"max_bin": 256}, rounds=100)
    if name == "mean":
        return [constant(watts.mean())]
    return [constant(float(np.bincount(watts.round().astype(int)).argmax()))]
