"""hpcpowerctl on a store without a daemon."""

import json
import subprocess
import sys
import time
from datetime import datetime

import pytest
from click.testing import CliRunner

from hpcpower.cli.main import main
from hpcpower.sandbox.history import synthetic_history, write_table

HEAVY = {"numpy", "pandas", "pyarrow", "scipy", "sklearn", "xgboost", "torch", "matplotlib"}


class Ctl:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, code=0):
        result = CliRunner().invoke(
            main, ["--state-dir", str(self.folder / "state"), *map(str, arguments)], catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def ctl(tmp_path):
    return Ctl(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    ctl = Ctl(tmp_path_factory.mktemp("trained"))
    # Years old, since windows count back from the newest job.
    write_table(synthetic_history(500, 1_500_000_000), ctl.folder / "jobs.csv")
    assert ctl("import", ctl.folder / "jobs.csv", "--json")["imported"] == 500
    assert ctl("train", "--json")["installed"]
    return ctl


@pytest.mark.parametrize("arguments", [["--help"], ["status"], ["evaluate", "--help"]])
def test_quick_commands_load_no_ml_library(trained, arguments):
    argv = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "hpcpower.cli",
        "--state-dir",
        trained.folder / "state",
        *arguments,
    ]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & HEAVY


def test_every_command_has_help_and_json():
    def leaves(group, path):
        for name in group.list_commands(None):
            command = group.get_command(None, name)
            yield from leaves(command, [*path, name]) if hasattr(command, "list_commands") else [[*path, name]]

    paths = list(leaves(main, []))
    assert ["budget", "schedule", "add"] in paths
    assert [path for path in paths if "--json" not in CliRunner().invoke(main, [*path, "--help"]).output] == []


def test_with_no_history_it_says_that_it_guesses(ctl):
    assert "a guess" in ctl("predict", "--nodes", 2)
    assert "No new model" in ctl("train", code=1)


def test_importing_twice_changes_nothing(trained):
    again = trained("import", trained.folder / "jobs.csv", "--json")
    assert (again["imported"], again["skipped"], again["reasons"]) == (0, 500, {"already stored": 500})


def test_a_missing_file_stops_an_import_before_anything_is_stored(ctl, trained):
    assert "nope.csv" in ctl("import", trained.folder / "jobs.csv", "nope.csv", code=2)
    assert ctl("status", "--json")["stored_jobs"] == 0


def test_options_outrank_the_script(trained, tmp_path):
    (tmp_path / "job.sh").write_text(
        "#!/bin/sh\n#SBATCH -J lattice_qcd_5 -N2 -n16 -p main\n#SBATCH --time=4:00:00\nsrun qcd\n"
    )
    hot = trained("predict", tmp_path / "job.sh", "--user", "physics", "--json")
    cool = trained("predict", tmp_path / "job.sh", "--user", "climate", "--name", "regrid_2", "--time", 50, "--json")
    assert (hot["avg_node_w"], cool["avg_node_w"]) == pytest.approx((455, 146), rel=0.1)
    assert hot["min_node_w"] <= hot["avg_node_w"] <= min(hot["max_node_w"], hot["upper_node_w"])
    assert (hot["request"]["nodes"], hot["request"]["time_limit_s"], hot["basis"]) == (2, 14400, "model")


def test_jobs_can_be_listed_shown_and_explained(trained):
    [job] = trained("jobs", "--user", "genome", "--limit", 1, "--json")["jobs"]
    assert f"{job['measured']['avg_node_w']:.0f} W" in trained("job", job["job_id"])
    assert {each["user"] for each in trained("explain", job["job_id"], "--json")["similar"]} == {"genome"}
    assert "align_reads" in trained("explain", job["job_id"])
    assert "no job '0'" in trained("job", 0, code=4)


def test_a_budget_is_stored_with_its_audit_record(ctl):
    assert "takes effect when it starts" in ctl("budget", "set", "1.5MW")
    ctl("budget", "mode", "shadow")
    ctl("budget", "set", "900 kW")
    shown = ctl("budget", "show", "--json")
    assert (shown["budget_w"], shown["mode"]) == (900_000, "shadow")
    assert "(was 1500000 W)" in ctl("budget", "audit")
    for bad in ("0", "lots", "1,5kW", "9e99"):
        ctl("budget", "set", bad, code=2)


def test_windows_are_added_by_the_local_clock_and_removed_by_number(ctl):
    assert "set that first" in ctl("budget", "schedule", "add", 5, "--start", "22:00", "--end", "6:00", code=2)
    ctl("budget", "set", 1000)
    ctl("budget", "schedule", "add", 500, "--start", "22:00", "--end", "6:00", "--daily")
    [window] = ctl("budget", "schedule", "list", "--json")["windows"]
    assert [time.localtime(window[edge]).tm_hour for edge in ("start_s", "end_s")] == [22, 6]
    assert "past" in ctl("budget", "schedule", "add", 5, "--start", "2001-01-01", "--end", "2001-01-02", code=2)
    ctl("budget", "schedule", "remove", 9, code=4)
    assert ctl("budget", "schedule", "remove", window["number"], "--json")["windows"] == []


def test_a_table_of_windows_reads_the_same_as_a_spreadsheet_saves_it(ctl, tmp_path):
    ctl("budget", "set", 5000)
    (tmp_path / "a.csv").write_text("start,watts\n2099-03-15 10:00,1500\n2099-03-15 11:00,2500\n")
    (tmp_path / "b.csv").write_text(
        "\ufeffGrid request\r\n\r\nTime;kW\r\n15.03.2099 10:00;1,5\r\n15.03.2099 11:00;2,5\r\n"
    )
    clean, saved = (
        ctl("budget", "schedule", "load", tmp_path / name, "--json")["windows"] for name in ("a.csv", "b.csv")
    )
    assert clean == saved
    assert clean[1] == {**clean[1], "watts": 2500, "end_s": datetime(2099, 3, 15, 12).astimezone().timestamp()}


@pytest.mark.parametrize("name", ["jobs.csv", "jobs.parquet"])
def test_an_export_imports_again(trained, ctl, name):
    assert trained("export", ctl.folder / name, "--json") == {"exported": 500}
    assert "exists" in trained("export", ctl.folder / name, code=2)
    ctl("import", ctl.folder / name)
    assert ctl("jobs", "--json") == trained("jobs", "--json")


def test_a_backup_restores_into_an_empty_store_only(trained, ctl):
    trained("backup", ctl.folder / "backup.db")
    assert "not a backup" in ctl("restore", trained.folder / "jobs.csv", code=2)
    assert ctl("restore", ctl.folder / "backup.db", "--json")["jobs"] == 500
    assert ctl("jobs", "--json") == trained("jobs", "--json")
    assert "already has jobs" in ctl("restore", ctl.folder / "backup.db", code=2)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[budgets]\n", "budgets: unknown key"),
        ("[model]\nwindow = 3\n", "model.window: unknown key"),
        ("[scheduler]\npoll_interval_s = 0\n", "scheduler.poll_interval_s"),
        ("[hardware]\nidle_node_w = 600\nrated_node_w = 500\n", "below rated_node_w"),
        ('store_url = "mysql://me:secret@host/db"\n', "postgresql://"),
        ("state_dir = /x\n", "line 1"),
    ],
)
def test_a_bad_configuration_names_its_fault(ctl, tmp_path, text, said):
    (tmp_path / "c.toml").write_text(text)
    output = ctl("status", "--config", tmp_path / "c.toml", code=2)
    assert said in output
    assert "secret" not in output


def test_the_demo_gives_each_job_its_figure_and_makes_one_wait(ctl):
    result = ctl("demo", "--json")
    assert result["history"] == "synthetic history"
    assert result["jobs"][0]["avg_node_w"] > 2 * result["jobs"][-1]["avg_node_w"]
    assert {job["outcome"] for job in result["jobs"]} == {"starts", "waits for watts"}
    assert len(result["comparison"]) >= 5
