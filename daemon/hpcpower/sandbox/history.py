"""A synthetic job history, for the demo and the tests. No accuracy figure may come from it."""

import csv
import random
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hpcpower.domain.job import Job, JobState, Label, RunKey, normalise_request

NODE_CPUS = 8


class _Code(NamedTuple):
    user: str
    name: str
    node_w: float
    swing: float  # of the extremes about the average
    minutes: float


_CODES = (
    _Code("chem", "md_protein", 420, 0.06, 90),
    _Code("chem", "md_analyse", 170, 0.25, 20),
    _Code("climate", "ocean_run", 340, 0.12, 150),
    _Code("climate", "regrid", 150, 0.3, 25),
    _Code("physics", "lattice_qcd", 470, 0.04, 120),
    _Code("genome", "align_reads", 240, 0.2, 45),
)


def synthetic_history(count: int, until_s: int, seed: int = 0, gap_s: int = 120) -> list[Job]:
    rng = random.Random(seed)
    jobs = []
    for number in range(count):
        code, nodes = rng.choice(_CODES), rng.choice((1, 1, 2, 2, 4))
        # Wider runs wait more on the network, and so draw less.
        avg_w = code.node_w * (1 - 0.03 * (nodes - 1)) * rng.gauss(1, 0.025)
        submit_s = until_s - 86400 - (count - number) * gap_s
        start_s = submit_s + rng.randrange(600)
        request = normalise_request(
            user=code.user,
            partition="main",
            name=f"{code.name}_{rng.randrange(1, 100)}",
            nodes=nodes,
            cpus=nodes * NODE_CPUS,
            time_limit_s=code.minutes * 120,
        )
        label = Label(avg_w, avg_w * (1 - 2 * code.swing), avg_w * (1 + code.swing))
        end_s = start_s + int(code.minutes * 60 * rng.uniform(0.7, 1.3))
        jobs.append(Job(RunKey("", str(number + 1), submit_s), request, JobState.ENDED, start_s, end_s, label))
    return jobs


def write_table(jobs: Iterable[Job], path: Path) -> None:
    asked, measured = ("user", "name", "partition", "nodes", "cpus", "time_limit_s"), Label._fields[:3]
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(("job_id", "submit_time", "start_time", "end_time", *asked, *measured))
        for job in jobs:
            fields = (getattr(job.request, name) for name in asked)
            table.writerow((job.key.job_id, job.key.submit_s, job.start_s, job.end_s, *fields, *(job.label or ())[:3]))
