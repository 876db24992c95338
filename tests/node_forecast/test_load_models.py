import dataclasses
import math

import numpy as np
import pytest

from hpcpower.domain.errors import InputError
from hpcpower.forecast.load.cluster import JOBS, RUNTIME, with_jobs, without_outliers
from hpcpower.forecast.load.examples import Moments
from hpcpower.forecast.load.forecaster import LoadForecaster, fit
from hpcpower.forecast.load.graph import DEPENDENCY, RACK, SELF, SHARED_JOB, Graph, Stint, in_rack_order
from hpcpower.forecast.load.settings import PAPER_SIZES, PARTS, LoadSettings
from hpcpower.replay.load import Plan, evaluate
from support.node_traces import START_S, cluster_of, load_settings, walks, waves


def late_origins(cluster):
    return (np.arange(len(cluster.nodes))[:, None] * cluster.steps + np.arange(210, cluster.steps - 4, 3)).ravel()


def summary_of(cluster, plan=(), **settings):
    if "trees" not in (settings.get("model"), *settings.get("members", ())):
        pytest.importorskip("torch")
    return evaluate(cluster, late_origins(cluster), Plan(load_settings(**settings), *plan)).summary


@pytest.mark.parametrize("model", ["trees", "hybrid"])
def test_each_member_learns_a_wave_and_survives_its_file(model):
    if model == "hybrid":
        pytest.importorskip("torch")
    cluster = cluster_of(cpu=waves(), power_w=4 * waves(seed=1))
    forecaster, origins = fit(cluster.until(210), load_settings(model=model)).forecaster, late_origins(cluster)
    forecast, truth = forecaster.forecast(cluster, origins), cluster.carried.future(origins, 4)
    for metric in (0, 3):
        persistence = np.abs(cluster.recorded(origins)[:, None] - truth)[..., metric].mean()
        assert np.abs(forecast[..., metric] - truth[..., metric]).mean() < 0.3 * persistence
    assert np.isnan(forecast[..., [1, 2, 4]]).all()
    restored = LoadForecaster.from_bytes(forecaster.to_bytes())
    np.testing.assert_array_equal(restored.forecast(cluster, origins), forecast)

    future = dataclasses.replace(cluster, values=cluster.values.copy())
    future.values[:, 250:] += 40
    same = (forecaster.forecast(future, origins) == forecast)[..., 0].all(axis=1)
    np.testing.assert_array_equal(same, origins % cluster.steps < 250)


def test_a_member_is_used_only_for_the_metrics_on_which_it_helps():
    summary = summary_of(cluster_of(cpu=waves(), mem=walks()), members=("persistence", "trees"))
    assert {metric: each["member"] for metric, each in summary["chosen"].items()} == {
        "cpu": "trees",
        "mem": "persistence",
    }
    assert summary["scores"]["mem"]["ratio"] == 1


def test_the_graph_branch_learns_from_a_neighbour_that_moves_first():
    leaders = np.random.default_rng(0).choice([20, 80], (12, 50)).repeat(6, axis=1)
    cpu = np.stack([leaders, np.roll(leaders, 4, axis=1)], axis=1).reshape(24, -1)
    cluster = cluster_of(
        cpu=cpu + np.random.default_rng(1).normal(0, 1, cpu.shape), mem=np.tile([[10], [30]], (12, 300))
    )
    summary = summary_of(cluster, [("gnn",)], model="hybrid", max_windows=3000)
    assert summary["scores"]["cpu"]["ratio"] < summary["ablations"]["gnn"]["cpu"]["ratio"] - 0.15


def test_lost_inputs_cost_accuracy_and_pacr_follows_the_tolerance():
    summary = summary_of(cluster_of(cpu=waves()), [(), (10, 30), {"cpu": 5}], model="trees")
    whole, some, many = (each["cpu"] for each in (summary["scores"], *summary["missing"].values()))
    assert whole["mae"] < some["mae"] < many["mae"] < whole["persistence_mae"]
    assert whole["pacr"] > 0.9 > 0.3 > summary["models"]["persistence"]["cpu"]["pacr"]


def hybrid_loss(settings):
    torch = pytest.importorskip("torch")
    from hpcpower.forecast.load.hybrid import HybridMember

    cluster, member = cluster_of(cpu=waves()), HybridMember(settings)
    inputs = map(torch.tensor, member._inputs(Moments.of(cluster, np.array([100, 500]), np.ones(6, np.float32))))
    network = member._network.train()
    with torch.no_grad():
        network.head.weight += 0.1
        network.log_noise += 1
        truth = torch.ones(2, settings.horizon, 5)
        return float(network.loss(truth, torch.ones(2, 5), *inputs))


@pytest.mark.parametrize("part", PARTS)
def test_leaving_out_any_part_changes_the_loss(part):
    assert hybrid_loss(load_settings(without=(part,))) != hybrid_loss(load_settings())


def test_the_papers_sizes_build_and_run():
    assert math.isfinite(hybrid_loss(LoadSettings(**PAPER_SIZES)))


def test_sparse_attention_is_exact_for_its_active_queries_and_the_mean_for_the_rest():
    torch = pytest.importorskip("torch")
    from hpcpower.forecast.load.layers import probsparse_attention

    parts = torch.randn(3, 1, 1, 50, 8, generator=torch.Generator().manual_seed(0))
    sparse, full = probsparse_attention(*parts), torch.nn.functional.scaled_dot_product_attention(*parts)
    exact = torch.isclose(sparse, full, atol=1e-5).all(dim=3)
    assert exact.sum() == math.ceil(3 * math.log(50))
    assert torch.allclose(sparse[~exact], parts[2].mean(dim=2)[0])


def test_edges_come_from_jobs_while_they_run_then_dependencies_then_switches():
    nodes = ["a1", "a2", "b1", "c1"]
    stints = [Stint("1", ("c1",), 0, 10), Stint("2", ("a1", "b1"), 10, 20, after=("1",))]

    def around_a1(time_s, switches):
        others, kinds = Graph(nodes, switches, stints).neighbours(np.array([0]), np.array([time_s]), 5)
        return [(nodes[other], kind) for other, kind in zip(others[0], kinds[0], strict=True) if kind >= 0]

    assert around_a1(15, {}) == [("a1", SELF), ("b1", SHARED_JOB), ("c1", DEPENDENCY), ("a2", RACK)]
    assert around_a1(5, {}) == around_a1(20, {}) == [("a1", SELF), ("a2", RACK)]
    assert around_a1(5, {"a1": "leaf", "c1": "leaf"}) == [("a1", SELF), ("c1", RACK)]
    assert in_rack_order(["r10n1", "r2n10", "r2n9"]) == ["r2n9", "r2n10", "r10n1"]


def test_run_time_is_the_mean_so_far_and_tells_nothing_of_a_jobs_end():
    stints = [Stint("1", ("r0n0",), START_S - 100, START_S + 700), Stint("2", ("r0n0",), START_S + 300, math.inf)]
    values = with_jobs(dataclasses.replace(cluster_of(cpu=np.ones((2, 4))), stints=stints)).values
    assert values[:, :, JOBS].tolist() == [[1, 2, 2, 1], [0] * 4]
    assert values[:, :, RUNTIME].tolist() == [[100, 200, 500, 600], [0] * 4]


def test_a_lone_spike_is_screened_and_a_burst_is_not():
    values = waves(1, 1000)[..., None]
    values[0, 100], values[0, 200:203] = 900, 900
    assert np.flatnonzero(np.isnan(without_outliers(values))).tolist() == [100]


def test_a_short_record_is_refused():
    with pytest.raises(InputError, match="Too little to learn from"):
        fit(cluster_of(cpu=waves(steps=20)), load_settings())
