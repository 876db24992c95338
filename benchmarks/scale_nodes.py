"""Simulated collectors: each has its own TLS connection on loopback, and a fresh MUNGE credential for each call."""

import asyncio
import os
import resource
import time
from pathlib import Path
from typing import NamedTuple

import grpc
from scale_slurm import NODES_PER_JOB, node_name

from hpcpower_proto import munge
from hpcpower_proto.v1 import telemetry_pb2 as pb
from hpcpower_proto.v1.telemetry_pb2_grpc import TelemetryStub

REPORT_S = 30
INTERVAL_S = 10
ATTEMPTS = 5


class Sent(NamedTuple):
    samples: int
    retries: int
    slowest_s: float


def report_from(nodes: int, reports: int, address: str, ca_file: Path, munge_socket: Path) -> Sent:
    # Real nodes have cores of their own, and would never make a submission wait for one.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    credentials = grpc.ssl_channel_credentials(ca_file.read_bytes())

    async def node(number: int, began_s: float) -> Sent:
        name, retries, slowest_s = node_name(number), 0, 0.0
        await asyncio.sleep(REPORT_S * number / nodes)
        async with grpc.aio.secure_channel(address, credentials, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            for turn in range(reports):
                await asyncio.sleep(began_s + REPORT_S * (turn + number / nodes) - time.monotonic())
                request, asked_s = _request(number, turn), time.monotonic()
                for _ in range(ATTEMPTS):
                    credential = munge.encode(munge.payload_for("Telemetry", name), str(munge_socket))
                    request.sent_at = time.time()
                    try:
                        await TelemetryStub(channel).Report(
                            request, timeout=20, metadata=[(munge.METADATA_KEY, credential)]
                        )
                        break
                    except grpc.RpcError:
                        retries += 1
                        await asyncio.sleep(2)
                slowest_s = max(slowest_s, time.monotonic() - asked_s)
        return Sent(reports * REPORT_S // INTERVAL_S, retries, slowest_s)

    async def all_nodes() -> list[Sent]:
        began_s = time.monotonic()
        return await asyncio.gather(*(node(number, began_s) for number in range(nodes)))

    samples, retries, slowest_s = zip(*asyncio.run(all_nodes()), strict=True)
    return Sent(sum(samples), sum(retries), max(slowest_s))


def _request(number: int, turn: int) -> pb.ReportRequest:
    count, now_s, power_w = REPORT_S // INTERVAL_S, time.time(), 300 + number % 200
    use = pb.ResourceUse(cpu_cores=8, cpu_pct=99, memory_mb=4000, memory_pct=50, read_bytes_per_s=1e6)
    job = pb.JobSample(job_id=str(number // NODES_PER_JOB + 1), present_s=INTERVAL_S, power_w=power_w, share=1, use=use)
    samples = [
        pb.NodeSample(
            sequence=turn * count + at + 1,
            end_time=now_s - (count - 1 - at) * INTERVAL_S,
            interval_s=INTERVAL_S,
            scope=pb.POWER_SCOPE_NODE,
            node_w=power_w,
            unattributed_w=0,
            use=use,
            jobs=[job],
        )
        for at in range(count)
    ]
    sensors = [pb.SensorState(name="ipmi", ok=True)]
    return pb.ReportRequest(node=node_name(number), stream_id="scale", sensors=sensors, samples=samples)
