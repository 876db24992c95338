"""The whole product under a budget, with thousands of synthetic jobs, while its parts fail at random.

Needs root and what .ci/run installs. Exits with 1 if any check fails, and then keeps its folder.
"""

import argparse
import contextlib
import json
import math
import os
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

import numpy as np
import psutil
import sqlalchemy as sa
from soak_faults import FAULTS, RESTARTS
from soak_jobs import LONGEST_S, Users
from soak_site import Site, running_site

from hpcpower.domain.errors import HpcpowerError
from hpcpower.store.folder import StateFolder
from hpcpower.store.store import Store
from hpcpower.store.tables import jobs, windows
from hpcpower_proto.v1 import admin_pb2

BUDGET_W, CUT_W = 2000, 900
JOBS_PER_S = 3.0
TICK_S, MEAN_S = 0.2, 10
# A budget admits jobs and stops none, so a cut binds once the jobs from before it have ended.
CUT_GRACE_S = LONGEST_S + MEAN_S
STALL_S = 30
LIMITS = {
    "rejected_jobs": 0,
    "longest_stall_s": STALL_S,
    "left_in_queue": 0,
    "time_over_budget_pct": 0.1,
    "lost_samples_j": 0,
    "doubled_samples_j": 0,
    "sequence_gaps": 0,
    "longest_cap_without_job_s": 30,
    "caps_left": 0,
    "daemon_growth_mb": 15,
    "slurmctld_growth_mb": 4,
    "unexpected_errors": 0,
    "problems_left": 0,
}


class Soak:
    def __init__(self, site: Site, seed: int, length_s: float) -> None:
        self.site, self.seed, self.length_s = site, seed, length_s
        self.began_s = time.monotonic()
        self.users = Users(site.slurm, random.Random(f"{seed} users"))
        self.faults: Counter[str] = Counter()
        self.failing, self.over, self.ended = threading.Event(), threading.Event(), threading.Event()
        self.binds_from_s = math.inf  # of the cut in force
        self.power: list[tuple[float, float]] = []  # drawn and allowed, each tick
        self.memory: list[tuple[float, float, float]] = []
        self.pending = self.polls = self.polls_on_watts = self.capped_ticks = 0
        self.longest_stall_s = self.longest_orphan_cap_s = 0.0

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.began_s

    def say(self, text: str) -> None:
        print(f"{time.strftime('%T')} {self.users.accepted.total():5} jobs  {text}", file=sys.stderr, flush=True)

    def submit(self) -> None:
        while self.age_s < self.length_s or self.users.accepted.total() < JOBS_PER_S * self.length_s:
            if self.over.wait(0.02):
                return
            if self.users.accepted.total() < JOBS_PER_S * self.age_s + 60:
                self.users.submit()
        self.over.set()

    def break_things(self) -> None:
        """Every fault comes once before any comes again."""
        rng = random.Random(f"{self.seed} faults")
        names = [name for name in FAULTS if self.site.postgres or "database" not in name]
        while True:
            for name in rng.sample(names, len(names)):
                if name in RESTARTS and self.age_s > 0.6 * self.length_s:
                    continue
                if self.over.wait(rng.uniform(10, 35)):
                    return
                self.say(name)
                self.failing.set()
                with FAULTS[name](self.site, rng):
                    time.sleep(rng.uniform(2, 20))
                self.failing.clear()
                self.faults[name] += 1

    def cut_power(self) -> None:
        """While a GPU job runs, so that caps are needed."""
        rng = random.Random(f"{self.seed} cuts")
        while not self.over.wait(rng.uniform(120, 240)):
            while not any(node.gpus.cards[0].util_pct for node in self.site.nodes.values()):
                if self.over.wait(TICK_S):
                    return
            self.set_budget(CUT_W)
            self.binds_from_s = self.age_s + CUT_GRACE_S
            self.over.wait(CUT_GRACE_S + 10)
            self.binds_from_s = math.inf
            self.set_budget(BUDGET_W)

    def set_budget(self, watts: float) -> None:
        """Until it is in force."""
        for _ in range(300):
            with contextlib.suppress(HpcpowerError):
                self.site.change(watts=watts)
                if not self.failing.is_set():
                    self.say(f"budget {watts} W")
                    return
            time.sleep(1)
        raise SystemExit("the budget could not be set")

    def draw_power(self) -> None:
        last_s, orphaned_s = self.age_s, dict.fromkeys(self.site.nodes, 0.0)
        while not self.ended.wait(TICK_S):
            elapsed_s, last_s = self.age_s - last_s, self.age_s
            drawn_w = sum(node.advance(elapsed_s) for node in self.site.nodes.values())
            self.power.append((drawn_w, CUT_W if last_s >= self.binds_from_s else BUDGET_W))
            if drawn_w > self.power[-1][1] and len(self.power) % 5 == 0:
                self.say(f"drawing {drawn_w:.0f} W")
            for name, node in self.site.nodes.items():
                orphaned = node.capped and not node.gpus.cards[0].util_pct
                orphaned_s[name] = orphaned_s[name] + elapsed_s if orphaned else 0.0
                self.capped_ticks += node.capped
            self.longest_orphan_cap_s = max(self.longest_orphan_cap_s, *orphaned_s.values())

    def watch(self) -> None:
        """A stall is an idle machine with jobs waiting for watts, while nothing is broken and no cut is in force."""
        site, stalled_s = self.site, 0.0
        while not self.ended.wait(2):
            if self.failing.is_set():
                continue
            self.resume_nodes()
            listed = site.slurm.run("squeue", "-h", "-r", "-pmain,other", "-o%T %r", check=False)
            # A controller that crashes can hold a job whose launch it lost, or start it minutes later.
            rows = [row for row in listed.stdout.splitlines() if not re.search("Held|held|BeginTime", row)]
            self.pending = len(rows) if not listed.returncode else self.pending
            on_watts = "PENDING Licenses" in rows
            self.polls, self.polls_on_watts = self.polls + 1, self.polls_on_watts + on_watts
            idle = not any(row.startswith("RUNNING") for row in rows)
            stalled_s = stalled_s + 2 if on_watts and idle and self.binds_from_s == math.inf else 0.0
            self.longest_stall_s = max(self.longest_stall_s, stalled_s)
            with contextlib.suppress(psutil.Error, KeyError):
                self.memory.append((self.age_s, *map(_rss_mb, (site.daemon.pid, site.slurm.controller_pid))))

    def resume_nodes(self) -> None:
        """After a crash Slurm gives out job ids again, and drains each node that still runs the earlier job."""
        for line in self.site.slurm.run("sinfo", "-aNh", "-tdrain", "-o%N %E", check=False).stdout.splitlines():
            name, _, reason = line.partition(" ")
            if reason == "Duplicate jobid":
                self.site.slurm.run("scontrol", "update", f"nodename={name}", "state=resume", check=False)

    def run(self) -> dict[str, object]:
        self.set_budget(BUDGET_W)
        with self.threads(self.ended, self.draw_power, self.watch):
            with self.threads(self.over, self.submit, self.cut_power):
                self.break_things()  # here, since a restarted slurmctld ends with the thread that started it
            self.say("draining")
            self.users.leave()
            waited_s, fewest = 0, math.inf
            while self.pending and waited_s < 3 * STALL_S and not self.ended.wait(1):
                waited_s, fewest = 0 if self.pending < fewest else waited_s + 1, min(fewest, self.pending)
            time.sleep(15)
            problems = self.site.call("Status", admin_pb2.StatusRequest())["problems"]
            caps_left = sum(node.capped for node in self.site.nodes.values())
        return self.figures() | {"caps_left": caps_left, "problems_left": len(problems), "problems": problems}

    @contextlib.contextmanager
    def threads(self, stop: threading.Event, *works: Callable[[], None]) -> Iterator[None]:
        with ThreadPoolExecutor(len(works)) as pool:
            futures = [pool.submit(work) for work in works]
            for future in futures:
                future.add_done_callback(lambda done: done.exception() and self.over.set())
            try:
                yield
            finally:
                stop.set()
        for future in futures:
            future.result()

    def figures(self) -> dict[str, object]:
        drawn_w, allowed_w = np.array(self.power).T
        ticks = round(MEAN_S / TICK_S)
        share = np.convolve(drawn_w, np.ones(ticks) / ticks, "valid") / allowed_w[ticks - 1 :]
        memory = np.array(self.memory)
        early, late = (
            np.median(memory[abs(memory[:, 0] / self.length_s - at) < 0.04, 1:], axis=0) for at in (0.72, 0.96)
        )
        return {
            "minutes": self.age_s / 60,
            "jobs": self.users.accepted.total(),
            "faults": dict(self.faults),
            "rejected_jobs": len(self.users.rejections),
            "rejections": sorted(set(self.users.rejections)),
            "time_waiting_for_watts_pct": 100 * self.polls_on_watts / self.polls,
            "longest_stall_s": self.longest_stall_s,
            "left_in_queue": self.pending,
            "time_over_budget_pct": 100 * float(np.mean(share > 1)),
            "peak_over_budget": float(share.max()),
            "capped_node_s": self.capped_ticks * TICK_S,
            "longest_cap_without_job_s": self.longest_orphan_cap_s,
            "daemon_mb": late[0],
            "daemon_growth_mb": late[0] - early[0],
            "slurmctld_mb": late[1],
            "slurmctld_growth_mb": late[1] - early[1],
            "unexpected_errors": self.site.daemon.log_path.read_text().count("Traceback"),
        }


def _rss_mb(pid: int) -> float:
    """With the submit process, and without trainers and commands, which come and go."""
    parent = psutil.Process(pid)
    submitting = [child for child in parent.children() if "service.submit" in str(child.cmdline())]
    return sum(each.memory_info().rss for each in (parent, *submitting[:1])) / 2**20


def audit_samples(site: Site) -> dict[str, object]:
    """Each job's stored energy beside the witness's."""
    for collector in site.collectors.values():
        collector.terminate()
        collector.wait()
    site.daemon.stop()
    surplus_j: Counter[str] = Counter()
    for joules in site.witness.acknowledged.values():
        surplus_j.subtract(dict(joules))
    store = Store(StateFolder(site.daemon.state_dir), site.store_url)
    with contextlib.closing(store.database), store.database.read() as connection:
        for table, amount in ((jobs, jobs.c.energy_j), (windows, windows.c.free_j + windows.c.held_j)):
            query = sa.select(table.c.node_job_id, sa.func.sum(amount)).group_by(table.c.node_job_id)
            surplus_j.update({job_id: stored_j or 0 for job_id, stored_j in connection.execute(query)})
        labelled = store.jobs.counts().labelled
    wrong = {job_id: round(joules, 1) for job_id, joules in surplus_j.items() if abs(joules) > 0.05}
    heard = site.witness.acknowledged
    return {
        "samples": len(heard),
        "labelled_jobs": labelled,
        "lost_samples_j": -sum(min(joules, 0) for joules in wrong.values()),
        "doubled_samples_j": sum(max(joules, 0) for joules in wrong.values()),
        "miscounted_jobs": wrong,
        "sequence_gaps": sum(sequence > 1 and (stream, sequence - 1) not in heard for stream, sequence in heard),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--store", choices=("postgres", "sqlite"), default="postgres")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="hpcpower-", dir="/tmp"))
    folder.chmod(0o755)
    print(f"The logs are in {folder}.", file=sys.stderr)
    with running_site(folder, options.store) as site:
        figures = Soak(site, options.seed, 60 * options.minutes).run() | audit_samples(site)
    figures["failed"] = [name for name, limit in LIMITS.items() if not figures[name] <= limit]
    # A check that met nothing has shown nothing.
    figures["failed"] += [
        name for name in ("capped_node_s", "labelled_jobs", "time_waiting_for_watts_pct") if not figures[name]
    ]
    figures = {name: round(value, 2) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps(figures) if options.json else "\n".join(f"{name:28}{value}" for name, value in figures.items()))
    if figures["failed"]:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
