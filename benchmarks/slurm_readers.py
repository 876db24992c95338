"""The time to read a long queue through pyslurm over that through squeue, on a private Slurm.

Needs a Slurm on PATH and the pyslurm for it. CPU time includes squeue's own, and leaves out the controller's.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from hpcpower.domain.site import Site
from hpcpower.sandbox.slurm import PrivateSlurm
from hpcpower.schedulers.commands import CommandRunner
from hpcpower.schedulers.slurm.library import LibraryRows, mismatch
from hpcpower.schedulers.slurm.queue import QueueReader, squeue_rows
from hpcpower.schedulers.slurm.site import read_settings, read_survey
from hpcpower.schedulers.slurm.text import environment

ROUNDS = 9


def timed(reader: QueueReader, site: Site, jobs: int) -> tuple[float, float]:
    wall_s, cpu_s = time.perf_counter(), sum(os.times()[:4])
    if len(reader.read(site).jobs) != jobs:
        sys.exit("a reader has lost jobs")
    return time.perf_counter() - wall_s, sum(os.times()[:4]) - cpu_s


def measure(jobs: int) -> dict[str, float]:
    conf = [f"MaxJobCount={jobs + 100}"]
    with tempfile.TemporaryDirectory() as name, PrivateSlurm(Path(name), plugin=False, extra_conf=conf) as slurm:
        run = CommandRunner(environment(slurm.env), 120)
        site = read_survey(run, read_settings(run), {}).site
        if why := mismatch(site.version):
            sys.exit(why)
        submit = "sbatch -Q --hold -J job_$n -n $((n % 8 + 1)) --gres=gpu:1 -L watts:$((n % 900 + 1)) --wrap=true"
        for first in range(0, jobs, 1000):
            slurm.run("sh", "-ec", f"for n in $(seq {first + 1} {min(first + 1000, jobs)}); do {submit}; done")
        commands = squeue_rows(run, "admin_comment")
        library = LibraryRows(commands, "admin_comment", str(slurm.conf_path), required=True)
        readers = {"commands": QueueReader(commands), "pyslurm": QueueReader(library)}
        # As in the daemon, most rows are known from the poll before.
        rounds = [{name: timed(each, site, jobs) for name, each in readers.items()} for _ in range(ROUNDS + 1)][1:]
        if library.fallbacks:
            sys.exit("pyslurm could not read a job")
    figures: dict[str, float] = {"jobs": jobs}
    for at, kind in enumerate(("wall", "cpu")):
        figures |= {f"{name}_{kind}_s": statistics.median(each[name][at] for each in rounds) for name in readers}
        figures[f"pyslurm_{kind}_over_commands"] = figures[f"pyslurm_{kind}_s"] / figures[f"commands_{kind}_s"]
    return {key: round(value, 3) for key, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = measure(options.jobs)
    print(json.dumps(figures) if options.json else "\n".join(f"{key}: {value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
