import json
import re
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from hpcpower_collector.config import Config, load_config
from hpcpower_collector.main import main
from support.collector import eventually, running_collector, scratch_settings, write_config
from support.sysfs import FakeJob, acpi_meter


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("alow_caps = true", "did you mean allow_caps"),
        ('allow_caps = "false"', "true or false"),
        ("[collector]\nnode = 'a'", "unknown section 'collector'"),
        ("sample_s = true", "a number"),
        ("sample_s = nan", "from 0.1 to 60"),
        ("sample_s = 20", "interval_s"),
        ("daemons = 'head:7000'", "a list"),
        ("daemons = ['head']", "HOST:PORT"),
        ("daemons = ['head:7000']", "set ca_file"),
        ("cert_file = 'a.pem'", "go together"),
        ("sensors = ['redfish']", "choose from"),
        ("ipmi_options = ['-P', 'pw']", "use -f FILE"),
        ("ipmi_options = ['-Ppw']", "use -f FILE"),
        ("node = '../etc'", "NodeName"),
        ("node = ", "line 1"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, capsys, text, message):
    (tmp_path / "c.toml").write_text(f"{text}\n")
    assert main(["config", "--config", str(tmp_path / "c.toml")]) == 2
    assert message in capsys.readouterr().err


def test_the_shown_settings_load_again_and_hide_keys(tmp_path, capsys):
    (tmp_path / "c.toml").write_bytes(b'\xef\xbb\xbfstate_dir = "state"\r\nipmi_options = ["-k", "key"]\r\n')
    assert main(["config", "--config", str(tmp_path / "c.toml"), "--node", "n7"]) == 0
    (tmp_path / "shown.toml").write_text(capsys.readouterr().out)
    expected = Config(node="n7", state_dir=tmp_path / "state", ipmi_options=("-k", "***"))
    assert load_config(tmp_path / "shown.toml") == expected


def test_the_manual_has_every_setting_and_its_example_loads(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/collector.md").read_text()
    assert [setting.name for setting in fields(Config) if f"`{setting.name}`" not in manual] == []
    (tmp_path / "c.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    assert load_config(tmp_path / "c.toml").daemons


def test_probe_says_what_it_found_and_why_not_the_rest(folder, gpus, capsys):
    FakeJob(folder / "cgroup", "job_12", "0")
    config = str(write_config(folder / "c.toml", scratch_settings(folder, sensors=["rapl", "nvml"], sample_s=0.1)))
    assert main(["probe", "--json", "--config", config]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["node_w"], found["scope"], found["jobs"]) == (120, "components", ["12"])
    gpus.cards[1].lost = True
    assert main(["probe", "--config", config]) == 1
    assert re.search(r"rapl +absent +no package zone.*nvml +failed .*GPU is lost", capsys.readouterr().out, re.DOTALL)


def test_it_tells_systemd_and_sends_its_last_sample_at_shutdown(folder, daemon):
    acpi_meter(folder / "sys", 300)
    config = write_config(folder / "c.toml", scratch_settings(folder, sensors=["acpi"], interval_s=600, report_s=600))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        systemd.settimeout(60)
        with running_collector(config, {"NOTIFY_SOCKET": str(folder / "notify")}) as process:
            assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
            FakeJob(folder / "cgroup", "job_3", "0")
            eventually(lambda: daemon.of_job(3))  # long before the next report is due
            heard = len(daemon.samples)
            process.terminate()
            assert process.wait() == 0
        assert b"STOPPING=1" in iter(lambda: systemd.recv(99), b"")
    assert [sample.node_w for sample in daemon.samples[heard:]] == [300]


def test_a_daemon_that_never_answers_does_not_hold_up_shutdown(folder):
    config = write_config(folder / "c.toml", scratch_settings(folder, report_s=0.1))
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(folder / "daemon.sock"))
        mute.listen()
        with running_collector(config) as process, mute.accept()[0]:
            process.terminate()
            assert process.wait() == 0
    assert list(folder.glob("state/n1/spool/*.spool"))


def test_a_state_folder_that_others_can_write_is_refused(folder, capsys):
    (folder / "state").mkdir()
    (folder / "state").chmod(0o1777)
    assert main(["restore-caps", "--config", str(write_config(folder / "c.toml", scratch_settings(folder)))]) == 1
    assert "other users can write" in capsys.readouterr().err


def test_it_imports_nothing_heavy():
    code = "import sys, hpcpower_collector.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "pynvml" in loaded
    assert not loaded & {"hpcpower", "numpy", "pandas", "pyarrow", "pydantic", "sklearn", "torch", "xgboost"}
