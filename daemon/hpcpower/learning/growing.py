"""Grows trees with XGBoost and scikit-learn, which are imported only here and only when needed."""

import json
from collections.abc import Mapping

import numpy as np

from hpcpower.learning.forest import Array, Tree


def constant(value: float) -> Tree:
    leaf, zero = np.array([-1]), np.zeros(1)
    return Tree(leaf, leaf, zero, zero, np.array([value]), zero)


def boosted_trees(
    rows: Array, truth: Array, weights: Array | None, options: Mapping[str, object], rounds: int
) -> list[Tree]:
    import xgboost

    data = xgboost.QuantileDMatrix(rows, truth, nthread=1, max_bin=int(str(options["max_bin"])))
    if weights is not None:
        data.set_weight(weights)  # afterwards, because weighted binning takes longer than growing the trees
    booster = xgboost.train({"nthread": 1, **options}, data, rounds)
    learner = json.loads(booster.save_raw("json"))["learner"]
    parts = ("left_children", "right_children", "split_indices", "split_conditions", "split_conditions", "loss_changes")
    trees = [Tree(*(np.array(tree[part]) for part in parts)) for tree in learner["gradient_booster"]["model"]["trees"]]
    return [constant(float(learner["learner_model_param"]["base_score"].strip("[]"))), *trees]


def random_forest_trees(rows: Array, truth: Array) -> list[Tree]:
    from sklearn.ensemble import RandomForestRegressor

    grown = [each.tree_ for each in RandomForestRegressor(random_state=0).fit(rows, truth).estimators_]
    trees = []
    for tree in grown:
        # scikit-learn goes right above a float64 threshold: find the first float32 that does.
        rounded = tree.threshold.astype(np.float32)
        threshold = np.where(rounded > tree.threshold, rounded, np.nextafter(rounded, np.float32(np.inf)))
        left, right, spread = tree.children_left, tree.children_right, tree.impurity * tree.weighted_n_node_samples
        gain = spread - spread[left] - spread[right]
        trees.append(Tree(left, right, tree.feature, threshold, tree.value.ravel() / len(grown), gain))
    return trees
