import contextlib
import os
import socket
import subprocess
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower_collector.config import Config
from hpcpower_collector.errors import CollectorError
from hpcpower_collector.sensors.ipmi import Ipmi, parse_dcmi, parse_watts_sensors
from support.collector import eventually
from support.services import require
from support.sysfs import write

IPMITOOL = """
    Instantaneous power reading:                   {} Watts
    Average power reading over sample period:      190 Watts
    Power reading state is:                   {}
"""
FREEIPMI = """Current Power                        : {} Watts
Average Power over sampling duration : 190 watts
Power Measurement                    : {}
"""


@pytest.mark.parametrize(
    ("form", "valid", "invalid"), [(IPMITOOL, "activated", "deactivated"), (FREEIPMI, "Active", "Not Available")]
)
def test_only_an_active_dcmi_reading_counts(form, valid, invalid):
    assert parse_dcmi(form.format(215, valid)) == 215
    with pytest.raises(CollectorError, match=invalid):
        parse_dcmi(form.format(215, invalid))


@settings(derandomize=True, deadline=None)
@given(st.text(), st.text())
def test_any_answer_gives_watts_or_an_error(power, state):
    assert all(watts >= 0 for watts in parse_watts_sensors(f"{state},{power},Watts,ok").values())
    with contextlib.suppress(CollectorError):
        assert parse_dcmi(IPMITOOL.format(power, state)) >= 0


@pytest.fixture
def local_bmc(folder, monkeypatch):
    """Opens the sensor with scripts in place of both programs."""

    def with_programs(ipmitool, freeipmi="exit 1", **settings):
        write(folder / "class/ipmi/ipmi0", {})
        for name, script in {"ipmitool": ipmitool, "ipmi-dcmi": freeipmi}.items():
            (write(folder / "bin", {name: f"#!/bin/sh\n{script}"}) / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
        return Ipmi(Config(sysfs_root=folder, **settings), time.monotonic)

    return with_programs


def test_freeipmi_stands_in_for_an_ipmitool_that_reads_zero(local_bmc):
    sensor = local_bmc(f"echo '{IPMITOOL.format(0, 'activated')}'", f"echo '{FREEIPMI.format(332, 'Active')}'")
    assert sensor.read()[0][1:3] == ("ipmi-dcmi", 332)


def test_one_supply_is_not_taken_for_the_node(local_bmc):
    script = "echo 'PS1 Input Power,150,Watts,ok'"
    with pytest.raises(CollectorError, match=r"set ipmi_sensor .*PS1 Input Power"):
        local_bmc(script)
    assert local_bmc(script, ipmi_sensor="PS1 Input Power").read()[0].power_w == 150


def test_a_hung_program_is_killed_and_its_key_is_not_shown(local_bmc):
    before = psutil.Process().children()
    with pytest.raises(CollectorError, match="did not answer") as raised:
        local_bmc("exec sleep 600", ipmi_timeout_s=0.1, ipmi_options=("-k", "hunter2"))
    assert "hunter2" not in str(raised.value)
    assert psutil.Process().children() == before


def watts_record(name):
    """A full sensor record for sensor 1: unit 6 (watts), 10 W a count."""
    body = [
        0x20,
        0,
        1,
        7,
        1,
        0x67,
        0x40,
        0x0B,
        1,
        *[0] * 6,
        0,
        6,
        0,
        0,
        10,
        *[0] * 22,
        0xC0 + len(name),
        *name.encode(),
    ]
    return " ".join(f"{byte:#04x}" for byte in (0, 0, 0x51, 1, len(body), *body))


def test_the_real_ipmitool_reads_a_simulated_bmc_that_has_no_dcmi(folder):
    require("ipmi_sim", "ipmitool")
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    lan = f"""name "bmc"
set_working_mc 0x20
startlan 1
addr 127.0.0.1 {port}
priv_limit admin
allowed_auths_admin md5
guid a123456789abcdefa123456789abcdef
endlan
user 2 true "reader" "secret" admin 10 md5"""
    emulation = f"""mc_setbmc 0x20
mc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02
sensor_add 0x20 0 1 0x0b 0x01 poll 50 file "{folder}/tens"
sensor_set_event_support 0x20 0 1 enable scanning per-state {" ".join(["0" * 15] * 4)}
main_sdr_add 0x20 {watts_record("Pwr Consumption")}
mc_enable 0x20"""
    write(folder, {"lan.conf": lan, "sim.emu": emulation, "tens": 30, "password": "secret"})
    options = (
        "-I",
        "lanplus",
        "-C",
        "3",
        "-H",
        "127.0.0.1",
        "-p",
        str(port),
        "-U",
        "reader",
        "-f",
        f"{folder}/password",
    )
    command = ["ipmi_sim", "-c", "lan.conf", "-f", "sim.emu", "-s", ".", "-n"]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL) as simulator:
        try:
            eventually(lambda: psutil.Process(simulator.pid).net_connections("udp"))
            eventually(lambda: b",300," in subprocess.run(["ipmitool", *options, "-c", "sdr"], stdout=-1).stdout, 15)
            sensor = Ipmi(Config(sysfs_root=folder, ipmi_options=options), time.monotonic)
            assert sensor.read()[0][1:3] == ("ipmitool sdr", 300)
            write(folder, {"tens": 45})
            eventually(lambda: sensor.read()[0].power_w == 450)
        finally:
            simulator.kill()
