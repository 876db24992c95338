"""The C module alone, always under AddressSanitizer and UBSan with leak checks."""

import json
import os
import random
import socket
import subprocess
import time
from pathlib import Path

import pytest

from hpcpower.sandbox import sources
from hpcpower_proto.v1 import submit_pb2
from support import plugin_peers as peers
from support.lua_process import Lua
from support.services import open_folder, require

PATIENT_MS = 5000
PAUSED = [None, "paused after slow failures"]
LATE = [None, "call: deadline exceeded"]


@pytest.fixture(scope="module", params=["5.1", "5.4"])
def build(request, tmp_path_factory):
    require(f"lua{request.param}", "gcc", "make", "protoc-c")
    module = sources.build_shim(tmp_path_factory.mktemp("shim"), request.param, sanitize=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    return request.param, module, {**os.environ, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=1"}


@pytest.fixture
def path():
    with open_folder() as folder:
        yield folder / "submit.sock"


@pytest.fixture
def lua(build, path):
    version, module, env = build
    with Lua(version, env) as lua:
        lua("shim = assert(package.loadlib($, 'luaopen_hpcpower_shim'))()", module)
        lua("client = shim.client($, $)", path, PATIENT_MS)
        yield lua


def ask(lua, **request):
    return lua("return client:annotate($)", request)


def told_reserve_w(lua):
    return json.loads(lua.process.stdout.readline())[0]["reserve_w"]


def sockets(lua):
    return {fd: fd.readlink() for fd in Path(f"/proc/{lua.process.pid}/fd").iterdir() if fd.is_socket()}


def test_every_field_arrives_and_the_answer_returns(lua, path):
    request = {
        field.name: {field.TYPE_BYTES: b"\xff\0%s" + field.name.encode(), field.TYPE_BOOL: True}.get(
            field.type, field.number
        )
        for field in submit_pb2.Submission.DESCRIPTOR.fields
    }
    with peers.StandInDaemon(path) as daemon:
        assert ask(lua, **request) == [{**peers.ANSWER, "reserve_w": 150 * request["min_nodes"], "prefer": ""}]
        assert daemon.last_request() == submit_pb2.Submission(**request)

        ask(lua, script="s" * 50_000, user="u" * 5000, tasks=1e30, min_cpus=-1, max_nodes=float("nan"))
        assert daemon.last_request() == submit_pb2.Submission(script=b"s" * 16384, user=b"u" * 1024, tasks=2**32 - 1)


def test_one_private_connection_serves_many_large_calls(lua, path):
    with peers.StandInDaemon(path):
        ask(lua)
        before = sockets(lua)
        # Far more than HTTP/2's initial flow-control window.
        lua("for _ = 1, 400 do assert(client:annotate{script = ('x'):rep(16384)}) end")
        assert sockets(lua) == before
    (fd,) = before
    flags = int((fd.parents[1] / "fdinfo" / fd.name).read_text().split()[3], 8)
    assert flags & os.O_CLOEXEC and flags & os.O_NONBLOCK
    assert len(list((fd.parents[1] / "task").iterdir())) == 1
    lua("client = nil collectgarbage() collectgarbage()")
    assert not sockets(lua)


def test_no_call_is_lost_to_a_swap_or_a_restart(lua, path):
    with peers.StandInDaemon(path) as old:
        assert ask(lua)[0]
        with peers.StandInDaemon(path):
            old.go_away()
            assert all(ask(lua)[0] for _ in range(20))
            assert old.process.wait(20) == 0
    with peers.StandInDaemon(path):
        assert ask(lua)[0]


def test_a_connection_that_dies_during_a_call_is_tried_once_more(lua, path):
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        print("client:annotate{} return client:annotate{}", file=lua.process.stdin, flush=True)
        for reused in (True, False):
            with listener.accept()[0] as peer:
                peer.recv(65536)
                peer.sendall(peers.open_response(peers.grpc_body(reserve_w=1 if reused else 77)))
                while reused and peers.frame(0, 0, 1, bytes(5)) not in peer.recv(65536):
                    pass
        assert told_reserve_w(lua) == 77


def test_an_answer_may_come_in_pieces_and_one_that_nobody_asked_for_is_not_the_next_jobs(lua, path):
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        listener.settimeout(30)
        print("return client:annotate{}", file=lua.process.stdin, flush=True)
        with listener.accept()[0] as peer:
            peer.sendall(peers.open_response(b""))
            for byte in peers.grpc_body(reserve_w=1):
                peer.sendall(peers.frame(0, 0, 1, bytes([byte])))
                time.sleep(0.001)
            assert told_reserve_w(lua) == 1
            peer.sendall(peers.frame(0, 0, 1, peers.grpc_body(reserve_w=2)))
            print("return client:annotate{}", file=lua.process.stdin, flush=True)
            with listener.accept()[0] as fresh:
                fresh.sendall(peers.open_response(peers.grpc_body(reserve_w=3)))
                assert told_reserve_w(lua) == 3


def test_cheap_failures_never_pause(lua, path):
    for _ in range(10):
        assert ask(lua) == [None, "connect: No such file or directory"]
    with peers.StandInDaemon(path):
        for _ in range(5):
            assert ask(lua, name="fail") == [None, "gRPC status: 13"]
        assert ask(lua, name="huge") == [None, "reply: too large"]
        assert ask(lua)[0]


def test_one_slow_reply_is_forgiven_and_a_frozen_daemon_is_left_alone_for_a_while(lua, path):
    lua("client = shim.client($, 200)", path)
    with peers.StandInDaemon(path) as daemon:
        assert ask(lua, name="slow w=1")[0] is None
        assert ask(lua, name="w=2")[0]["reserve_w"] == 2
        with daemon.frozen():
            assert [ask(lua) for _ in range(4)] == [LATE, LATE, PAUSED, PAUSED]
        while (result := ask(lua)) == PAUSED:
            time.sleep(0.05)
        assert result[0]


def test_broken_protocol_gives_no_answer(lua, path):
    with peers.raw_server(path, peers.response(peers.grpc_body())):
        assert ask(lua)[0]["note"] == peers.NOTE
    for name, reply in peers.BROKEN_PROTOCOL.items():
        with peers.raw_server(path, reply):
            answer, why = ask(lua)
        assert answer is None and why and [answer, why] not in (LATE, PAUSED), name
    assert not sockets(lua)


@pytest.mark.parametrize(
    "endless", [peers.frame(0xEE, 0, 0, bytes(100)), peers.frame(6, 0, 0, bytes(8)), peers.SETTINGS]
)
def test_a_flood_ends_at_the_deadline_or_before(lua, path, endless):
    lua("client = shim.client($, 50)", path)
    with peers.raw_server(path, peers.SETTINGS, then=endless * 100):
        assert ask(lua)[0] is None


def test_mutated_responses_harm_nothing(lua, path):
    dice, answered = random.Random(1), []
    for _ in range(300):
        reply = bytearray(peers.response(peers.grpc_body()))
        for _ in range(dice.randint(1, 3)):
            reply[dice.randrange(len(reply))] = dice.randrange(256)
        with peers.raw_server(path, reply):
            answered += lua("return client:annotate{} ~= nil")
    assert set(answered) == {True, False}


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("client.annotate, client, {name = 'x', tasks = 'many'}", "field 'tasks' cannot be a string"),
        ("client.annotate, client, setmetatable({}, {__index = function() error('boom') end})", "boom"),
        ("client.annotate, {}, {}", "hpcpower_shim.client expected"),
        ("shim.client, ('x'):rep(108)", "1 to 107 bytes"),
        ("shim.client, 'x', 0/0", "deadline_ms"),
    ],
)
def test_misuse_is_a_lua_error(lua, call, complaint):
    ok, message = lua(f"return pcall({call})")
    assert not ok and complaint in message


def test_the_clock_is_the_monotonic_one(lua):
    assert time.monotonic() <= lua("return shim.monotonic_s()")[0] <= time.monotonic()


def test_links_to_neither_slurm_nor_lua(build):
    needed = subprocess.check_output(["ldd", build[1]], text=True)
    assert "libnghttp2" in needed and "liblua" not in needed and "libslurm" not in needed


def test_the_reply_decoder_survives_fuzzing(tmp_path):
    require("gcc", "make", "protoc-c")
    sources.build_shim(tmp_path, sanitize=True, target="fuzz")
    assert (tmp_path / "fuzz_reply").exists()
