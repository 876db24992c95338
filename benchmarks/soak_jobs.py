"""The soak's synthetic users."""

import random
import re
import time
from collections import Counter
from typing import NamedTuple

from hpcpower.sandbox.slurm import PrivateSlurm

LONGEST_S = 25
# The controller is down or frozen. Any other refusal of a valid job is ours.
_AWAY = re.compile("Unable to contact|timed out|Zero Bytes|Connection re|Communication connection")


class Kind(NamedTuple):
    name: str
    weight: float
    options: tuple[str, ...]
    node_w: float  # above idle
    seconds: tuple[float, float]
    tasks: int = 1
    command: str = "exec"


KINDS = (
    Kind("sweep", 10, ("--array=1-12",), 45, (0.3, 1.5), tasks=12),
    Kind("post", 30, (), 25, (0.2, 2)),
    Kind("licensed", 6, ("--licenses=tool:1",), 60, (1, 3)),
    Kind("either", 6, ("--partition=main,other", "--ntasks=2", "--nodes=1"), 110, (1, 4)),
    Kind('it\'s 100%s "odd"', 2, ("--comment=the user's own",), 45, (1, 2)),
    Kind("cheat", 2, ("--licenses=watts:1", "--ntasks=2", "--nodes=1"), 150, (2, 4)),
    Kind("solver", 2, ("--nodes=2", "--ntasks=2", "--cpus-per-task=2"), 140, (3, 8), command="exec srun"),
    Kind("train", 0.8, ("--exclusive", "--gres=gpu:2"), 640, (12, LONGEST_S), command="SOAK_GPUS=1 exec"),
    Kind("dropped", 2, ("--hold",), 45, (1, 2)),
)


class Users:
    def __init__(self, slurm: PrivateSlurm, rng: random.Random) -> None:
        self._slurm, self._rng = slurm, rng
        self._held: list[str] = []
        self.accepted: Counter[str] = Counter()
        self.rejections: list[str] = []

    def submit(self) -> None:
        rng = self._rng
        [kind] = rng.choices(KINDS, [each.weight for each in KINDS])
        node_w, seconds = kind.node_w * rng.uniform(0.9, 1.1), rng.uniform(*kind.seconds)
        script = f"#!/bin/sh\nSOAK_W={node_w:.0f} {kind.command} sleep {seconds:.1f}\n"
        options = ("--parsable", "--time=1", "--output=/dev/null", f"--job-name={kind.name}", *kind.options)
        done = self._slurm.run("sbatch", *options, stdin=script, user=rng.choice(("nobody", "daemon")), check=False)
        if not done.returncode:
            self.accepted[kind.name] += kind.tasks
            if "--hold" in kind.options:
                self._held.append(done.stdout.strip())
        elif _AWAY.search(done.stderr):
            time.sleep(1)
        else:
            self.rejections.append(done.stderr.strip())
        if len(self._held) > 3:
            self._slurm.run("scancel", self._held.pop(0), check=False)

    def leave(self) -> None:
        self._slurm.run("scancel", "--name=dropped")
