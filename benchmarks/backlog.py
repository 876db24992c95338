"""A real slurmctld with a long queue and default backfill settings, under a binding budget and without hpcpower."""

import argparse
import contextlib
import json
import re
import statistics
import tempfile
import time
from pathlib import Path

from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.slurm import PrivateSlurm

RUNNING_JOBS = 3  # of four nodes; the licence keeps the fourth idle
SDIAG = {
    "main_cycle_ms": r"Main schedule.*?Mean cycle: +(\d+)",
    "backfill_cycle_ms": r"Backfilling stats.*?Mean cycle: +(\d+)",
}


def observe(folder: Path, pending: int, watch_s: float, *, ours: bool) -> dict[str, float]:
    """Without hpcpower, a plain licence holds the same three jobs, so both schedulers face the same queue."""
    conf = [f"MaxJobCount={2 * pending + 1000}", "SchedulerParameters=bf_licenses"]
    with contextlib.ExitStack() as stack:
        slurm = stack.enter_context(PrivateSlurm(folder, watts=5000 if ours else 1200, plugin=ours, extra_conf=conf))
        if ours:
            hardware = {"idle_node_w": 100, "rated_node_w": 500}
            daemon = stack.enter_context(
                PrivateDaemon(folder, slurm, scheduler={"poll_interval_s": 10}, hardware=hardware)
            )
            daemon.ctl("budget", "set", 400 + RUNNING_JOBS * 400 + 50)
        (slurm.work_folder / "job.sh").write_text("#!/bin/sh\nsleep 3600\n")
        submit = "sbatch -Q --exclusive -t $((60 + job % 600)) -J case_$job -o /dev/null" + " -L watts:400" * (not ours)
        began_s = time.monotonic()
        for first in range(0, pending, 1000):
            slurm.run(
                "sh", "-c", f"for job in $(seq {first} {min(first + 1000, pending) - 1}); do {submit} job.sh; done"
            )
        result = {"sbatch_per_s": pending / (time.monotonic() - began_s)}

        def running() -> set[str]:
            return set(slurm.run("squeue", "-h", "-tR", "-pmain", "-wn[1-4]", "-o%i").stdout.split())

        slurm.wait_for(lambda: len(running()) == RUNNING_JOBS, 120)
        slurm.run("sdiag", "--reset")
        latencies_s, until_s = [], time.monotonic() + watch_s
        while time.monotonic() < until_s:
            before = running()
            slurm.run("scancel", min(before))
            ended_s = time.monotonic()
            while not running() - before:
                time.sleep(0.25)
            latencies_s.append(time.monotonic() - ended_s)
            time.sleep(5)
        sdiag = slurm.run("sdiag").stdout
    updates = re.search(r"REQUEST_UPDATE_JOB .*?count:(\d+)", sdiag)
    cycles = {key: int(found[1]) / 1000 for key, pattern in SDIAG.items() if (found := re.search(pattern, sdiag, re.S))}
    return (
        result
        | cycles
        | {
            "start_latency_s": statistics.median(latencies_s),
            "worst_start_latency_s": max(latencies_s),
            "job_updates_per_min": 60 * int(updates[1] if updates else 0) / watch_s,
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pending", type=int, default=20_000)
    parser.add_argument("--watch-s", type=float, default=70)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hpcpower-", dir="/tmp") as name:
        runs = {
            side: observe(Path(name, side), arguments.pending, arguments.watch_s, ours=side == "with")
            for side in ("with", "without")
        }
    if arguments.json:
        print(json.dumps(runs))
        return
    print(f"{'':24}{'with':>10}{'without':>10}")
    for key, value in runs["with"].items():
        print(f"{key:24}{value:10.2f}{runs['without'].get(key, float('nan')):10.2f}")


if __name__ == "__main__":
    main()
