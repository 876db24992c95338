"""Regression trees as flat arrays: quick for one row, safe to store, and free of the library that grew them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Tree(NamedTuple):
    """Node 0 is the root. A leaf has `left` -1. A row goes right where its feature is at least the threshold."""

    left: Array
    right: Array
    feature: Array
    threshold: Array
    value: Array
    gain: Array


@dataclass(frozen=True, eq=False)
class Forest:
    """Each output is the sum of its own trees. A right child follows its left one, and a leaf leads to itself."""

    left: Array
    feature: Array
    threshold: Array
    value: Array
    gain: Array
    roots: Array
    first_trees: Array  # where each output's trees begin in `roots`
    depth: int

    @classmethod
    def of(cls, outputs: Sequence[Sequence[Tree]]) -> "Forest":
        trees = [tree for output in outputs for tree in output]
        roots = np.cumsum([0, *(len(tree.left) for tree in trees[:-1])])
        left, feature, threshold, value, gain = map(np.concatenate, zip(*map(_laid_out, trees, roots), strict=True))
        depth, level = 0, roots
        while (level := level[left[level] != level]).size:
            depth, level = depth + 1, np.concatenate([left[level], left[level] + 1])
        first_trees = np.cumsum([0, *map(len, outputs[:-1])])
        return cls(left, feature, threshold, value, gain, roots, first_trees, depth)

    def predict(self, row: Array) -> Array:
        left, feature, threshold = self.left, self.feature, self.threshold
        nodes = self.roots
        for _ in range(self.depth):
            nodes = left[nodes] + (row[feature[nodes]] >= threshold[nodes])
        return np.add.reduceat(self.value[nodes], self.first_trees)

    def importance(self, row: Array) -> Array:
        """For the first output, the training gain of the splits that this row passes, by feature."""
        nodes = np.split(self.roots, self.first_trees[1:])[0]
        gains = np.zeros(len(row))
        for _ in range(self.depth):
            np.add.at(gains, self.feature[nodes], self.gain[nodes])
            nodes = self.left[nodes] + (row[self.feature[nodes]] >= self.threshold[nodes])
        return gains

    def arrays(self, prefix: str) -> dict[str, Array]:
        return {prefix + field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], prefix: str, width: int) -> "Forest":
        """Raises ValueError unless every path stays within the arrays and a row of `width` features."""
        parts: dict[str, Any] = {field.name: arrays[prefix + field.name] for field in fields(cls)}
        parts["depth"] = int(parts["depth"])
        forest = cls(**parts)
        count, last_child = len(forest.value), forest.left + np.isfinite(forest.threshold)
        limits = ((last_child, count), (forest.roots, count), (forest.feature, width))
        if not (np.isfinite(forest.value).all() and all(0 <= a.min() <= a.max() < limit for a, limit in limits)):
            raise ValueError("a tree is malformed")
        return forest


def _laid_out(tree: Tree, root: int) -> tuple[Array, ...]:
    inner = np.flatnonzero(tree.left >= 0)
    order = np.concatenate([[0], np.column_stack([tree.left[inner], tree.right[inner]]).ravel()])
    place = np.zeros(len(tree.left), np.intp)
    place[order] = np.arange(len(order))
    # Nodes that pruning left unreachable become copies of the root, which keeps the offsets simple.
    order = np.pad(order, (0, len(tree.left) - len(order)))
    leaf = tree.left[order] < 0
    return (
        root + np.where(leaf, np.arange(len(order)), place[tree.left[order]]),
        np.where(leaf, 0, tree.feature[order]).astype(np.intp),
        np.where(leaf, np.inf, tree.threshold[order]).astype(np.float32),
        tree.value[order].astype(np.float64),
        np.where(leaf, 0, tree.gain[order]).astype(np.float32),
    )
