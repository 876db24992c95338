import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from hpcpower.cli.main import main
from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Label
from hpcpower.engine.engine import Engine
from hpcpower.engine.learner import Learner
from hpcpower.predict.settings import ModelSettings
from hpcpower.replay import jobs_scores
from hpcpower.replay.history import Refitter, events, train
from hpcpower.replay.jobs import replay_jobs
from support.histories import EPOCH_S, finished, history, write_csv

JOBS = history(300, gap_s=900)


@pytest.mark.parametrize("name", ["default", "int+xg"])
def test_no_prediction_depends_on_the_future(name):
    cut_s = next(job.end_s for job in JOBS[200:] if any(other.key.submit_s == job.end_s for other in JOBS))

    def altered(job):
        return job._replace(
            label=Label(3 * job.label.avg_node_w), end_s=job.end_s + job.end_s % 7 * 100 * (job.end_s > cut_s)
        )

    def curves(factor):
        times = {job.key.job_id: np.arange(job.start_s, job.end_s, 300) for job in JOBS}
        return {job_id: (times_s, np.where(times_s >= cut_s, factor, 1) * 300.0) for job_id, times_s in times.items()}

    before = replay_jobs(JOBS, ModelSettings(name), curves=curves(1))
    changed = [altered(job) if job.end_s >= cut_s else job for job in JOBS]
    after = replay_jobs(changed, ModelSettings(name), curves=curves(2))
    assert before.refits > 1
    for stage, times_s in enumerate(np.array([(job.key.submit_s, job.start_s) for job in JOBS]).T):
        np.testing.assert_array_equal(before[stage][times_s <= cut_s], after[stage][times_s <= cut_s])
        assert not np.array_equal(before[stage], after[stage])


def test_the_trainer_and_the_replay_fit_the_same_model():
    learner = Learner(ModelSettings())
    engine, refitter = Engine(learner, Machine()), Refitter(learner)
    for time_s, _, job in events(JOBS):
        engine.observe(job, time_s)
    refitter.refit(time_s)
    trained = train(JOBS, ModelSettings(), None, Machine()).model
    np.testing.assert_array_equal(trained.forest.value, learner.predictor.model.forest.value)


def test_daily_system_error_by_hand():
    midnight_s = EPOCH_S // 86400 * 86400
    jobs = [finished(1, midnight_s, 100, run_s=7000, nodes=3), finished(2, midnight_s + 2 * 86400, 240, run_s=60)]
    truth = jobs_scores.outcomes(jobs)
    system = jobs_scores.system_scores(truth, truth.assign(avg_node_w=[110, 120]))["avg_node_w"]
    assert system["actual_w"] == pytest.approx([300 * 2 / 24, 240 / 24])
    assert system["mean_error_pct"] == pytest.approx((10 + 50) / 2)


def evaluate(path, *options):
    return CliRunner().invoke(main, ["evaluate", "jobs", str(path), "--warmup-days", "2", *map(str, options)])


@pytest.fixture
def log(tmp_path):
    return write_csv(tmp_path / "jobs.csv", JOBS)


def test_the_summary_describes_the_output_file(log, tmp_path):
    summary = json.loads(evaluate(log, "--json", "--output", tmp_path / "out.parquet").stdout)
    output = pd.read_parquet(tmp_path / "out.parquet")
    scored = [job for job in JOBS if job.key.submit_s >= JOBS[0].start_s + 2 * 86400]
    assert list(output.job_id) == [job.key.job_id for job in scored]
    assert {"avg_node_w", "max_node_w", "upper_node_w", "runtime_s"} <= set(output) and "min_node_w" not in output
    mape = 100 * np.mean(np.abs(output.avg_node_w / [job.label.avg_node_w for job in scored] - 1))
    scores = summary["power"]["avg_node_w"]
    assert scores["hpcpower"]["mape"] == pytest.approx(mape)
    assert mape < 0.3 * min(scores[name]["mape"] for name in ("int+rf", "int+xg", "mean", "mfreq"))


def test_the_page_keeps_a_users_name_as_text_and_loads_nothing(tmp_path):
    jobs = [job._replace(request=job.request._replace(user=f"<b>{job.request.user}$x^$")) for job in JOBS]
    result = evaluate(write_csv(tmp_path / "j.csv", jobs), "--model", "mean", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<b>u1$x^$" in result.stdout
    assert "&lt;b&gt;u1" in page and "<b>" not in page
    assert page.count("src=") == page.count('src="data:image/svg+xml') == 4


def test_offline_scores_the_last_30_percent_after_one_fit(log):
    summary = json.loads(evaluate(log, "--offline", "--model", "int+xg", "--baselines", "int+xg", "--json").stdout)
    assert (summary["jobs"], summary["refits"]) == (90, 1)
    assert summary["power"]["avg_node_w"]["hpcpower"] == pytest.approx(summary["power"]["avg_node_w"]["int+xg"])


def test_a_sweep_tries_every_pair(log):
    options = ["--model", "mean", "--baselines", "none", "--alpha", 1, "--alpha", 2, "--beta", 0.5, "--beta", 2]
    sweep = json.loads(evaluate(log, *options, "--json").stdout)["sweep"]
    assert [(row["window_days"], row["refit_days"]) for row in sweep] == [(1, 0.5), (1, 2), (2, 0.5), (2, 2)]
    assert sweep[0]["refits"] > sweep[1]["refits"]


def test_a_log_without_power_scores_run_times(tmp_path):
    log = write_csv(tmp_path / "j.csv", [job._replace(label=None) for job in JOBS])
    summary = json.loads(evaluate(log, "--json", "--html", tmp_path / "page.html").stdout)
    assert summary["power"] == {}
    assert summary["runtime_mae_min"]["hpcpower"] < summary["runtime_mae_min"]["user's last two jobs"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--warmup-days", 99], "Lower --warmup-days"),
        (["--baselines", "int+svm"], "int+svm"),
        (["--alpha", 0], "above 0"),
        (["--offline", "--sweep"], "fits once"),
        (["--output", "no/such/out.parquet"], "no folder"),
    ],
)
def test_bad_options_are_named(log, options, message):
    result = evaluate(log, *options)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_the_input_is_never_overwritten(log):
    assert "already an input" in evaluate(log, "--output", log).stderr
