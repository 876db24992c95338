"""The daemon at the size of a large site, on synthetic data: simulated nodes, and a stand-in for Slurm's commands."""

import argparse
import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import scale_slurm
import sqlalchemy as sa
from scale_nodes import INTERVAL_S, REPORT_S, report_from
from submit_timing import Timer, wait_until_quiet

from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.history import synthetic_history, write_table
from hpcpower.sandbox.processes import free_ports
from hpcpower.sandbox.slurm import PrivateSlurm
from hpcpower.store.folder import StateFolder
from hpcpower.store.store import Store
from hpcpower.store.tables import windows

QUERIES = (["status"], ["jobs"], ["jobs", "--user", "chem"], ["job", "17"], ["budget", "show"], ["predict"], ["nodes"])


def stand_in_commands(folder: Path, nodes: int, queued: int) -> dict[str, str]:
    (folder / "bin").mkdir()
    (folder / "size.json").write_text(json.dumps({"nodes": nodes, "queued": queued, "now_s": int(time.time())}))
    for name in ("squeue", "sinfo"):
        (folder / "bin" / name).write_text(f"#!{sys.executable} -S\n{Path(scale_slurm.__file__).read_text()}")
    # An update costs the real scontrol a few milliseconds, far less than a Python would.
    (folder / "bin" / "real").mkdir()
    (folder / "bin/real/scontrol").write_text((folder / "bin/squeue").read_text())
    (folder / "bin/scontrol").write_text(f'#!/bin/sh\n[ "$1" = update ] || exec {folder}/bin/real/scontrol "$@"\n')
    for path in (folder / "bin").rglob("*"):
        path.chmod(0o755)
    return {"PATH": f"{folder}/bin:{os.defpath}", "SCALE_FOLDER": str(folder)}


def certificate(folder: Path) -> dict[str, Path]:
    files = {"cert_file": folder / "cert.pem", "key_file": folder / "key.pem"}
    argv = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=a",
    ]
    argv += [
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-out",
        str(files["cert_file"]),
        "-keyout",
        str(files["key_file"]),
    ]
    subprocess.run(argv, check=True, capture_output=True)
    return files


def rss_mb(pid: int) -> float:
    """Core and submit. The trainer comes and goes, and the stand-in commands are not ours."""
    core, total = psutil.Process(pid), 0
    for process in (core, *core.children()):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss * (process is core or "service.submit" in str(process.cmdline()))
    return total / 2**20


def measure(folder: Path, nodes: int, queued: int, stored: int, reports: int) -> dict[str, object]:
    address, files = f"127.0.0.1:{free_ports('127.0.0.1', 1)[0]}", certificate(folder)
    timer = Timer(folder, [job.request for job in synthetic_history(1000, 0)])
    spawned = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    # Only its munged is used.
    with spawned, PrivateSlurm(folder / "munge", plugin=False) as keys:
        keys.stop_controller()
        network = {"listen": address, "munge_socket": keys.munge_socket, **files}
        hardware = {"idle_node_w": 100, "rated_node_w": 600}
        daemon = PrivateDaemon(
            folder, scheduler={"kind": "slurm", "poll_interval_s": 10}, network=network, hardware=hardware
        )
        daemon.env |= stand_in_commands(folder, nodes, 0)
        write_table(synthetic_history(stored, int(time.time()), gap_s=20), folder / "history.csv")
        began_s = time.monotonic()
        daemon.ctl("import", folder / "history.csv")
        result: dict[str, object] = {"nodes": nodes, "queued_jobs": queued, "stored_jobs": stored}
        result["import_s"] = time.monotonic() - began_s
        daemon.ctl("train")
        daemon.ctl("budget", "set", 480 * nodes)
        with daemon:
            daemon.start_watchdog()
            while not daemon.ctl("status")["running_jobs"]:
                time.sleep(1)
            wait_until_quiet()
            idle_s = timer.round_trips_s(4000, daemon.submit_socket)
            (folder / "size.json").write_text(
                json.dumps(json.loads((folder / "size.json").read_text()) | {"queued": queued})
            )
            (folder / "squeue.txt").unlink()
            began_s = time.monotonic()
            while daemon.ctl("status")["pending_jobs"] < queued:
                time.sleep(3)
            result["queue_taken_in_s"] = time.monotonic() - began_s
            cpu_s = sum(psutil.Process(daemon.pid).cpu_times()[:2])
            sending = spawned.submit(report_from, nodes, reports, address, files["cert_file"], keys.munge_socket)
            time.sleep(REPORT_S)
            busy_s, peak_mb, query_s = [], 0.0, {" ".join(query): [] for query in QUERIES}
            while not sending.done():
                for query in QUERIES:
                    busy_s.append(timer.round_trips_s(300, daemon.submit_socket))
                    began_s = time.monotonic()
                    daemon.ctl(*query)
                    query_s[" ".join(query)].append(time.monotonic() - began_s)
                    peak_mb = max(peak_mb, rss_mb(daemon.pid))
                    time.sleep(0.5)
            sent = sending.result()
            result["core_cpu_pct"] = (
                100 * (sum(psutil.Process(daemon.pid).cpu_times()[:2]) - cpu_s) / (reports * REPORT_S)
            )
            result["problems"] = daemon.ctl("status")["problems"]
    with Store(StateFolder(daemon.state_dir)).database.read() as connection:
        stored_s = connection.scalar(sa.select(sa.func.sum(windows.c.free_node_s))) or 0
    return result | {
        "samples": sent.samples,
        "lost_samples": sent.samples - round(stored_s / INTERVAL_S),
        "retried_reports": sent.retries,
        "slowest_report_s": sent.slowest_s,
        "submit_p99_over_idle": np.percentile(np.concatenate(busy_s), 99) / np.percentile(idle_s, 99),
        "submit_p99_ms": 1e3 * np.percentile(np.concatenate(busy_s), 99),
        "rss_mb": peak_mb,
        "query_median_s": {name: round(float(np.median(each)), 2) for name, each in query_s.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--nodes", 10_000), ("--queued", 100_000), ("--stored", 1_000_000), ("--reports", 4)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hpcpower-", dir="/tmp") as name:
        result = measure(Path(name), arguments.nodes, arguments.queued, arguments.stored, arguments.reports)
    rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in result.items()}
    print(json.dumps(rounded) if arguments.json else "\n".join(f"{key:22}{value}" for key, value in rounded.items()))


if __name__ == "__main__":
    main()
