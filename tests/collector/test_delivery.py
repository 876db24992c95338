import contextlib
import itertools
import os
import subprocess

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower_collector.config import Config
from hpcpower_collector.delivery import spool as spool_module
from hpcpower_collector.delivery.link import Link
from hpcpower_collector.delivery.spool import Spool
from hpcpower_collector.errors import CollectorError
from hpcpower_proto import munge
from hpcpower_proto.v1 import telemetry_pb2 as pb
from support.collector import StandInDaemon, eventually, running_collector, scratch_settings, write_config
from support.services import open_folder, require, require_root
from support.sysfs import acpi_meter
from support.tls import Authority


def assert_unbroken(samples, seconds):
    assert sum(sample.interval_s for sample in samples) == seconds
    for earlier, later in itertools.pairwise(samples):
        assert later.end_time - later.interval_s == pytest.approx(earlier.end_time, abs=1e-3, rel=0)


def test_ten_minutes_of_outage_and_a_restart_lose_nothing(node):
    node.start().run(30)
    node.report()
    node.daemon.stop()
    pauses_s = []
    for minute in range(10):
        node.run(60)
        pauses_s.append(node.agent.sender.step())
        if minute == 7:
            node.start()
    node.daemon.start()
    node.report()
    assert_unbroken(node.daemon.samples, 630)
    assert len(set(pauses_s)) == 10
    assert pauses_s[0] <= 2 < 15 <= pauses_s[7] <= 60
    assert not list(node.folder.glob("state/n1/spool/*"))


def test_a_lost_reply_is_resent_and_counted_once(node):
    node.start().run(30)
    node.daemon.lose_replies = True
    node.report()
    node.daemon.lose_replies = False
    node.run(10)
    node.report()
    assert [[s.sequence for s in request.samples] for request in node.daemon.requests] == [[1, 2, 3], [1, 2, 3, 4]]
    assert_unbroken(node.daemon.samples, 40)


@pytest.mark.parametrize("step_s", [-300, 300])
def test_spooled_samples_keep_their_age_across_a_clock_step(node, step_s):
    node.start().run(20)
    node.wall_ahead_s += step_s
    node.start().run(10)
    node.report()
    ages_s = [request.sent_at - sample.end_time for request in node.daemon.requests for sample in request.samples]
    assert ages_s == pytest.approx([20, 10, 0])


def test_the_next_daemon_is_tried(node):
    node.start(daemons=(f"unix:{node.folder}/nobody", node.daemon.address)).run(10)
    assert node.agent.sender.step() <= 1
    assert not node.daemon.samples
    node.report()
    node.report()
    assert len(node.daemon.requests) == 2


def fill(spool, count, padding=1000):
    for _ in range(count):
        spool.append(pb.NodeSample(end_time=5, gpus=[pb.GpuSample(uuid="x" * padding)]), 100)


def drain(spool):
    sent = []
    while (batch := spool.oldest(100)).samples:
        sent += [(batch.stream_id, sample.sequence) for sample in batch.samples]
        spool.acknowledge(*sent[-1])
    return sent


def test_a_full_spool_drops_the_oldest_and_counts_them(folder):
    spool = Spool(folder, 1 << 20, "b007")
    fill(spool, 3000)
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 1 << 20
    assert spool.dropped > 0
    assert [sequence for _, sequence in drain(spool)] == list(range(spool.dropped + 1, 3001))


def test_a_really_full_disk(folder, monkeypatch):
    require_root()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder]).returncode:
        pytest.skip("cannot mount a small file system")
    try:
        monkeypatch.setattr(spool_module, "MEMORY_BYTES", 1 << 20)
        spool = Spool(folder, 64 << 20, "b007")
        fill(spool, 500)
        assert [sequence for _, sequence in drain(spool)] == list(range(1, 501))
        fill(spool, 3000)
        assert spool.dropped + len(drain(spool)) == 3000 > spool.dropped > 1500
        fill(spool, 500)
        restarted = Spool(folder, 64 << 20, "b007")
        fill(restarted, 500)
        sent = drain(restarted)
        assert sent[0] == (spool.stream_id, 3501)
        assert 500 < len(set(sent)) == len(sent)
    finally:
        subprocess.run(["umount", folder], check=True)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 400), st.binary(max_size=40))
def test_a_torn_spool_file_keeps_its_whole_samples(length, junk):
    with open_folder() as folder:
        fill(first := Spool(folder, 1 << 20, "b007"), 5, padding=40)
        (file,) = folder.iterdir()
        whole = min(5, length // (file.stat().st_size // 5))
        file.write_bytes(file.read_bytes()[:length] + b"\xff" + junk)
        fill(second := Spool(folder, 1 << 20, "b007"), 1)
        assert drain(second) == [*((first.stream_id, n + 1) for n in range(whole)), (second.stream_id, 1)]


def test_samples_from_before_a_reboot_keep_their_wall_time(folder):
    fill(Spool(folder, 1 << 20, "b007"), 1)
    assert Spool(folder, 1 << 20, "b008").oldest(9999).samples[0].end_time == 105


def test_sigkill_in_mid_stream(folder, daemon):
    acpi_meter(folder / "sys", 300)
    periods = {"sample_s": 0.1, "interval_s": 0.1, "report_s": 0.1}
    config = write_config(folder / "collector.toml", scratch_settings(folder, sensors=["acpi"], **periods))
    for run in range(3):
        daemon.lose_replies = False
        with running_collector(config):
            eventually(lambda run=run: len(daemon.stored) > run and len(list(daemon.stored.values())[run]) > 2)
            daemon.lose_replies, heard = True, len(daemon.requests)
            eventually(lambda heard=heard: len(daemon.requests) > heard + 2)
    assert all(sequences == list(range(1, len(sequences) + 1)) for sequences in daemon.stored.values())
    sent = [(r.stream_id, s.sequence, round(s.interval_s, 6)) for r in daemon.requests for s in r.samples]
    assert len(sent) > len(set(sent)) == len(daemon.samples)
    times = [sample.end_time for sample in daemon.samples]
    assert times == sorted(set(times))


@contextlib.contextmanager
def munged(folder, name, key="key", clock=None):
    require("munged", "mungekey")
    if not (folder / key).exists():
        subprocess.run(["mungekey", "--create", f"--keyfile={folder / key}"], check=True)
    env = dict(os.environ)
    if clock:
        require("faketime")
        preload = subprocess.check_output(["faketime", "-m", "now", "printenv", "LD_PRELOAD"], text=True)
        env |= {"LD_PRELOAD": preload.strip(), "FAKETIME": clock}
    socket = folder / f"{name}.sock"
    files = [f"--key-file={folder / key}", f"--pid-file={folder / name}.pid", f"--seed-file={folder / name}.seed"]
    command = ["munged", "--foreground", "--force", f"--socket={socket}", *files]
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as process:
        try:
            eventually((folder / f"{name}.pid").exists)
            yield str(socket)
        finally:
            process.kill()


def test_munge_tells_its_refusals_apart(folder):
    with munged(folder, "ours") as ours, munged(folder, "theirs", key="other") as theirs:
        credential = munge.encode(b"a\0b", ours)
        assert munge.decode(credential, ours) == (os.geteuid(), os.getegid(), b"a\0b")
        with pytest.raises(munge.ReplayedCredentialError):
            munge.decode(credential, ours)
        for invalid in ("", "MUNGE:AAAA:", munge.encode(b"", theirs)):
            with pytest.raises(munge.InvalidCredentialError):
                munge.decode(invalid, ours)
    with pytest.raises(munge.MungeUnavailableError):
        munge.encode(b"", str(folder / "nobody"))


@pytest.mark.parametrize("clock", ["+330", "-330"])
def test_munge_accepts_a_node_whose_clock_is_over_five_minutes_off(folder, clock):
    with munged(folder, "server") as server, munged(folder, "node", clock=clock) as node:
        assert munge.decode(munge.encode(b"n1", node), server).payload == b"n1"
        with pytest.raises(munge.ExpiredCredentialError):
            munge.decode(munge.encode(b"n1", node, ttl_s=300), server)


def tls_daemon(authority, check, **options):
    cert, key = authority.issue("localhost")
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], **options)
    return StandInDaemon("127.0.0.1:0", credentials, check)


def test_every_call_over_tls_has_a_fresh_credential_for_this_node(folder):
    authority, payloads = Authority(folder), []

    def check(request, context):
        payloads.append(munge.decode(dict(context.invocation_metadata())[munge.METADATA_KEY], socket).payload)

    with munged(folder, "munge") as socket, tls_daemon(authority, check) as daemon:
        settings = {"node": "n1", "daemons": (daemon.address,), "munge_socket": socket}
        link = Link(Config(ca_file=authority.ca_file, **settings))
        for _ in range(2):
            link.report(pb.ReportRequest(), 30)
        with pytest.raises(CollectorError, match="UNAVAILABLE"):
            Link(Config(ca_file=Authority(folder, "stranger").ca_file, **settings)).report(pb.ReportRequest(), 30)
    assert payloads == [b"hpcpower.v1.Telemetry n1"] * 2


def test_a_client_certificate_replaces_munge(folder):
    authority, names = Authority(folder), []
    cert_file, key_file = authority.issue("n1")
    options = {"root_certificates": authority.ca_file.read_bytes(), "require_client_auth": True}
    with tls_daemon(authority, lambda _, context: names.extend(context.peer_identities()), **options) as daemon:
        config = Config(daemons=(daemon.address,), ca_file=authority.ca_file, cert_file=cert_file, key_file=key_file)
        Link(config).report(pb.ReportRequest(), 30)
    assert names == [b"n1"]
