"""What a submission costs: beside an empty gRPC call, the published random forest, and sbatch with no plugin."""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from submit_timing import SCRIPT, Timer, empty_server, wait_until_quiet

from hpcpower.app.client import AdminClient
from hpcpower.app.config import Network
from hpcpower.domain.job import Job
from hpcpower.formats.jobs import read_jobs
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.history import synthetic_history, write_table
from hpcpower.sandbox.slurm import PrivateSlurm
from hpcpower_proto.v1.admin_pb2 import TrainRequest

FOREST_JOBS = 5000
SBATCH_BLOCK = 25


def forest_timer(jobs: Sequence[Job]) -> Callable[[], float]:
    """Times one job's three targets at each call, from integer-coded fields, at scikit-learn's defaults."""
    codes: dict[str, int] = {}
    jobs = jobs[-FOREST_JOBS:]
    requests = [job.request for job in jobs]
    texts = [[codes.setdefault(text, len(codes)) for text in (each.user, each.name)] for each in requests]
    rows = np.column_stack([texts, [[each.nodes, each.cpus or 0, each.time_limit_s or 0] for each in requests]])
    targets = np.array([[watts or job.label.avg_node_w for watts in job.label[:3]] for job in jobs if job.label])
    forests = [RandomForestRegressor().fit(rows, target) for target in targets.T]
    coming = itertools.cycle(rows)

    def predict_s() -> float:
        row, began_s = next(coming)[None], time.perf_counter()
        for forest in forests:
            forest.predict(row)
        return time.perf_counter() - began_s

    return predict_s


def speedup(timer: Timer, socket: Path, forest_s: Callable[[], float], blocks: int) -> tuple[float, float]:
    """The ratio of the medians, and the forests' median. Each runs in a loop of its own, in alternating blocks."""
    ours_s, theirs_s = [], []
    for _ in range(blocks):
        ours_s.append(timer.round_trips_s(200, socket))
        theirs_s += [forest_s() for _ in range(10)]
    return float(np.median(theirs_s) / np.median(ours_s)), float(np.median(theirs_s))


def sbatch_rates(clusters: Sequence[PrivateSlurm], blocks: int) -> list[float]:
    """Jobs a second on each cluster, from one shell, in alternating blocks."""
    seconds = np.zeros(len(clusters))
    for block in range(blocks):
        for at, slurm in enumerate(clusters):
            for job in range(SBATCH_BLOCK):
                (slurm.work_folder / f"{job}.sh").write_text(SCRIPT.replace("NUMBER", f"{block}{job:03}"))
            loop = f"for job in $(seq 0 {SBATCH_BLOCK - 1}); do sbatch -Q -H -J case_{block}_$job $job.sh || exit; done"
            began_s = time.perf_counter()
            slurm.run("sh", "-c", loop)
            seconds[at] += time.perf_counter() - began_s
    return list(blocks * SBATCH_BLOCK / seconds)


def measure(folder: Path, history: Path, calls: int) -> dict[str, float]:
    jobs = [job for job in read_jobs(history) if job.label]
    timer = Timer(folder, [job.request for job in jobs])
    forest_s = forest_timer(jobs)
    with PrivateSlurm(folder / "ours", watts=10**6) as ours, PrivateSlurm(folder / "bare", plugin=False) as bare:
        daemon = PrivateDaemon(folder, ours, scheduler={"poll_interval_s": 10})
        daemon.ctl("import", history)
        daemon.ctl("train")
        with daemon, empty_server(folder / "empty.sock") as empty:
            daemon.ctl("budget", "set", 10**6)
            wait_until_quiet()
            timer.round_trips_s(200, daemon.submit_socket, empty)
            trips_s = timer.round_trips_s(calls, daemon.submit_socket, empty)
            times_faster, rf_s = speedup(timer, daemon.submit_socket, forest_s, max(calls // 200, 2))
            # As when the daemon refits by itself, no command-line process starts meanwhile.
            admin, during_s = AdminClient(Network(), daemon.state_dir / "admin.sock"), []
            with ThreadPoolExecutor(1) as pool:
                # A pair of refits at least, and as many calls as before.
                while len(during_s) < 2 or sum(map(len, during_s)) < calls:
                    refit = pool.submit(admin.call, "Train", TrainRequest())
                    parts = []
                    while not refit.done():
                        parts.append(timer.round_trips_s(500, daemon.submit_socket, empty))
                    refit.result()
                    during_s.append(np.concatenate(parts))
            wait_until_quiet()
            blocks = max(calls // 100, 2)
            rate, bare_rate = sbatch_rates([ours, bare], blocks)
            annotated = ours.run("squeue", "-h", "--Format=admin_comment:200").stdout.count("hpcpower[")
            if annotated < 0.99 * blocks * SBATCH_BLOCK:
                raise SystemExit(f"only {annotated} jobs were annotated, so the rate means nothing")
    (p50_s, empty_p50_s), (p99_s, empty_p99_s) = np.percentile(trips_s, (50, 99), axis=0)
    refit_p99_s, refit_empty_p99_s = np.percentile(np.concatenate(during_s), 99, axis=0)
    return {
        "round_trip_over_empty": p50_s / empty_p50_s,
        "p99_over_empty": p99_s / empty_p99_s,
        "sbatch_rate_over_bare": rate / bare_rate,
        "speedup_over_int_rf": times_faster,
        "refit_p99_over_idle": refit_p99_s / p99_s,
        "refit_p99_over_empty": refit_p99_s / refit_empty_p99_s,
        "round_trip_ms": 1e3 * p50_s,
        "p99_ms": 1e3 * p99_s,
        "empty_ms": 1e3 * empty_p50_s,
        "int_rf_ms": 1e3 * rf_s,
        "sbatch_per_s": rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history", nargs="?", type=Path, help="a job log with power; by default a synthetic one")
    parser.add_argument("--calls", type=int, default=5000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hpcpower-", dir="/tmp") as name:
        history = arguments.history or Path(name, "synthetic.csv")
        if not arguments.history:
            write_table(synthetic_history(5000, int(time.time())), history)
        result = measure(Path(name), history, arguments.calls)
    print(json.dumps(result) if arguments.json else "\n".join(f"{key:24}{value:8.2f}" for key, value in result.items()))


if __name__ == "__main__":
    main()
