import json

import pandas as pd
import pytest
from click.testing import CliRunner

from hpcpower.cli.main import main


@pytest.fixture
def log(tmp_path):
    start = pd.Timestamp("2026-01-05", tz="UTC") + pd.to_timedelta(range(30), unit="min")
    nodes = [1] * 29 + [50]
    table = {"job_id": range(30), "nodes": nodes, "submit_time": start, "start_time": start, "avg_node_w": 400.0}
    path = tmp_path / "<b>jobs.parquet"
    pd.DataFrame(table).assign(end_time=start + pd.Timedelta(hours=1)).to_parquet(path)
    return path


def run(log, *options):
    return CliRunner().invoke(main, ["simulate", str(log), "--nodes", "10", "--budget-w", "3000", *map(str, options)])


def test_the_output_has_a_row_for_every_job_and_copy(log, tmp_path):
    result = run(log, "--saturate", "--repeat", 2, "--output", tmp_path / "out.parquet", "--json")
    summary = json.loads(result.stdout)
    assert (summary["policy"], summary["jobs"], summary["never_started_ids"]) == ("hpcpower", 58, ["29", "29#2"])
    starts = pd.read_parquet(tmp_path / "out.parquet").set_index("job_id").start_time
    assert starts.index.is_unique and len(starts) == 60
    assert list(starts.index[starts.isna()]) == ["29", "29#2"]
    assert starts.min() == pd.Timestamp("2026-01-05", tz="UTC")


def test_a_sweep_prints_a_table_for_each_budget_and_plots_it(log, tmp_path):
    result = run(log, "--budget-w", 2000, "--policy", "perfect", "--policy", "none", "--html", tmp_path / "page.html")
    assert result.exit_code == 0, result.output
    assert result.stdout.count("Busy nodes") == 2
    assert "can never fit" in result.stderr
    page = (tmp_path / "page.html").read_text()
    assert page.count("<img") == 5
    assert "&lt;b&gt;jobs" in page


def test_curves_replace_the_average(log, tmp_path):
    curves = tmp_path / "curves.csv"
    curves.write_text("job_id,time,node_w\n0,2026-01-05T00:30:00Z,9000\n0,2026-01-05T01:00:00Z,100\n")
    summary = json.loads(run(log, "--curves", curves, "--policy", "none", "--json").stdout)
    assert summary["jobs_with_curves"] == 1
    assert summary["peak_over_budget"] == pytest.approx((9000 + 9 * 400) / 3000)
    curves.write_text("job_id,time,node_w\nother,2026-01-05T00:30:00Z,300\n")
    assert "Check ids" in run(log, "--curves", curves).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--budget-w", "nan"], "budget_w"),
        (["--idle-node-w", 300], "leaves nothing"),
        (["--risk", 2], "risk"),
        (["--repeat", 10**9], "more than"),
        (["--output", "/no/such/folder/out.parquet"], "no folder"),
    ],
)
def test_bad_input_names_its_cause(log, options, cause):
    result = run(log, *options)
    assert result.exit_code == 2
    assert cause in result.stderr
