"""What the Slurm plugin may find at its socket and in its policy file. Run as a script, a stand-in daemon."""

import contextlib
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from hpcpower_proto.v1 import submit_pb2, submit_pb2_grpc

NOTE = "hpcpower[min=210W avg=305W max=340W upper=362W id=0123456789abcdef]"
ANSWER = {"note": NOTE, "min_node_w": 210, "avg_node_w": 305, "max_node_w": 340, "upper_node_w": 362}
WORKERS = 8


def policy(*partitions, **changes):
    values = {"version": 1, "field": "admin_comment", "licence": "watts", "limit_w": 1000, "trusted_uids": "0,64030"}
    values |= {"het_components": 1, **changes}
    partitions = partitions or ("main enforce=1 node_w=220", "* enforce=0 node_w=220")
    lines = [f"{key}={value}" for key, value in values.items()]
    lines += [f"partition={name} cpus=8 gpus=2 nodes=4 {rest}" for name, rest in (p.split(" ", 1) for p in partitions)]
    return "\n".join(lines) + "\n"


class _Submit(submit_pb2_grpc.SubmitServicer):
    """Reserves 150 W a node. The job's name can ask for something else: w=600, prefer=cool, slow, fail, huge."""

    def __init__(self, record):
        self._record = record

    def Annotate(self, request, context):
        self._record.write_bytes(request.SerializeToString())
        wishes = dict(re.findall(r"(\w+)=?(\w*)", request.name.decode("latin-1")))
        if "slow" in wishes:
            time.sleep(2)
        if "fail" in wishes:
            context.abort(grpc.StatusCode.INTERNAL, "as asked")
        answer = {**ANSWER, "note": "x" * 100_000} if "huge" in wishes else ANSWER
        reserve_w = int(wishes.get("w", 150)) * max(request.min_nodes, 1)
        return submit_pb2.Annotation(**answer, reserve_w=reserve_w, prefer=wishes.get("prefer", ""))

    def AnnotateEach(self, requests, context):
        return (self.Annotate(request, context) for request in requests)


class StandInDaemon:
    """A real grpcio server in a process of its own. Like the daemon, it renames its socket into place."""

    def __init__(self, path):
        self._record = path.with_name("last-request")
        self.process = subprocess.Popen([sys.executable, __file__, path, self._record], stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"ready\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def last_request(self):
        return submit_pb2.Submission.FromString(self._record.read_bytes())

    def go_away(self):
        self.process.terminate()
        assert self.process.stdout.readline() == b"leaving\n"

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def _headers(flags, **fields):
    """HPACK literals, without Huffman coding."""
    pairs = [(name.replace("_", "-").replace("http-", ":"), value) for name, value in fields.items()]
    return frame(1, flags, 1, "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in pairs).encode())


SETTINGS = frame(4, 0, 0)
_OPENING = SETTINGS + _headers(4, http_status="200", content_type="application/grpc")


def grpc_body(message=None, **changes):
    if message is None:
        message = submit_pb2.Annotation(**{**ANSWER, "reserve_w": 150, **changes}).SerializeToString()
    return struct.pack(">BI", 0, len(message)) + message


def open_response(body):
    """The first answer on a stream that goes on."""
    return _OPENING + frame(0, 0, 1, body)


def response(body, status="0"):
    """All that a server says on a connection whose first call it answers and ends."""
    return open_response(body) + _headers(5, grpc_status=status)


BROKEN_PROTOCOL = {
    "hang-up": b"",
    "http1": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi",
    "noise": bytes(range(256)) * 40,
    "oversized-frame": SETTINGS + b"\xff\xff\xff\x00\x00\x00\x00\x00\x01",
    "bad-hpack": SETTINGS + frame(1, 4, 1, b"\xff" * 20),
    "reset": SETTINGS + frame(3, 0, 1, struct.pack(">I", 7)),
    "goaway": SETTINGS + frame(7, 0, 0, bytes(8)),
    "push": SETTINGS + frame(5, 4, 1, struct.pack(">I", 2) + b"\x82"),
    "http-404": SETTINGS + _headers(5, http_status="404"),
    "no-trailers": _OPENING + frame(0, 1, 1),
    "cut-short": open_response(grpc_body())[:-10],
    "status-13": response(b"", "13"),
    "status-words": response(b"", "0 fine"),
    "no-message": response(b""),
    "two-messages": response(grpc_body() * 2),
    "compressed": response(b"\1" + grpc_body()[1:]),
    "lying-length": response(b"\0\xff\xff\xff\xff" + grpc_body()[5:]),
    "not-protobuf": response(grpc_body(b"\xff" * 50)),
    "lying-field": response(grpc_body(b"\x0a\xff\xff\xff\x7fabc")),
    "wrong-wire-type": response(grpc_body(b"\x08\x01")),
    "long-note": response(grpc_body(note="x" * 300)),
    "large-reply": response(grpc_body(note="x" * 9000)),
}
IMPLAUSIBLE = {
    "empty": {"note": "", "reserve_w": 0, "min_node_w": 0, "avg_node_w": 0, "max_node_w": 0},
    "format-note": {"note": "hpcpower[%s%n]"},
    "two-line-note": {"note": NOTE + "\nLicenses=x"},
    "wordy-note": {"note": f"hpcpower[{'x' * 220}]"},
    "no-watts": {"reserve_w": 0},
    "zero-min": {"min_node_w": 0},
    "min-above-avg": {"min_node_w": 306},
    "avg-above-max": {"avg_node_w": 341},
    "nan": {"avg_node_w": float("nan")},
    "infinite": {"max_node_w": float("inf")},
}


@contextlib.contextmanager
def raw_server(path, reply, *, then=None):
    """Answers each connection's first bytes with `reply`; then hangs up, or repeats `then` until the client does."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as peer, contextlib.suppress(OSError):
                    peer.recv(65536)
                    peer.sendall(reply)
                    while then:
                        peer.sendall(then)

    path.unlink(missing_ok=True)
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def _main(path, record):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    server = grpc.server(ThreadPoolExecutor(WORKERS))
    submit_pb2_grpc.add_SubmitServicer_to_server(_Submit(record), server)
    draft = path.with_name(f"{os.getpid()}.sock")
    server.add_insecure_port(f"unix:{draft}")
    server.start()
    draft.replace(path)
    print("ready", flush=True)
    signal.sigwait([signal.SIGTERM])
    stopped = server.stop(grace=30)
    print("leaving", flush=True)
    stopped.wait()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]))
