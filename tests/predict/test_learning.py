import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from xgboost import XGBRegressor

from hpcpower.learning.conformal import RollingBound
from hpcpower.learning.forest import Forest
from hpcpower.learning.growing import boosted_trees, random_forest_trees
from hpcpower.learning.metrics import errors


def test_flat_trees_answer_as_the_libraries_do():
    draw = np.random.default_rng(0)
    rows = draw.integers(0, 20, (300, 4)).astype(np.float32)
    truth = rows[:, 0] * rows[:, 1] + draw.normal(size=300)
    unseen = draw.integers(0, 40, (100, 4)).astype(np.float32) / 2  # many fall exactly on a threshold
    forest = Forest.of([random_forest_trees(rows, truth), boosted_trees(rows, truth, None, {"max_bin": 256}, 100)])
    libraries = (RandomForestRegressor(random_state=0), XGBRegressor(n_jobs=1))
    expected = np.column_stack([model.fit(rows, truth).predict(unseen) for model in libraries])
    assert np.array([forest.predict(row) for row in unseen]) == pytest.approx(expected, abs=1e-3)


def test_a_bound_waits_for_enough_outcomes_covers_95_percent_and_recovers_from_a_shift():
    draw = np.random.default_rng(0)
    bound, held = RollingBound(), []
    for count, excess in enumerate(np.concatenate([draw.normal(0, 1, 3000), draw.normal(0, 3, 5000)])):
        margin = bound.margin()
        assert (margin is None) == (count < 20)
        held.append(margin is None or excess <= margin)
        bound.add(excess, held[-1])
    assert np.mean(held[:3000]) == pytest.approx(0.95, abs=0.01)
    assert np.mean(held[4500:]) == pytest.approx(0.95, abs=0.025)


def test_errors_by_hand():
    found = errors(np.array([100.0, 200.0]), np.array([110.0, 140.0]), np.array([3.0, 1.0]))
    assert found == pytest.approx((2, 20, 15, 35, 1 - 1850 / 2500))
