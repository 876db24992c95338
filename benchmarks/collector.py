"""The collector's cost and accuracy: default periods, 8 GPUs, 2 sockets, 32 jobs, reporting over TLS.

The real program runs against synthetic hardware: sysfs and cgroup trees in a scratch folder, and a stand-in NVML
library. Its cost leaves out the time that a real driver would take. Needs a C compiler.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.collector import StandInDaemon, eventually, running_collector, scratch_settings, write_config
from support.nvml import FakeGpus, build_library
from support.sysfs import FakeJob, FakeSysfs, write
from support.tls import Authority

GPUS, JOBS, CPUS_PER_JOB, PROCESSES_PER_JOB = 8, 32, 4, 4
GPU_W, PACKAGE_W, DRAM_W = 350, 200, 30
NODE_W = GPUS * GPU_W + 2 * (PACKAGE_W + DRAM_W)
STEP_S = 0.02
WARM_UP_S = 8


def signal_s(time_s: float) -> float:
    """The integral of the load, 1 + 0.4 sin(t / 3), which multiplies each part's mean watts."""
    return time_s - 1.2 * math.cos(time_s / 3)


def make_jobs(folder: Path, gpus: FakeGpus) -> list[FakeJob]:
    jobs = []
    for n in range(JOBS):
        cpus = f"{n * CPUS_PER_JOB}-{(n + 1) * CPUS_PER_JOB - 1}"
        jobs.append(FakeJob(folder / "cgroup", f"job_{n + 1}", cpus, pids=[os.getpid()] * PROCESSES_PER_JOB, cores=3))
        write(
            folder / "notices/n1", {f"{n + 1}.start": f"started=1\ncpus={CPUS_PER_JOB}\ngpus={n if n < GPUS else ''}"}
        )
    for card in gpus.cards:
        card.power_mw, card.util_pct, card.pid = GPU_W * 1000, 80, os.getpid()
    return jobs


def cpu_s(pid: int) -> float:
    """From the process's CPU clock, since /proc counts only in steps of 10 ms."""
    return time.clock_gettime((~pid << 3) | 2)


def measure(folder: Path, seconds: float) -> dict[str, float]:
    sysfs = FakeSysfs(folder / "sys", cpus_per_socket=JOBS * CPUS_PER_JOB // 2)
    gpus = FakeGpus(folder, build_library(folder), GPUS)
    jobs = make_jobs(folder, gpus)
    zones = sysfs.packages + sysfs.drams
    for n, zone in enumerate(zones):
        zone.power_w = PACKAGE_W if zone in sysfs.packages else DRAM_W
        zone.energy_uj = zone.range_uj - round(zone.power_w * 1e6 * (WARM_UP_S + seconds * (n + 1) / 6))
    sysfs.advance(0)
    authority = Authority(folder)
    server_cert, server_key = authority.issue("localhost")
    cert_file, key_file = authority.issue("n1")
    pair = server_key.read_bytes(), server_cert.read_bytes()
    credentials = grpc.ssl_server_credentials([pair], authority.ca_file.read_bytes(), require_client_auth=True)

    def run_for(span_s: float) -> None:
        nonlocal counted_s
        until_s, jobs_s = time.time() + span_s, time.time()
        while (now_s := time.time()) < until_s:
            for hardware in (sysfs, gpus):
                hardware.advance(signal_s(now_s) - signal_s(counted_s))
            counted_s = now_s
            if now_s - jobs_s > 2:
                for job in jobs:
                    job.advance(now_s - jobs_s)
                jobs_s = now_s
            time.sleep(STEP_S)

    with StandInDaemon("127.0.0.1:0", credentials) as daemon:
        tls = {"ca_file": authority.ca_file, "cert_file": cert_file, "key_file": key_file}
        settings = scratch_settings(folder, daemons=[daemon.address], **tls)
        del settings["sensors"]
        counted_s = time.time()
        with running_collector(write_config(folder / "collector.toml", settings), gpus.env) as process:
            run_for(WARM_UP_S)
            start_s, start_cpu_s = time.time(), cpu_s(process.pid)
            run_for(seconds)
            cpu_pct = 100 * (cpu_s(process.pid) - start_cpu_s) / (time.time() - start_s)
            rss_bytes = psutil.Process(process.pid).memory_info().rss
            process.terminate()
            run_for(1)
            eventually(lambda: process.poll() is not None)

    samples = daemon.samples
    true_j = NODE_W * (signal_s(samples[-1].end_time) - signal_s(samples[0].end_time - samples[0].interval_s))
    # What the jobs were charged plus the remainder, so that attribution is part of the check.
    reported_j = sum(s.unattributed_w * s.interval_s + sum(j.power_w * j.present_s for j in s.jobs) for s in samples)
    return {
        "cpu_pct_of_core": round(cpu_pct, 3),
        "rss_mb": round(rss_bytes / 1e6, 1),
        "energy_error_pct": round(100 * abs(reported_j / true_j - 1), 4),
        "counter_wraps": sum(zone.wraps for zone in zones),
        "jobs": len(samples[-1].jobs),
        "sample_bytes": samples[-1].ByteSize(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to measure (default: 60)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="hpcpower-") as folder:
        figures = measure(Path(folder), options.seconds)
    print(json.dumps(figures) if options.json else "\n".join(f"{key:<18}{value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
