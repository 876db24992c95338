"""Mostly faults that users of other power monitors have reported."""

import shutil
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower_collector.config import Config
from hpcpower_collector.errors import AbsentError
from hpcpower_collector.folding import Frame, fold
from hpcpower_collector.sensors.base import EnergyCounter, Part, Reading
from hpcpower_collector.sensors.polling import SENSORS, Sensors, Snapshot
from hpcpower_proto.v1 import telemetry_pb2 as pb
from support.sysfs import DRAM_RANGE_UJ, FakeSysfs, Zone, acpi_meter, write


class Bench:
    """One sensor, read on a virtual clock."""

    def __init__(self, name, root, *hardware, **settings):
        self.now_s, self._hardware = 0.0, hardware
        self.sensor = SENSORS[name](Config(sysfs_root=root, **settings), lambda: self.now_s)
        self.readings = self.sensor.read()

    def after(self, seconds=1):
        self.now_s += seconds
        for part in self._hardware:
            part.advance(seconds)
        self.readings = self.sensor.read()
        return {reading.device: reading.power_w and round(reading.power_w, 1) for reading in self.readings}


@settings(derandomize=True, deadline=None)
@given(st.floats(0, 262_000), st.lists(st.tuples(st.floats(1, 1900), st.floats(0.1, 100)), min_size=1))
def test_a_counter_gives_the_true_power_across_wraps(energy_j, steps):
    counter, now_s = EnergyCounter(Part.CPU, "package-0", 262_144), 0.0
    counter.update(energy_j, now_s)
    for power_w, span_s in steps:
        energy_j, now_s = (energy_j + power_w * span_s) % 262_144, now_s + span_s
        assert counter.update(energy_j, now_s).power_w == pytest.approx(power_w)


def test_each_rapl_zone_wraps_at_its_own_range(folder):
    sysfs = FakeSysfs(folder, sockets=1)
    for zone in sysfs.packages + sysfs.drams:
        zone.energy_uj = zone.range_uj - 1000
    sysfs.advance(0)
    assert Bench("rapl", folder, sysfs).after() == {"package-0": 50, "dram-0": 10}
    assert sysfs.packages[0].wraps == sysfs.drams[0].wraps == 1


def test_a_gap_that_could_hide_wraps_is_missing(folder):
    bench = Bench("rapl", folder, Zone(folder, "intel-rapl:0", "package-0", 400))
    assert bench.after(1500) == {"package-0": None}
    assert bench.after() == {"package-0": 400}


def test_a_wrap_without_a_range_is_missing_not_negative(folder):
    zone = Zone(folder, "intel-rapl:0", "package-0", 100, range_uj=10**9 + 5)
    (zone.folder / "max_energy_range_uj").unlink()
    bench = Bench("rapl", folder, zone)
    assert [bench.after(), bench.after()] == [{"package-0": None}, {"package-0": 100}]


@pytest.mark.parametrize("jump_uj", [-(10**9), 10**11])
def test_a_reset_or_a_spike_is_missing(folder, jump_uj):
    zone = Zone(folder, "intel-rapl:0", "package-0", 100)
    bench = Bench("rapl", folder, zone)
    zone.energy_uj += jump_uj
    assert [bench.after(), bench.after()] == [{"package-0": None}, {"package-0": 100}]


def test_overlapping_and_dead_zones_are_left_out(folder):
    names = {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:0:1": "uncore", "intel-rapl:1": "psys"}
    zones = [Zone(folder, path, name, 70) for path, name in (names | {"intel-rapl-mmio:0": "package-0"}).items()]
    Zone(folder, "intel-rapl:0:2", "dram", 0, DRAM_RANGE_UJ, energy_uj=0)
    bench = Bench("rapl", folder, *zones)
    assert bench.after() == {"package-0": 70}
    assert len(bench.readings) == 1


@pytest.mark.parametrize(("apart_uj", "total_w"), [(900, 100), (10**9, 200)])
def test_dies_are_summed_unless_they_mirror_one_counter(folder, apart_uj, total_w):
    dies = [Zone(folder, f"intel-rapl:{n}", f"package-0-die-{n}", 100, energy_uj=10**9 + n * apart_uj) for n in (0, 1)]
    assert sum(Bench("rapl", folder, *dies).after().values()) == total_w


def test_a_frozen_counter_is_missing_not_zero(folder):
    bench = Bench("rapl", folder, Zone(folder, "intel-rapl:0", "package-0", 0))
    assert bench.after() == {"package-0": None}
    assert "stands still" in bench.readings[0].problem


@pytest.mark.parametrize("name", sorted(set(SENSORS) - {"nvml"}))
def test_missing_hardware_is_absent(folder, name):
    with pytest.raises(AbsentError, match=str(folder)):
        Bench(name, folder)


def test_a_node_without_sensors_still_reports_its_jobs(node, monkeypatch):
    monkeypatch.delenv("FAKE_NVML_STATE")
    node.start(sysfs_root=node.folder / "empty").add_job(7, "0")
    node.run(11)
    sample = node.report()
    assert not sample.HasField("node_w")
    assert sample.scope == pb.POWER_SCOPE_UNSPECIFIED
    assert [(job.job_id, job.HasField("power_w")) for job in sample.jobs] == [("7", False)]
    assert not node.daemon.requests[-1].sensors


def test_an_unreadable_zone_is_logged_once_and_the_total_is_missing(node, caplog):
    node.start()
    zone = node.sysfs.packages.pop()
    (zone.folder / "energy_uj").unlink()
    (zone.folder / "energy_uj").mkdir()
    node.run(30)
    sample = node.report()
    assert not sample.HasField("node_w")
    assert [gpu.power_w for gpu in sample.gpus] == [60, 60]
    assert {state.name: state.ok for state in node.daemon.requests[-1].sensors} == {"rapl": False, "nvml": True}
    assert caplog.text.count("sensor rapl") == 1


def test_the_acpi_code_for_unknown_falls_back_to_components(node):
    acpi_meter(node.sysfs.root, 400)
    node.start().run(10)
    assert (node.report().node_w, node.report().scope) == (400, pb.POWER_SCOPE_NODE)
    acpi_meter(node.sysfs.root, 4_294_967.295)
    node.run(10)
    assert (node.report().node_w, node.report().scope) == (240, pb.POWER_SCOPE_COMPONENTS)


@pytest.mark.parametrize(("mean_ms", "node_w"), [(1000, 400), (300_000, 240)])
def test_an_acpi_meter_that_averages_over_minutes_is_not_used(node, mean_ms, node_w):
    write(acpi_meter(node.sysfs.root, 400), {"power1_average_interval": mean_ms})
    node.start().run(10)
    assert node.report().node_w == node_w


def test_the_rest_of_the_node_is_added_to_components_only(node):
    node.start(rest_of_node_w=100).run(10)
    assert (node.report().node_w, node.report().scope) == (340, pb.POWER_SCOPE_NODE)
    acpi_meter(node.sysfs.root, 400)
    node.run(70)  # a driver that is loaded late is found
    assert node.report().node_w == 400


class Scripted:
    def __init__(self, read):
        self.reads, self._read = 0, read

    def read(self):
        self.reads += 1
        return self._read()

    def close(self):
        pass


def poll(sensors, seconds, wait_s=60):
    now_s = [0.0]
    openers = {name: lambda config, clock, sensor=sensor: sensor for name, sensor in sensors.items()}
    polled = Sensors(Config(sensors=tuple(sensors), ipmi_period_s=1), lambda: now_s[0], openers)
    for now_s[0] in range(seconds):
        snapshot = polled.read(wait_s)
    polled.stop()
    return snapshot, polled.problems()


def test_one_meter_is_used_and_a_lesser_one_is_left_alone():
    acpi = Scripted(lambda: [Reading(Part.NODE, "acpi", 380)])
    snapshot, problems = poll({"ipmi": Scripted(lambda: [Reading(Part.NODE, "bmc", 400)]), "acpi": acpi}, 50)
    assert [reading.power_w for reading in snapshot.readings] == [400]
    assert acpi.reads == 1
    assert problems == {"ipmi": ""}


def test_a_failing_sensor_is_tried_ever_less_often():
    broken = Scripted(lambda: 1 / 0)
    _, problems = poll({"acpi": broken}, 1000)
    assert 5 < broken.reads < 20
    assert "ZeroDivisionError" in problems["acpi"]


def test_a_hung_sensor_is_asked_once_and_holds_up_no_other():
    release = threading.Event()
    hung, rapl = Scripted(release.wait), Scripted(lambda: [Reading(Part.CPU, "package-0", 90)])
    snapshot, problems = poll({"ipmi": hung, "rapl": rapl}, 20, wait_s=1)
    release.set()
    assert [reading.power_w for reading in snapshot.readings] == [90]
    assert (hung.reads, problems["ipmi"]) == (1, "no answer for 19 s")


def test_nvml_prefers_the_counter_and_falls_back_to_power(folder, gpus):
    gpus.cards[1].no_counter = True
    bench = Bench("nvml", folder, gpus)
    for card in gpus.cards:
        card.energy_mj += 40_000
    assert list(bench.after().values()) == [100, 60]
    gpus.cards[0].energy_mj = 5  # the driver was reloaded
    assert list(bench.after().values()) == [60, 60]


def test_a_gpu_that_is_lost_or_answers_nothing_is_missing(folder, gpus):
    bench = Bench("nvml", folder, gpus)
    gpus.cards[0].lost = True
    assert list(bench.after().values()) == [None, 60]
    gpus.cards[1].no_counter, gpus.cards[1].power_mw = True, 0
    assert list(bench.after().values()) == [None, None]
    assert [reading.problem.split(": ")[1] for reading in bench.readings] == ["GPU is lost", "Not Supported"]


@pytest.mark.parametrize(
    ("reasons", "limit_w", "throttled"), [(0x4, 400, False), (0x4, 300, True), (0x1, 300, False), (0x40, 400, True)]
)
def test_running_at_the_usual_limit_is_not_throttling(folder, gpus, reasons, limit_w, throttled):
    bench = Bench("nvml", folder, gpus)
    gpus.cards[0].throttle_reasons, gpus.cards[0].limit_mw, gpus.cards[0].util_pct = reasons, limit_w * 1000, 97
    bench.after()
    assert bench.readings[0].gpu[:5] == (97, limit_w, 100, 500, throttled)


def test_grace_hopper_counts_its_cpu_once(node):
    shutil.rmtree(node.sysfs.root / "class/powercap")
    node.sysfs.packages = node.sysfs.drams = []
    for number, (rail, watts) in enumerate({"Module": 230, "Grace": 100, "CPU": 70, "SysIO": 5}.items()):
        acpi_meter(node.sysfs.root, watts, number, f"{rail} Power Socket 0")
    for card in node.gpus.cards:
        card.name = b"NVIDIA GH200 480GB"
    node.start(sensors=("acpi", "rapl", "grace", "nvml"))
    node.gpus.cards[0].energy_mj += 1_000_000  # the module's counter includes the CPU
    node.run(10)
    assert (node.report().node_w, node.report().scope) == (220, pb.POWER_SCOPE_COMPONENTS)


def amd_card(root, number, model, files):
    device = write(root / f"devices/0000:{0xC1 + number:02x}:00.0", {"device": model, "gpu_busy_percent": 55})
    chip = write(root / f"class/hwmon/hwmon{9 - number}", {"name": "amdgpu", **files})
    (chip / "device").symlink_to(device)


def test_amd_cards_of_each_kind(folder):
    amd_card(folder, 0, "0x7408", {"power1_average": 500_000_000})
    amd_card(folder, 1, "0x7408", {"power1_average": 0})
    amd_card(folder, 2, "0x74a1", {"power1_average": "N/A", "power1_input": 600_000_000, "power1_cap": 750_000_000})
    amd_card(folder, 3, "0x74a1", {"power1_average": "N/A"})
    bench = Bench("amdgpu", folder)
    assert list(bench.after().values()) == [250, 250, 600, None]
    assert bench.readings[2].gpu[:2] == (55, 750)


def test_an_apu_is_not_added_to_its_own_cpu(folder):
    amd_card(folder, 0, "0x74a0", {"power1_input": 500_000_000})
    readings = [*Bench("amdgpu", folder).readings, Reading(Part.CPU, "package-0", 480)]
    assert fold([Frame(0, 1, Snapshot(readings, True))], None).power.node_w == 500


def test_cray_counters_go_by_their_own_time_freshness_and_startup(folder):
    def counters(joules, time_s, freshness, startup=1):
        files = {"energy": f"{joules} J {round(time_s * 1e6)} us", "freshness": freshness, "startup": startup}
        write(folder / "cray/pm_counters", files)

    counters(1000, 5, 1)
    bench = Bench("cray", folder)
    counters(1900, 5.9, 10)
    assert [bench.after(), bench.after()] == [{"pm_counters": 1000}, {"pm_counters": None}]
    counters(5000, 8, 1, startup=2)
    assert bench.after() == {"pm_counters": None}
    counters(5700, 9, 11, startup=2)
    assert bench.after() == {"pm_counters": 700}
