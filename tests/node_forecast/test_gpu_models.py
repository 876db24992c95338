import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hpcpower.domain.errors import InputError
from hpcpower.forecast.gpu import fitting
from hpcpower.forecast.gpu.fitting import active_region, fewest_steps, fit
from hpcpower.forecast.gpu.forecaster import GpuForecaster
from hpcpower.forecast.gpu.settings import MEMBERS, NETWORKS, PAPER_SIZES, GpuSettings
from hpcpower.learning.analogues import closest, sequels
from hpcpower.learning.windows import Series
from hpcpower.replay.gpu import Run, evaluate, split
from support.node_traces import SMALL_GPU, epochs, gpu_settings

TRAINING = [epochs(200, seed) for seed in range(12)]


def windows(traces):
    series = Series(traces)
    origins = series.origins(SMALL_GPU.context, SMALL_GPU.horizon, 3)
    return series.past(origins, SMALL_GPU.context), series.future(origins, SMALL_GPU.horizon)


PAST, TRUTH = windows([epochs(300, seed) for seed in range(20, 26)])


@pytest.fixture(scope="module")
def best():
    return fit(TRAINING, SMALL_GPU).best


@pytest.mark.parametrize(
    ("model", "univariate"), [*((name, False) for name in MEMBERS[1:]), ("trees", True), ("transformer-t", True)]
)
def test_each_model_learns_the_epochs_and_survives_its_file(model, univariate):
    if model in NETWORKS:
        pytest.importorskip("torch")
    forecaster = fit(TRAINING, gpu_settings(model=model, univariate=univariate)).best
    forecast = forecaster.forecast(PAST)
    assert (np.abs(forecast.point - TRUTH).mean((0, 1)) < 0.3 * np.abs(PAST[:, -1:] - TRUTH).mean((0, 1))).all()
    assert (forecast.upper >= TRUTH).mean() == pytest.approx(0.95, abs=0.03)
    assert (forecast.lower <= TRUTH).mean() == pytest.approx(0.95, abs=0.03)
    for ours, restored in zip(forecast, GpuForecaster.from_bytes(forecaster.to_bytes()).forecast(PAST), strict=True):
        np.testing.assert_array_equal(ours, restored)
    other = PAST * [1, 0.3]
    assert np.array_equal(forecaster.forecast(other).point[..., 0], forecast.point[..., 0]) == univariate


def test_each_target_gets_the_member_that_validates_best():
    random = np.random.default_rng(0)
    traces = [np.column_stack([each[:, 0], 50 + random.normal(0, 0.5, 200).cumsum()]) for each in TRAINING]
    assert fit(traces, gpu_settings(members=("naive", "analogue"))).best.chosen == {
        "power_w": "analogue",
        "util_pct": "naive",
    }


def test_without_torch_the_other_members_compete(monkeypatch):
    monkeypatch.setattr(fitting, "torch_installed", lambda: False)
    assert list(fit(TRAINING, gpu_settings(members=("naive", "lstm"))).members) == ["naive"]


def test_the_peak_bound_holds_and_widens_with_noise(best):
    assert (TRUTH[..., 0].max(axis=1) <= best.forecast(PAST).peak_w).mean() == pytest.approx(0.95, abs=0.04)
    calm, wild = (best.forecast(windows([epochs(300, noise_w=noise_w)])[0]).peak_w.mean() for noise_w in (1, 15))
    assert 300 < calm < wild - 10


def test_gaps_are_bridged_and_an_absent_target_stays_absent(best):
    past = PAST.copy()
    past[:, 20:22], past[:5, :, 1] = np.nan, np.nan
    point = best.forecast(past).point
    assert np.isnan(point[:5, :, 1]).all()
    assert np.abs(point - TRUTH)[5:, :, 0].mean() < 10


def test_a_trace_of_the_stated_length_is_enough_and_a_short_one_is_refused():
    assert np.isfinite(fit([epochs(fewest_steps(SMALL_GPU))], SMALL_GPU).best.forecast(PAST).peak_w).all()
    with pytest.raises(InputError, match=f"needs {fewest_steps(SMALL_GPU)} samples"):
        fit([epochs(40)], SMALL_GPU)


@given(st.integers(0, 60), st.lists(st.integers(0, 200), max_size=15), st.integers(0, 340), st.integers(0, 100))
@example(0, [], 0, 0)
@example(27, [181] * 11, 0, 0)
@example(0, [], 190, 60)
def test_one_trace_with_enough_readings_is_enough_whatever_its_gaps_and_company(extra, others, gap_at, gap):
    settings = GpuSettings()
    long = epochs(fewest_steps(settings) + extra)
    long = np.concatenate([long[:gap_at], np.full((gap, 2), np.nan), long[gap_at:]])
    series = Series([long, *(np.ones((steps, 2)) for steps in others)])
    training, validation = fitting._split(series, settings)
    assert min(len(training), len(validation)) >= fitting.FEWEST_WINDOWS
    targets = [np.add.outer(origins, np.arange(1, settings.horizon + 1)) for origins in (training, validation)]
    assert not np.intersect1d(*targets).size


def test_a_sequel_repeats_the_period_past_the_present():
    signal = np.tile(np.float32([1, 5, 2]), (1, 8))
    matches = closest(signal, 4, 1, shortest_lag=1)
    assert sequels(signal, matches.lags, 7).ravel().tolist() == [1, 5, 2, 1, 5, 2, 1]


def test_the_active_region_is_the_longest_stretch_in_use():
    values = np.tile(np.float32([30, 0]), (200, 1))
    values[10:20] = values[80:110] = values[113:150] = 250, 80
    assert active_region(values, 5) == slice(75, 155)
    values[:, 1] = np.nan
    assert active_region(values, 5) == slice(75, 155)


def runs_of(traces, apart_s=1000):
    return [Run("cnn", str(n), (n * apart_s + np.arange(len(each))) * 10**6, each) for n, each in enumerate(traces)]


def test_no_forecast_sees_its_future():
    traces = [epochs(120, seed) for seed in range(10)]
    before = evaluate(runs_of(traces), SMALL_GPU)
    for trace in traces[7:]:
        trace[64:] *= 0.5
    after = evaluate(runs_of(traces), SMALL_GPU)
    early = before.times_us[:, 0] // 10**6 % 1000 < 64
    assert set(before.runs) == {"7", "8", "9"}
    for ours, theirs in zip(before.forecast, after.forecast, strict=True):
        np.testing.assert_array_equal(ours[early], theirs[early])
        assert not np.array_equal(ours[~early], theirs[~early])


def test_gpus_that_ran_side_by_side_are_split_in_time():
    training, tested, _ = split(runs_of(TRAINING[:4], apart_s=0), 8)
    assert [len(each) for each in training] == [first for _, first in tested] == [140] * 4


@pytest.mark.parametrize("name", NETWORKS)
def test_the_papers_sizes_build_and_run(name):
    pytest.importorskip("torch")
    from hpcpower.forecast.gpu.members import new_member
    from hpcpower.forecast.gpu.windows import Past

    past = Past(np.ones((1, 360, 2), np.float32), 60)
    assert new_member(name, GpuSettings(**PAPER_SIZES), (0, 1)).predict(past).point.shape == (1, 60, 2)


def test_the_losses_lean_as_the_paper_says():
    torch = pytest.importorskip("torch")
    from hpcpower.forecast.gpu.networks import horizon_loss, pinball_loss

    zero, level = torch.zeros(1, 20, 1), torch.tensor([0.65])
    assert [float(pinball_loss(zero + miss, zero, level)) for miss in (-1, 1)] == pytest.approx([0.65, 0.35])
    soon, late = zero.clone(), zero.clone()
    soon[0, 1], late[0, 18] = 1, 1
    zigzag = torch.tensor([1.0, -1.0] * 10).reshape(zero.shape)
    assert horizon_loss(soon, zero) > horizon_loss(late, zero)
    assert horizon_loss(zigzag, zero) > horizon_loss(zero + 1, zero) + 0.1
