import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from hpcpower.cli import evaluate_gpu, evaluate_load, forecast_gpu
from hpcpower.domain.errors import InputError
from hpcpower.formats.node_series import read_dependencies, read_node_series
from hpcpower.formats.options import ReadOptions
from support.node_traces import START_S, epochs, waves

SMALL = ("--context", "48", "--horizon", "8")


def run(module, *arguments):
    result = CliRunner().invoke(module.command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def trace_table(values, run="a", start_s=START_S, step_s=1):
    times = pd.to_datetime(start_s + step_s * np.arange(len(values)), unit="s", utc=True)
    return pd.DataFrame({"name": "cnn", "run": run, "time": times, "power_w": values[:, 0], "util_pct": values[:, 1]})


def test_evaluate_gpu_writes_the_later_runs_and_reports_caps(tmp_path):
    runs = [trace_table(epochs(150, n, (180, 340)[n % 2]), f"<r{n}>", START_S + 1000 * n) for n in range(10)]
    pd.concat(runs).to_parquet(source := tmp_path / "runs.parquet")
    given = (source, *SMALL, "--model", "trees")
    summary = run(evaluate_gpu, *given, "--output", tmp_path / "out.parquet", "--html", tmp_path / "out.html", "--json")
    rows = pd.read_parquet(tmp_path / "out.parquet").merge(pd.concat(runs), on=["run", "time"], suffixes=("", "_true"))
    assert (set(rows.run), len(rows)) == ({"<r7>", "<r8>", "<r9>"}, 3 * 16 * 8)
    assert (rows.power_w - rows.power_w_true).abs().mean() == pytest.approx(summary["scores"]["power_w"]["mae"])
    assert all(cap["clipped_w"] < cap["uniform_clipped_w"] for cap in summary["caps"])
    assert "&lt;r8&gt;" in (tmp_path / "out.html").read_text()
    assert "By a uniform cap" in run(evaluate_gpu, *given)


def test_forecast_gpu_carries_a_file_on_at_any_step(tmp_path):
    values = epochs(308)
    trace_table(values[:300].repeat(4, axis=0), step_s=0.25).to_csv(source := tmp_path / "gpu.csv", index=False)
    result = run(forecast_gpu, source, *SMALL, "--step-s", 1, "--json")
    (gpu,) = result["gpus"]
    assert (result["step_s"], gpu["origin_s"]) == (1, START_S + 299.75)
    assert gpu["power_w"] == pytest.approx(values[300:, 0].tolist(), abs=15)
    assert 300 < gpu["peak_w"] < 330
    with pytest.raises(InputError, match="finer than"):
        trace_table(values).to_csv(source, index=False)
        run(forecast_gpu, source, "--step-s", 0.25)


@pytest.mark.parametrize("absent", ["power_w", "util_pct"])
@pytest.mark.parametrize("samples", [40, 300])
def test_forecast_gpu_makes_do_with_one_target_or_few_samples(tmp_path, absent, samples):
    trace_table(epochs(samples)).drop(columns=absent).to_csv(source := tmp_path / "gpu.csv", index=False)
    (gpu,) = run(forecast_gpu, source, *SMALL, "--json")["gpus"]
    (present,) = {"power_w", "util_pct"} - {absent}
    assert set(gpu[absent]) == {None}
    assert None not in gpu[present]
    assert (None in gpu[f"upper_{present}"]) == (samples == 40)
    assert "The next 8 s" in run(forecast_gpu, source, *SMALL)


def test_forecast_gpu_says_when_a_file_is_missing():
    assert "neither a file nor a job id" in CliRunner().invoke(forecast_gpu.command, ["gone.csv"]).output


def test_evaluate_load_writes_each_node_and_uses_the_jobs(tmp_path):
    times = pd.to_datetime(START_S + 300 * np.arange(200), unit="s", utc=True)
    nodes = pd.concat(pd.DataFrame({"node": f"n{n}", "time": times, "cpu": cpu}) for n, cpu in enumerate(waves(4, 200)))
    nodes.sample(frac=0.97, random_state=0).to_csv(tmp_path / "nodes.csv", index=False)
    jobs = pd.DataFrame({"job_id": range(19), "nodes": 2, "start_time": times[:-10:10], "end_time": times[10::10]})
    jobs.assign(submit_time=times[0]).to_csv(tmp_path / "jobs.csv", index=False)
    (tmp_path / "placement.csv").write_text("job_id,node\n" + "".join(f"{n},n0\n{n},n1\n" for n in range(19)))
    given = (tmp_path / "nodes.csv", "--model", "trees", "--horizon", 4, "--jobs", tmp_path / "jobs.csv")
    with pytest.raises(InputError, match="--placement"):
        run(evaluate_load, *given)
    outputs = ("--output", tmp_path / "out.parquet", "--html", tmp_path / "out.html")
    text = run(evaluate_load, *given, "--placement", tmp_path / "placement.csv", "--missing", 20, *outputs)
    assert "trees, 20% of inputs missing" in text
    rows = pd.read_parquet(tmp_path / "out.parquet")
    assert list(rows) == ["node", "origin", "time", "cpu", "runtime_s"]
    assert sorted(set(rows.origin)) == list(times[140::4])
    both = rows.merge(nodes, on=["node", "time"])
    assert (both.cpu_x - both.cpu_y).abs().mean() < 5
    assert "PACR" in (tmp_path / "out.html").read_text()


def test_node_series_are_read_as_saved_and_faults_are_missing(tmp_path):
    (path := tmp_path / "nodes.csv").write_text(
        "Load\n\nHost;Timestamp;Busy;Power;Rack\n"
        "n1;2026-03-14 09:05;2,5;0;A\nn1;2026-03-14 09:00;-1;250;A\nn1;2026-03-14 09:00;9;9;A\n"
    )
    record = read_node_series(path, ReadOptions(mapping={"cpu": "Busy"}))
    np.testing.assert_array_equal(record.values[:, [0, 3]], [[np.nan, 250], [2.5, np.nan]])
    assert (record.step_s, record.switches) == (300, {"n1": "A"})


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("node,time,cpu\n", "no node with readings"),
        ("node,time,heat\nn1,1780000000,1\nn1,1780000300,1\n", "no readings in a column named cpu"),
        (
            "node,time,cpu\n" + "".join(f"n1,{s},1\n" for s in (1780000000, 1780000001, 1780000002, 1980000000)),
            "wrong date",
        ),
    ],
)
def test_unusable_node_series_name_the_cause(tmp_path, rows, cause):
    (tmp_path / "nodes.csv").write_text(rows)
    with pytest.raises(InputError, match=cause):
        read_node_series(tmp_path / "nodes.csv")


def test_dependencies_may_be_spelt_as_slurm_does(tmp_path):
    (path := tmp_path / "after.txt").write_text("JobID|Dependency\n9|afterok:7_*(unfulfilled):8,after:6+10\n8|\n")
    assert read_dependencies(path) == {"9": ["7", "8", "6"], "8": []}
