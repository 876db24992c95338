import json

import pandas as pd
import pytest
from click.testing import CliRunner

from hpcpower.cli.main import main
from support.phases import phased_jobs


@pytest.fixture
def files(tmp_path):
    jobs, curves = phased_jobs(30)
    rows = [(f"<b>{j.key.job_id}", j.request.name, 2, j.key.submit_s, j.start_s, j.end_s) for j in jobs]
    columns = ["job_id", "name", "nodes", "submit_time", "start_time", "end_time"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "jobs.csv", index=False)
    samples = [(f"<b>{job_id}", *sample) for job_id, curve in curves.items() for sample in zip(*curve, strict=True)]
    pd.DataFrame(samples, columns=["job_id", "time", "node_w"]).to_csv(tmp_path / "curves.csv", index=False)
    return tmp_path


def evaluate(*arguments):
    return CliRunner().invoke(main, ["evaluate", *map(str, arguments)])


def test_running_writes_six_steps_from_every_sample(files):
    outputs = ("--output", files / "out.parquet", "--html", files / "page.html")
    done = evaluate("running", files / "jobs.csv", files / "curves.csv", "--warmup-days", 0.125, "--json", *outputs)
    assert done.exit_code == 0, done.output
    table, samples = pd.read_parquet(files / "out.parquet"), pd.read_csv(files / "curves.csv")
    assert len(table) == 6 * (samples.time >= samples.time.min() + 10_800).sum()
    samples["time"] = pd.to_datetime(samples.time, unit="s", utc=True)
    both = table.merge(samples, on=["job_id", "time"])
    assert json.loads(done.stdout)["models"]["default"]["mae_w"] == pytest.approx(
        (both.node_w_x - both.node_w_y).abs().mean()
    )
    assert "<b>" not in (files / "page.html").read_text()


def test_system_writes_a_band_every_half_hour(files):
    outputs = ("--output", files / "out.parquet", "--html", files / "page.html")
    done = evaluate("system", files / "jobs.csv", "--curves", files / "curves.csv", "--warmup-days", 0.05, *outputs)
    assert done.exit_code == 0, done.output
    table = pd.read_parquet(files / "out.parquet")
    assert set(table.origin.diff().dropna()) == {pd.Timedelta(minutes=30)}
    assert table.power_w.between(table.lower_w, table.upper_w).all()
    assert "same as now" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["running", "jobs.csv", "curves.csv", "--warmup-days", "9"], "Lower --warmup-days"),
        (["running", "jobs.csv", "curves.csv", "--warmup-days", "nan"], "number of days"),
        (["running", "jobs.csv", "curves.csv", "--output", "curves.csv"], "already an input"),
        (["system", "jobs.csv", "--warmup-days", "0"], "no job has plausible watts"),
        (["system", "jobs.csv", "--baselines", "tpc"], "--schedule logged"),
    ],
)
def test_bad_input_names_its_cause(files, monkeypatch, arguments, cause):
    monkeypatch.chdir(files)
    done = evaluate(*arguments)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.output
