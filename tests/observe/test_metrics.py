"""Metrics and the overview, on a virtual clock."""

import http.client
import pathlib
import re
import socket
import subprocess
import threading

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from hpcpower.app import metrics_overview
from hpcpower.app.caller import Caller
from hpcpower.app.metrics import DaemonMetrics
from hpcpower.app.metrics_settings import MetricsSettings
from hpcpower.domain.errors import DeniedError
from hpcpower.domain.site import NodeState
from hpcpower.service.metrics import start_metrics
from hpcpower_proto.v1 import admin_pb2, telemetry_pb2, usage_pb2
from support.monitoring import free_address
from support.services import require
from support.virtual import Virtual

ROOT = pathlib.Path(__file__).parents[2]
HARDWARE = {"idle_node_w": 100, "rated_node_w": 500}


def text_of(site):
    return generate_latest(DaemonMetrics(site.core, site.live)).decode()


def scrape(site):
    samples = (sample for family in text_string_to_metric_families(text_of(site)) for sample in family.samples)
    return {":".join([each.name.removeprefix("hpcpower_"), *each.labels.values()]): each.value for each in samples}


@pytest.fixture
def site(tmp_path):
    return Virtual(tmp_path, hardware=HARDWARE, control={"surprise": 1})


@pytest.fixture
def busy(site):
    """Of 1,000 W for jobs, two running ones hold 400 W each."""
    site.call("ChangeBudget", admin_pb2.BudgetChange(watts=1801, mode="enforce"))
    site.run("1", ("n1",))
    site.run("2", ("n2",))
    site.submit("3")
    site.submit("4", nodes=8)
    site.submit("5", {"eligible": False})
    site.round()
    site.draw("1", {"n1": 300}, 10)
    site.report("n3", site.sample("n3", "", 55, scope=telemetry_pb2.POWER_SCOPE_COMPONENTS))
    return site


def test_the_figures_are_those_of_the_budget_in_force(busy):
    found, budget = scrape(busy), busy.call("GetBudget", admin_pb2.BudgetQuery())
    expected = {
        "jobs:running": 2,
        "jobs:pending": 3,
        "jobs_waiting_for_power": 2,
        "jobs_over_budget": 1,
        "measured_watts:node": 300,
        "measured_watts:components": 55,
        "power_watts": 800 + 200 + 400,
        "budget_watts:(machine)": 1801,
        "reserved_watts:(machine)": 800,
        "free_watts:(machine)": budget["domains"][0]["free_w"],
        "guard_watts": budget["guard_w"],
        "mode:enforce": 1,
        "samples_total": 2,
    }
    assert {name: found[name] for name in expected} == expected
    overview = busy.call("Overview", usage_pb2.OverviewQuery())
    assert [(job["job_id"], job["now_node_w"]) for job in overview["largest"]] == [("2", None), ("1", 300)]
    assert [job["job_id"] for job in overview["waiting"]] == [job["job_id"] for job in budget["blocked"]] == ["3", "4"]
    with pytest.raises(DeniedError):
        busy.call("Overview", usage_pb2.OverviewQuery(), Caller("ada", admin=False))


def test_what_is_not_known_is_absent_and_a_node_switched_off_is_not_silent(site):
    assert not [name for name in scrape(site) if re.match("measured|power|budget|prediction_error", name)]
    for node in ("n1", "n2"):
        site.report(node, site.sample(node, "", 100))
    site.scheduler.nodes["n2"] = NodeState(False, 0, 0)
    site.round(600)
    found = scrape(site)
    assert (found["nodes:reporting"], found["nodes:silent"], "measured_watts:node" in found) == (0, 1, False)


def test_the_series_do_not_grow_with_the_queue_which_is_walked_once_a_round(busy, monkeypatch):
    before, walks = scrape(busy), []
    for number in range(100, 400):
        busy.submit(str(number), user=f"user{number}", name=f"name{number}")
    busy.round()
    standing = metrics_overview.standing
    monkeypatch.setattr(metrics_overview, "standing", lambda *given: walks.append(1) or standing(*given))
    assert scrape(busy).keys() == before.keys()
    assert (scrape(busy)["jobs:pending"], len(walks)) == (303, 1)


def test_a_round_stuck_with_the_lock_does_not_silence_the_metrics(busy, monkeypatch):
    monkeypatch.setattr(metrics_overview, "LOCK_WAIT_S", 0.01)
    scrape(busy)
    busy.round()
    found = {}
    with busy.core.lock:
        (scraper := threading.Thread(target=lambda: found.update(scrape(busy)))).start()
        scraper.join(30)
        assert found["last_poll_timestamp_seconds"] == busy.now_s


def test_a_standby_tells_nothing_of_the_machine(busy, monkeypatch):
    monkeypatch.setattr(type(busy.live), "acting", False)
    found = scrape(busy)
    assert found["acting"] == 0
    assert not [name for name in found if "watts" in name or "jobs" in name]


def test_only_the_systems_daemon_listens_unasked_and_on_loopback():
    assert MetricsSettings().address(system=True) == ("127.0.0.1", 7462)
    assert MetricsSettings().address(system=False) is MetricsSettings("off").address(system=True) is None
    assert MetricsSettings("[::1]:80").address(system=False) == ("::1", 80)
    with pytest.raises(ValueError, match="HOST:PORT"):
        MetricsSettings(":7462")


def test_a_port_in_use_is_a_problem_and_no_more(tmp_path):
    address = free_address()
    first, second = (
        Virtual(tmp_path / name, metrics={"listen": address}) for name in "ab" if not (tmp_path / name).mkdir()
    )
    stop = start_metrics(first.core)
    try:
        start_metrics(second.core)()
        connection = http.client.HTTPConnection(address)
        connection.request("GET", "/metrics")
        assert b"hpcpower_acting 1.0" in connection.getresponse().read()
    finally:
        stop()
    assert ("metrics" in first.core.problems, "cannot listen" in second.core.problems["metrics"]) == (False, True)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((connection.host, connection.port))


def test_the_manual_lists_the_metrics_and_alerts_and_the_rules_use_no_others(busy):
    names = set(re.findall(r"^# HELP (\w+)", text_of(busy), re.MULTILINE))
    manual, rules = ((ROOT / path).read_text() for path in ("docs/monitoring.md", "monitoring/alerts.yml"))
    assert set(re.findall(r"hpcpower_\w+", rules)) <= names == set(re.findall(r"hpcpower_\w+", manual))
    tested = (ROOT / "tests/observe/alerts_test.yml").read_text()
    assert len({frozenset(re.findall(r"Hpcpower\w+", text)) for text in (manual, rules, tested)}) == 1


def test_promtool_accepts_the_metrics_and_the_rules_fire_when_they_should(busy):
    require("promtool")
    for arguments in (
        ("check", "metrics"),
        ("check", "rules", "--lint-fatal", ROOT / "monitoring/alerts.yml"),
        ("test", "rules", ROOT / "tests/observe/alerts_test.yml"),
    ):
        done = subprocess.run(["promtool", *arguments], input=text_of(busy), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
