"""The controller beside perfect knowledge and nameplate on recorded logs, and the cost of a tick.

    python benchmarks/budget.py DATA [--case NAME]... [--json]

DATA is a folder with the Parquet files named in CASES; docs/simulate.md says where they come from.
"""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

from hpcpower.app.simulate import Setup, Site, simulate_files
from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Job, JobState, Request, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine
from hpcpower.engine.learner import Learner
from hpcpower.predict.settings import ModelSettings


class Case(NamedTuple):
    jobs: str
    site: Site
    curves: str | None = None
    repeat: int = 1


CASES = {
    "kestrel": Case("kestrel-jobs.parquet", Site(2300, 1_100_000)),
    "kestrel-low": Case("kestrel-jobs.parquet", Site(2300, 700_000)),
    "quanah": Case("quanah-jobs.parquet", Site(1000, 200_000), "quanah-curves.parquet"),
    "gpu": Case("gpu-jobs.parquet", Site(500, 80_000), "gpu-curves.parquet", 40),
}
FIGURES = ("budget_used", "time_over_budget_pct", "peak_over_budget", "work_over_perfect", "work_over_nameplate")


def compare(data: Path, case: Case) -> dict[str, float]:
    began_s = time.process_time()
    summary = simulate_files(
        [data / case.jobs],
        {},
        [case.site],
        ("hpcpower", "perfect", "nameplate"),
        Setup(),
        saturate=True,
        repeat=case.repeat,
        curves=data / case.curves if case.curves else None,
    )
    return {name: summary[name] for name in FIGURES} | {"cpu_s": time.process_time() - began_s}


def tick_ms(running: int, pending: int) -> float:
    """On synthetic jobs that are all read every round, with room to spare, so that each tick looks at the queue."""
    engine = Engine(Learner(ModelSettings()), Machine())
    keys = [RunKey("", str(number), 0) for number in range(running + pending)]
    for number, key in enumerate(keys):
        engine.observe(Job(key, Request(), JobState.RUNNING, 0) if number < running else Job(key, Request()), 0)
    rounds, spent_s = range(10, 610, 10), 0.0
    for now_s in rounds:
        for key in keys[:running]:
            engine.measure(key, Reading(now_s, 400.0))
        began_s = time.process_time()
        engine.tick(now_s, 1000.0 * running)
        spent_s += time.process_time() - began_s
    return 1000 * spent_s / len(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--case", action="append", choices=[*CASES, "tick"])
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {}
    for name in args.case or [*CASES, "tick"]:
        if name == "tick":
            results[name] = {"ms_at_11k_jobs": tick_ms(1000, 10_000), "ms_at_110k_jobs": tick_ms(10_000, 100_000)}
        else:
            results[name] = compare(args.data, CASES[name])
        if not args.json:
            print(name, *(f"{figure}={value:.4g}" for figure, value in results[name].items()), flush=True)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
