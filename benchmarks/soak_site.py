"""The soak's site: Slurm, the daemon, its watchdog, collectors and a database, with their state on one small disk."""

import contextlib
import struct
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from soak_nodes import GPUS_RATED_W, Node

import hpcpower_collector
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.slurm import PrivateSlurm
from hpcpower_proto.v1 import telemetry_pb2 as pb
from hpcpower_proto.v1 import telemetry_pb2_grpc
from support.cluster import IDLE_W, NODES, Cluster
from support.nvml import build_library
from support.postgres import Postgres

DISK_MB = 400
LICENCE_W = 4000
# The defaults, with minutes turned into seconds to suit jobs that last seconds.
SETTINGS = {
    "scheduler": {"poll_interval_s": 1.5},
    "hardware": {"idle_node_w": IDLE_W, "rated_node_w": IDLE_W + GPUS_RATED_W},
    "budget": {"ramp_pct_per_min": 600, "lease_s": 8, "caps": True},
    "control": {"settle_s": 4, "fall_half_life_s": 2, "stale_s": 8, "cap_hold_s": 4, "large_job_wait_s": 20},
    "telemetry": {"window_s": 2, "label_wait_s": 90},
}
# Stepping the host's clock would disturb everything else on it, so only hpcpower's processes see the step.
# A collector also reads its node's CPU time from the stand-in.
_CUSTOMISE = """
import mmap, os, struct, time
with open(os.environ["SOAK_CLOCK"], "rb") as file:
    step = mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)
time.time = lambda real=time.time: real() + struct.unpack("d", step)[0]
if "SOAK_PROC" in os.environ:
    import psutil
    psutil.PROCFS_PATH = os.environ["SOAK_PROC"]
"""


class Witness(telemetry_pb2_grpc.TelemetryServicer):
    """Relays the collectors' reports, and keeps its own account of what the daemon has acknowledged."""

    def __init__(self, socket: Path) -> None:
        self._socket, self._lock = socket, threading.Lock()
        self.acknowledged: dict[tuple[str, int], list[tuple[str, float]]] = {}  # by stream and sequence: jobs' joules

    def Report(self, request: pb.ReportRequest, context: grpc.ServicerContext) -> pb.ReportReply:
        try:
            with grpc.insecure_channel(f"unix:{self._socket}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
                reply = telemetry_pb2_grpc.TelemetryStub(channel).Report(request, timeout=context.time_remaining())
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        with self._lock:
            for sample in request.samples:
                if sample.sequence <= reply.acked_sequence:
                    joules = [(job.job_id, job.power_w * job.present_s) for job in sample.jobs]
                    self.acknowledged[request.stream_id, sample.sequence] = joules
        return reply


class Site(Cluster):
    disk: Path
    postgres: Postgres | None
    store_url: str | None
    nodes: dict[str, Node]
    witness: Witness

    def clock_env(self, host: str) -> dict[str, str]:
        if not (self.folder / "clock" / host).exists():
            (self.folder / "clock" / host).write_bytes(bytes(8))
        path = ":".join(filter(None, [str(self.folder / "clock"), self.slurm.env.get("PYTHONPATH")]))
        return {"SOAK_CLOCK": str(self.folder / "clock" / host), "PYTHONPATH": path}

    def step_clock(self, host: str, offset_s: float) -> None:
        with (self.folder / "clock" / host).open("r+b") as file:
            file.write(struct.pack("d", offset_s))

    def start_node(self, name: str) -> None:
        self.start_collector(
            name,
            self.nodes[name].gpus.env | self.clock_env(name) | {"SOAK_PROC": str(self.nodes[name].proc)},
            daemons=[f"unix:{self.folder}/witness.sock"],
            sensors=["nvml", "acpi"],
            allow_caps=True,
            sysfs_root=self.nodes[name].sysfs,
            proc_root=self.nodes[name].proc,
            state_dir=self.disk / name,
            notice_dir=self.folder / "notices",
            sample_s=0.5,
            interval_s=1,
            report_s=1,
        )


def _hooks(folder: Path) -> Iterator[str]:
    for name in ("prolog", "epilog"):
        script = Path(hpcpower_collector.__file__).parent / "slurm" / f"{name}.sh"
        (folder / name).write_text(f"#!/bin/sh\nexec {script} {folder}/notices\n")
        (folder / name).chmod(0o755)
        yield f"{name.title()}={folder / name}"


@contextlib.contextmanager
def _mounted(place: Path, *what: str | Path) -> Iterator[None]:
    place.mkdir(parents=True)
    subprocess.run(["mount", *what, place], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


@contextlib.contextmanager
def running_site(folder: Path, store: str) -> Iterator[Site]:
    with contextlib.ExitStack() as stack:
        disk, postgres, settings = folder / "disk", None, dict(SETTINGS)
        stack.enter_context(_mounted(disk, "-t", "tmpfs", "-o", f"size={DISK_MB}m,mode=755", "tmpfs"))
        for made in (disk / "daemon", disk / "postgres", folder / "clock"):
            made.mkdir()
        stack.enter_context(_mounted(folder / "slurm" / "run", "--bind", disk / "daemon"))
        (folder / "clock" / "sitecustomize.py").write_text(_CUSTOMISE)
        if store == "postgres":
            postgres = Postgres(disk / "postgres")
            postgres.start()
            stack.callback(postgres.stop)
            settings["store_url"] = postgres.new_url()
        conf = [*_hooks(folder), "MinJobAge=60", "MessageTimeout=30"]
        slurm = stack.enter_context(
            PrivateSlurm(folder / "slurm", watts=LICENCE_W, cgroups=True, licences={"tool": 4}, extra_conf=conf)
        )
        site = Site(folder, slurm, PrivateDaemon(folder, slurm, **settings), stack)
        site.disk, site.postgres, site.store_url = disk, postgres, settings.get("store_url")
        site.daemon.env |= site.clock_env("controller")
        stack.enter_context(site.daemon).start_watchdog()
        site.witness, relay = Witness(site.daemon.state_dir / "admin.sock"), grpc.server(ThreadPoolExecutor(8))
        telemetry_pb2_grpc.add_TelemetryServicer_to_server(site.witness, relay)
        relay.add_insecure_port(f"unix:{folder}/witness.sock")
        relay.start()
        stack.callback(relay.stop, 0)
        library = build_library(folder)
        site.nodes = {name: Node(name, folder / f"{name}-hardware", library) for name in NODES}
        for name in NODES:
            site.start_node(name)
        site.wait(site.polled_s)
        site.wait_collectors()
        yield site
