import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.learning import neural
from hpcpower.learning.archive import pack, unpack
from hpcpower.learning.lead_trees import LeadTrees
from hpcpower.learning.leads import against_persistence, margins
from hpcpower.learning.windows import Series, filled


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 4))
def test_windows_stay_inside_their_series(lengths, back, ahead):
    parts = [100.0 * n + np.arange(length) for n, length in enumerate(lengths)]
    series = Series(parts)
    origins = series.origins(ahead=0)
    padded = [np.r_[[np.nan] * (back - 1), part, [np.nan] * ahead] for part in parts]
    expected = [row[at : at + back + ahead] for row, n in zip(padded, lengths, strict=True) for at in range(n)]
    windows = np.hstack([series.past(origins, back), series.future(origins, ahead)])
    np.testing.assert_array_equal(windows, np.reshape(expected, (-1, back + ahead)))


def test_gaps_take_the_value_before_them():
    np.testing.assert_array_equal(filled(np.array([[np.nan, 2, np.nan, 5]])), [[2, 2, 2, 5]])


def test_margins_cover_each_lead_and_skip_unknown_outcomes():
    excess = np.random.default_rng(0).normal(size=(8000, 3)) * [1, 10, np.nan]
    excess[::2, 0] = np.nan
    np.testing.assert_allclose(margins(excess, 0.95), [1.645, 16.45, np.nan], rtol=0.06)
    np.testing.assert_allclose(margins(excess, 0.05), [-1.645, -16.45, np.nan], rtol=0.06)


def test_score_leaves_out_unknown_truth():
    assert against_persistence(np.array([[4, np.nan]]), np.array([[3, 9]]), np.array([[0.0]])) == (1, 1, 4, 0.25)


def test_trees_interpolate_between_knots_and_survive_a_file():
    rows = np.random.default_rng(0).normal(size=(600, 2))
    targets = np.sign(rows[:, :1]) * [1, 2, 3, np.nan]
    trees = LeadTrees.fit(rows[:500], targets[:500], (rows[500:], targets[500:]), knots=[0, 2, 3], rounds=40)
    restored = LeadTrees.from_arrays(unpack(pack({}, trees.arrays("t")))[1], "t")
    np.testing.assert_allclose(restored.predict(np.array([[1.0, np.nan]])), [[1, 2, 3, 0]], atol=0.1)


def test_a_network_learns_around_gaps_and_survives_a_file():
    torch = pytest.importorskip("torch")
    rows = np.random.default_rng(0).normal(size=(400, 2))
    truth = rows @ [[2.0], [-1.0]]
    truth[::7] = np.nan
    network = neural.build(lambda: torch.nn.Linear(2, 1))

    def loss(x, y):
        return neural.masked_mean(lambda known: (network(x) - known).abs(), y)

    budget = neural.Budget(batch=32, learning_rate=0.05)
    assert neural.train(network, loss, (rows[:300], truth[:300]), (rows[300:], truth[300:]), budget).epochs > 1
    restored = neural.build(lambda: torch.nn.Linear(2, 1), unpack(pack({}, neural.weights_of(network)))[1])
    np.testing.assert_allclose(neural.infer(restored, [np.eye(2)]), [[2], [-1]], atol=0.1)
