import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower_collector.caps.plan import Holding, Range, divide
from hpcpower_proto.v1 import telemetry_pb2 as pb
from support.collector import COLLECTOR, eventually, running_collector, scratch_settings, write_config
from support.sysfs import FakeJob, FakeSysfs, counting, write

ORIGINAL = [400, 400, 250, 250]


def limits(node):
    return node.gpus.limits_w() + [package.limit_w() for package in node.sysfs.packages]


def lease(node, target_w, lease_s=100):
    """Leases job 1, and returns what the next request says of it."""
    node.daemon.leases = [pb.CapLease(job_id="1", target_w=target_w, lease_s=lease_s)]
    node.report()
    node.report()
    return next(iter(node.daemon.requests[-1].caps), None)


@pytest.fixture
def hot(node):
    """Job 1 has the node, and draws 1200 W: 2 x 390 on GPUs, 2 x 200 on packages and 20 on DRAM."""
    for card, package in zip(node.gpus.cards, node.sysfs.packages, strict=True):
        card.power_mw, package.power_w = 390_000, 200
    node.add_job(1, "0-7", gpus="0,1", cores=8)
    node.start(allow_caps=True).run(10)
    return node


draws = st.lists(st.floats(1, 700), max_size=4)


@settings(derandomize=True, deadline=None)
@given(st.floats(1, 6000), st.floats(0, 500), draws, draws)
def test_limits_stay_in_range_and_meet_any_target_within_reach(target_w, other_w, gpu_w, package_w):
    holding = Holding(
        None, *({f"{kind}{n}": w for n, w in enumerate(ws)} for kind, ws in enumerate((gpu_w, package_w)))
    )
    ranges = dict.fromkeys([*holding.gpu_w, *holding.package_w], Range(100.5, 700))
    lowered, expected_w = divide(target_w, other_w + sum(gpu_w) + sum(package_w), holding, ranges)
    assert all(100.5 <= watts < 700 for watts in lowered.values())
    assert expected_w <= max(target_w, other_w + 100.5 * len(ranges)) + 1e-6


def test_gpus_take_the_cut_first_and_the_job_is_marked(hot):
    state = lease(hot, 1000)
    assert limits(hot) == [270, 270, 250, 250]
    assert [(limit.limit_w, limit.original_w) for limit in state.limits] == [(270, 400)] * 2
    assert (state.expected_w, state.problem) == (960, "")
    hot.run(10)
    assert hot.report().jobs[0].capped


def test_a_target_out_of_reach_stops_at_the_devices_minimum(hot):
    assert lease(hot, 50).expected_w == 420
    assert limits(hot) == [100, 100, 100, 100]


def test_a_high_target_raises_nothing_above_the_original(hot):
    lease(hot, 500)
    assert not lease(hot, 5000).limits
    assert limits(hot) == ORIGINAL


def test_caps_are_off_unless_allowed(hot):
    hot.start().run(10)
    assert lease(hot, 500) is None
    assert (limits(hot), hot.daemon.requests[-1].caps_allowed) == (ORIGINAL, False)


@pytest.mark.parametrize("target_w", [0, -5, float("nan"), float("inf")])
def test_a_senseless_target_is_ignored(hot, target_w):
    assert (lease(hot, target_w), limits(hot)) == (None, ORIGINAL)


@pytest.mark.parametrize("cause", ["job ends", "daemon is silent", "lease is withdrawn", "collector restarts"])
def test_limits_come_back(hot, cause):
    lease(hot, 50, lease_s=30)
    hot.run(20)
    assert limits(hot) == [100] * 4
    if cause == "job ends":
        hot.end_job(1)
        hot.run(1)
    elif cause == "daemon is silent":
        hot.run(10)
    elif cause == "lease is withdrawn":
        hot.daemon.leases = []
        hot.report()
    else:
        hot.start(allow_caps=False)
    assert limits(hot) == ORIGINAL
    assert not list(hot.folder.glob("state/n1/limits/*.json"))


@pytest.mark.parametrize(("cpus", "expected"), [("7", [100, 400, 100, 250]), ("", [100, 400, 250, 250])])
def test_what_another_job_comes_to_share_is_released(hot, cpus, expected):
    lease(hot, 50)
    hot.add_job(2, cpus, gpus="1")
    hot.run(1)
    assert limits(hot) == expected


def test_no_cap_without_a_saved_limit(hot):
    write(hot.folder / "state/n1", {"limits": "a file in the way"})
    assert "cannot be saved" in lease(hot, 50).problem
    assert limits(hot) == ORIGINAL


def test_refused_ignored_and_disabled_limits_are_reported(hot):
    hot.gpus.cards[0].refuses_limits = hot.gpus.cards[1].ignores_limits = True
    write(hot.sysfs.packages[0].folder, {"enabled": 0})
    state = lease(hot, 50)
    assert [limit.device for limit in state.limits] == ["package-1"]
    assert all(text in state.problem for text in ("Insufficient Permissions", "reads back 400 W", "turned off"))
    assert not state.HasField("expected_w")


def test_a_failed_restore_is_tried_again(hot):
    lease(hot, 50, lease_s=5)
    hot.gpus.cards[0].refuses_limits = True
    hot.run(6)
    assert limits(hot) == [100, 400, 250, 250]
    assert hot.agent.capper.step() is not None
    hot.gpus.cards[0].refuses_limits = False
    hot.run(1)
    assert limits(hot) == ORIGINAL


def test_sigkill_at_every_step_of_capping(folder, nvml_library):
    script = Path(__file__).with_name("kill_while_capping.py")
    done = subprocess.run([sys.executable, script, folder, nvml_library], stdout=subprocess.PIPE, check=True)
    outcome = json.loads(done.stdout)
    assert outcome["not_restored"] == []
    assert outcome["kills"] > outcome["kills_with_a_lowered_limit"] > 50


@pytest.mark.parametrize("ending", ["sigterm", "sigkill", "daemon dies"])
def test_a_real_collector_puts_limits_back(folder, gpus, daemon, ending):
    sysfs = FakeSysfs(folder / "sys")
    FakeJob(folder / "cgroup", "job_1", "0-3")
    write(folder / "notices/n1", {"1.start": "started=1\ngpus=0"})
    periods = {"sample_s": 0.1, "interval_s": 0.2, "report_s": 0.2}
    settings = scratch_settings(folder, sensors=["rapl", "nvml"], allow_caps=True, **periods)
    config = write_config(folder / "collector.toml", settings)
    restore = [*COLLECTOR, "restore-caps", "--json", "--config", config]
    daemon.leases = [pb.CapLease(job_id="1", target_w=10, lease_s=2 if ending == "daemon dies" else 600)]

    def now():
        return [gpus.limits_w()[0], (sysfs.packages[0].folder / "constraint_1_power_limit_uw").read_text()]

    original = now()
    with counting(sysfs, gpus), running_collector(config, gpus.env) as process:
        eventually(lambda: now() == [100, "100000000\n"])
        if ending == "sigterm":
            process.terminate()
            assert process.wait() == 0
        elif ending == "sigkill":
            assert b"is running" in subprocess.run(restore, env=gpus.env, capture_output=True).stderr
            process.kill()
            process.wait()
            restored = json.loads(subprocess.check_output(restore, env=gpus.env))["restored"]
            assert restored == [gpus.uuids[0], "package-0"]
        else:
            daemon.stop()
            eventually(lambda: now() == original)
        assert now() == original
