"""A stand-in daemon, and the collector as a process."""

import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from hpcpower_proto.v1 import telemetry_pb2 as pb
from hpcpower_proto.v1.telemetry_pb2_grpc import add_TelemetryServicer_to_server

COLLECTOR = (sys.executable, "-m", "hpcpower_collector")


class StandInDaemon:
    """Stores by the protocol's rule. What it has stored outlives stop() and start()."""

    def __init__(self, address, credentials=None, check=lambda request, context: None):
        self.address, self._credentials, self._check = address, credentials, check
        self.requests, self.samples, self.leases, self.stored = [], [], [], {}
        self.lose_replies = False

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(1))
        add_TelemetryServicer_to_server(self, self._server)
        if self._credentials:
            self.address = f"127.0.0.1:{self._server.add_secure_port(self.address, self._credentials)}"
        else:
            self._server.add_insecure_port(self.address)
        self._server.start()
        return self

    def stop(self, *_):
        self._server.stop(0).wait()

    __enter__, __exit__ = start, stop

    def Report(self, request, context):
        self._check(request, context)
        stored = self.stored.setdefault(request.stream_id, [])
        for sample in request.samples:
            if not stored or sample.sequence > stored[-1]:
                stored.append(sample.sequence)
                self.samples.append(sample)
        self.requests.append(request)
        if self.lose_replies:
            context.abort(grpc.StatusCode.UNAVAILABLE, "died before the reply")
        return pb.ReportReply(acked_sequence=stored[-1] if stored else 0, caps=self.leases)

    def of_job(self, job_id):
        return [job for sample in list(self.samples) for job in sample.jobs if job.job_id == str(job_id)]


def scratch_settings(folder, **settings):
    """Settings that keep a collector inside `folder`."""
    roots = {"sysfs_root": "sys", "cgroup_root": "cgroup", "state_dir": "state", "notice_dir": "notices"}
    defaults = {"node": "n1", "daemons": (f"unix:{folder}/daemon.sock",), "sensors": ("rapl",)}
    return {key: folder / name for key, name in roots.items()} | defaults | settings


def write_config(path, settings):
    path.write_text("".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items()))
    return path


@contextlib.contextmanager
def running_collector(config_path, env=None):
    process = subprocess.Popen([*COLLECTOR, "run", "--config", config_path], env={**os.environ, **(env or {})})
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def eventually(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "waited in vain"
        time.sleep(0.02)
    return value
