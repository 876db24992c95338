"""Plants one fault at a time in a healthy cluster. The nodes' reports are made up; Slurm and the daemon are real."""

import contextlib
import datetime
import json
import os
import pwd
import secrets
import signal
import time

import grpc
import pytest
from click.testing import CliRunner

from hpcpower.app import client, watchdog
from hpcpower.app.config import load_config
from hpcpower.app.doctor import daemon, examine, measurement
from hpcpower.app.doctor.findings import Facts
from hpcpower.app.doctor.slurm import SlurmChecks
from hpcpower.app.setup import tls
from hpcpower.app.setup.plan import Plan, apply
from hpcpower.cli.main import main
from hpcpower.domain.site import Partition, Site
from hpcpower_proto.v1 import telemetry_pb2 as pb
from hpcpower_proto.v1.telemetry_pb2_grpc import TelemetryStub
from support.cluster import IDLE_W, NODES, running_cluster

pytestmark = pytest.mark.slurm

NO_HISTORY = ("model", "warning")


def report(cluster, node, *, offset_s=0, age_s=0, sensors=(), **sample):
    now_s = time.time() + offset_s
    fields = {"scope": pb.POWER_SCOPE_NODE, "node_w": IDLE_W, **sample}
    samples = [pb.NodeSample(sequence=1, end_time=now_s - age_s, interval_s=1, **fields)]
    request = pb.ReportRequest(node=node, stream_id=secrets.token_hex(8), sent_at=now_s, samples=samples)
    request.sensors.extend(sensors)
    with grpc.insecure_channel(f"unix:{cluster.daemon.state_dir}/admin.sock") as channel:
        TelemetryStub(channel).Report(request)


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(watchdog=True, control={"stale_s": 600}) as running:
        running.set_budget(3000)
        yield running


def doctor(cluster, *options):
    """Its complaints, by check and level."""
    argv = ["doctor", "--json", "--config", str(cluster.daemon.config_path), *options]
    result = CliRunner().invoke(main, argv, catch_exceptions=False)
    said, found = json.loads(result.stdout), {}
    assert result.exit_code == bool(said["faults"])
    for each in said["findings"]:
        if each["level"] in ("warning", "fault"):
            assert each["fix"]
            key = (each["check"], each["level"])
            found[key] = found.get(key, "") + f"{each['message']} => {each['fix']}\n"
    return found


@contextlib.contextmanager
def edited(path, old, new):
    before = path.read_text()
    assert old in before
    path.write_text(before.replace(old, new))
    try:
        yield
    finally:
        path.write_text(before)


@contextlib.contextmanager
def moved(path):
    aside = path.rename(path.with_suffix(".aside"))
    try:
        yield
    finally:
        aside.rename(path)


def test_before_any_node_reports(cluster):
    assert "no job is measured" in doctor(cluster)["accounting", "warning"]
    report(cluster, "n1", age_s=1000)
    said = doctor(cluster)["nodes", "warning"]
    assert "n1: stale" in said
    assert "n[2-4]: never heard" in said


@pytest.fixture
def healthy(cluster):
    for node in NODES:
        report(cluster, node)
    return cluster


def test_a_healthy_cluster_lacks_only_history(healthy):
    found = doctor(healthy, "--meter", "410")
    assert list(found) == [NO_HISTORY]
    assert "guesses" in found[NO_HISTORY]
    assert "doctor" not in healthy.slurm.run("squeue", "--all", "--format=%j").stdout
    assert CliRunner().invoke(main, ["doctor", "--strict", "--config", healthy.daemon.config_path]).exit_code == 1


@pytest.mark.parametrize(
    ("old", "new", "check", "level", "message"),
    [
        ("JobSubmitPlugins=lua", "", "plugin", "fault", "does not have lua"),
        (",bf_licenses", "", "bf_licenses", "fault", "lacks bf_licenses"),
        ("watts:5000", "watts:2500", "licence", "warning", "--watts 3001"),
        ("Hidden=YES", "", "holder", "warning", "not hidden"),
        ("MaxTime=UNLIMITED", "MaxTime=60", "holder", "warning", "time limit"),
        ("Nodes=h1 Hidden", "Nodes=h1,n1 Hidden", "holder", "warning", "also in main, other"),
        ("Hidden=YES", "Hidden=YES State=DOWN", "holder", "fault", "is DOWN"),
        ("PartitionName=holder", "PartitionName=spare", "holder", "warning", "--holder-node"),
        ("Licenses=watts:5000", "", "licence", "fault", "has no watts"),
    ],
)
def test_faults_in_slurm_conf(healthy, old, new, check, level, message):
    try:
        with edited(healthy.slurm.conf_path, old, new):
            healthy.slurm.run("scontrol", "reconfigure")
            assert message in doctor(healthy, "--no-test-job")[check, level]
    finally:
        healthy.slurm.run("scontrol", "reconfigure")


def test_a_drained_holder_node(healthy):
    healthy.slurm.run("scontrol", "update", "node=h1", "state=drain", "reason=test")
    found = doctor(healthy, "--no-test-job")
    healthy.slurm.run("scontrol", "update", "node=h1", "state=resume")
    assert "node=h1 state=resume" in found["holder", "fault"]


def test_faults_in_the_plugins_files(healthy):
    script = healthy.slurm.conf_path.with_name("job_submit.lua")
    for planted, message in (
        (moved(script), "will not start again"),
        (edited(script, "if ok then", "-- if ok then"), "does not chain"),
        (edited(script, "submit.sock", "other.sock"), "other.sock, but the daemon's is"),
        (edited(script, "/hpcpower.lua", "/gone/hpcpower.lua"), "gone/hpcpower.lua is missing"),
        (moved(healthy.slurm.module_folder / "hpcpower_shim.so"), "hpcpower_shim.so is missing"),
    ):
        with planted:
            assert message in doctor(healthy, "--no-test-job")["plugin", "fault"]


def test_a_chain_that_never_runs_is_found_by_the_test_job(healthy):
    hooks = "function slurm_job_submit() return 0 end\nfunction slurm_job_modify() return 0 end\n"
    healthy.slurm.write_job_submit(hooks + "if true then return 0 end")
    found = doctor(healthy)
    healthy.slurm.write_job_submit()
    assert "no prediction" in found["test job", "fault"]
    assert ("plugin", "fault") not in found


def test_a_socket_that_is_gone_or_closed_to_slurms_user(healthy):
    with moved(healthy.daemon.submit_socket):
        assert "nothing answers" in doctor(healthy, "--no-test-job")["sockets", "fault"]
    facts = Facts(load_config(healthy.daemon.config_path), time.time(), status={})
    assert "games may not use" in next(daemon.submit_socket(facts, pwd.getpwnam("games"))).message


@pytest.mark.parametrize(
    ("fields", "check", "level", "message"),
    [
        ({"node_w": None, "scope": pb.POWER_SCOPE_UNSPECIFIED}, "sensors", "fault", "n2: no power reading"),
        ({"scope": pb.POWER_SCOPE_COMPONENTS}, "sensors", "warning", "rest_of_node_w"),
        ({"sensors": [pb.SensorState(name="ipmi", problem="timed out")]}, "sensors", "warning", "n2: ipmi: timed out"),
        ({"offset_s": 120}, "clocks", "warning", "n2: up to 120 s off"),
    ],
)
def test_faults_on_a_node(healthy, fields, check, level, message):
    report(healthy, "n2", **fields)
    assert message in doctor(healthy, "--no-test-job")[check, level]


def test_a_meter_that_disagrees(healthy):
    assert "budget.outside_w = 200" in doctor(healthy, "--meter", "0.6kW")["meter", "fault"]
    assert "nodes alone read more" in doctor(healthy, "--meter", "300")["meter", "warning"]


def test_faults_in_the_configuration(healthy):
    path = healthy.daemon.config_path
    with edited(path, "lease_s", "lease"):
        assert "budget.lease: unknown key" in doctor(healthy)["configuration", "fault"]
    with edited(path, '"state_dir"', 'store_url = "postgresql://u:secret@/db"\n"state_dir"'):
        path.chmod(0o644)
        said = doctor(healthy, "--no-test-job")["configuration", "fault"]
    assert "password" in said
    assert "secret" not in said


def test_disabled(healthy):
    config = load_config(healthy.daemon.config_path)
    watchdog.disable(config)
    found = doctor(healthy, "--no-test-job")
    watchdog.enable(config)
    assert "hpcpowerctl enable" in found["daemon", "warning"]


def test_parts_that_have_stopped(healthy, monkeypatch):
    healthy.daemon.stop("watchdog")
    assert "hpcpower-watchdog" in doctor(healthy, "--no-test-job")["watchdog", "fault"]
    monkeypatch.setattr(client, "TIMEOUT_S", 0.5)
    healthy.daemon.send_signal(signal.SIGSTOP)
    assert "did not answer" in doctor(healthy)["daemon", "fault"]
    healthy.daemon.stop()
    assert "not running" in doctor(healthy)["daemon", "fault"]
    with edited(healthy.slurm.conf_path, "KillWait=1", "MessageTimeout=1"):
        healthy.slurm.stop_controller()
        assert "scontrol failed" in doctor(healthy)["scheduler", "fault"]


def test_an_expired_certificate_and_an_open_key(tmp_path, monkeypatch):
    files, plan = tls.tls_files(tmp_path), Plan()
    monkeypatch.setattr(tls, "LIFE", datetime.timedelta(hours=-1))
    tls.plan_server(plan, files, ["head"])
    apply(plan, tmp_path)
    files.server_key.chmod(0o644)
    (path := tmp_path / "hpcpower.toml").write_text(
        f'state_dir = "{tmp_path}"\nscheduler.kind = "none"\n'
        f'[network]\nlisten = "127.0.0.1:7461"\ncert_file = "{files.server}"\nkey_file = "{files.server_key}"\n'
    )
    expired, readable = (finding for check, finding in examine.examine(path, None) if check == "tls")
    assert "expired on" in expired.message
    assert "any user can read" in readable.message
    assert tls.plan_server(Plan(), files, ["head"])


@pytest.mark.parametrize(
    ("status", "message"),
    [
        ({"model": None}, "but no model"),
        ({"model": {"name": "default", "trained_jobs": 5000, "trained_s": 0}}, "ended 100 days ago"),
        ({"accuracy": {"jobs": 500, "mape_pct": 55, "bound_coverage": 0.95}}, "55% off"),
        ({"accuracy": {"jobs": 500, "mape_pct": 9, "bound_coverage": 0.6}}, "only 60%"),
    ],
)
def test_an_unhealthy_model_from_a_stand_in_status(tmp_path, status, message):
    now_s = 100 * 86400
    sound = {"labelled_jobs": 5000, "model": {"name": "m", "trained_jobs": 5000, "trained_s": now_s}, "accuracy": None}
    facts = Facts(load_config(None, tmp_path), now_s, status=sound)
    assert [each.level for each in measurement.model(facts)] == ["ok"]
    [finding] = measurement.model(facts._replace(status=sound | status))
    assert message in finding.message


@pytest.mark.parametrize(("parameters", "level"), [("(null)", "warning"), ("youngest_first,reclaim_licenses", "ok")])
def test_reclaim_licenses_on_a_stand_in_for_a_newer_slurm(tmp_path, monkeypatch, parameters, level):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f"#!/bin/sh\necho 'SLURM_CONF = /none'; echo 'PreemptParameters = {parameters}'\n")
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    config = load_config(None, tmp_path)
    site = Site(version="24.05.1", partitions={"urgent": Partition(preempts=frozenset({"main"}))})
    [finding] = SlurmChecks(config, site, False).by_name()["reclaim_licenses"](Facts(config, 0, site, {"watts": 9}))
    assert finding.level == level
