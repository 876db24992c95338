"""Every hpcpowerctl command that depends on the history, on a synthetic one and on ten times as many jobs.

Each is timed from the shell, as a user meets it, and those that can ask a daemon are timed through it too.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.history import synthetic_history, write_table

SPAN_S = 30 * 86400
ON_FILES = ("evaluate jobs {history} --baselines none", "simulate {history} --nodes {nodes} --budget-w {budget_w}")
ON_STORE = (
    "status",
    "jobs",
    "jobs --user chem",
    "job 17",
    "explain 17",
    "predict --user chem --name md_protein_1 --nodes 2",
    "budget set 1MW",
    "budget show",
    "report --from 2000-01-01 --by user",
    "export {folder}/{way}.parquet",
    "backup {folder}/{way}.db",
    "train",
)
ON_DAEMON = ("nodes", "top --once", "forecast")


def measure(folder: Path, jobs: int) -> dict[str, float]:
    daemon, seconds = PrivateDaemon(folder), {}
    write_table(synthetic_history(jobs, int(time.time()), seed=7, gap_s=SPAN_S // jobs), folder / "jobs.csv")
    nodes = max(jobs // 250, 8)
    names = {"folder": folder, "history": folder / "jobs.csv", "nodes": nodes, "budget_w": 300 * nodes}

    def run(command: str, way: str = "direct") -> None:
        began_s = time.perf_counter()
        daemon.ctl(*command.format(way=way, **names).split())
        name = command.partition(" {")[0].partition(" --user chem --name")[0].partition(" --from")[0]
        seconds[f"{name}, through the daemon" if way == "daemon" else name] = time.perf_counter() - began_s

    for command in ("import {history}", "train", *ON_STORE[:-1], *ON_FILES):
        run(command)
    run("restore {folder}/direct.db --state-dir {folder}/restored")
    began_s = time.perf_counter()
    with daemon:
        seconds["starting the daemon"] = time.perf_counter() - began_s
        time.sleep(2)
        for command in (*ON_STORE, *ON_DAEMON):
            run(command, "daemon")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hpcpower-", dir="/tmp") as name:
        small, large = (measure(Path(name, str(jobs)), jobs) for jobs in (options.jobs, 10 * options.jobs))
    rows = {
        name: {"small_s": small[name], "large_s": large[name], "ratio": large[name] / small[name]} for name in small
    }
    if options.json:
        print(json.dumps(rows))
        return
    print(f"{'':44}{options.jobs:>9,}{10 * options.jobs:>9,}    ratio")
    for name, row in rows.items():
        print(f"{name:44}" + "".join(f"{figure:9.2f}" for figure in row.values()))


if __name__ == "__main__":
    main()
