"""A batch script's #SBATCH lines."""

import argparse
import re
import shlex
from typing import NoReturn

from hpcpower.domain.errors import InputError
from hpcpower.domain.submission import Ask
from hpcpower.formats.slurm_fields import amount, duration_s, gpu_count, memory_mb

# The time that shlex and argparse take grows with the square of these.
MAX_CHARS = 65_536
MAX_WORDS = 1000


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"cannot read the script's #SBATCH lines: {message}")


def count(text: str) -> int:
    return int(amount(text) or 0)


def node_range(text: str) -> tuple[int, int]:
    sizes = [count(part) for part in re.split("[-,]", text.partition(":")[0])]
    return min(sizes), max(sizes)


def gpus(text: str) -> int:
    """`2`, `a100:2`, or a list of those."""
    return sum(count(part.rpartition(":")[2]) for part in text.split(","))


def megabytes(text: str) -> int:
    return round(memory_mb(text) or 0)


def duration(text: str) -> int:
    return duration_s(text) or 0


def _parser() -> _Options:
    parser = _Options(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for field, kind, *flags in (
        ("name", str, "-J", "--job-name"),
        ("account", str, "-A", "--account"),
        ("partition", str, "-p", "--partition"),
        ("qos", str, "-q", "--qos"),
        ("nodes", node_range, "-N", "--nodes"),
        ("tasks", count, "-n", "--ntasks"),
        ("tasks_per_node", count, "--ntasks-per-node", "--tasks-per-node"),
        ("cpus_per_task", count, "-c", "--cpus-per-task"),
        ("gpus_per_job", gpus, "-G", "--gpus"),
        ("gpus_per_node", gpus, "--gpus-per-node"),
        ("gres_gpus", gpu_count, "--gres"),
        ("gpus_per_task", gpus, "--gpus-per-task"),
        ("gpus_per_socket", gpus, "--gpus-per-socket"),
        ("sockets_per_node", count, "--sockets-per-node"),
        ("mem_per_node_mb", megabytes, "--mem"),
        ("mem_per_cpu_mb", megabytes, "--mem-per-cpu"),
        ("time_limit_s", duration, "-t", "--time"),
    ):
        parser.add_argument(*flags, dest=field, type=kind)
    parser.add_argument("--exclusive", nargs="?", const="")
    return parser


def read_directives(script: str) -> Ask:
    """As sbatch does, stops at the first command. Of a heterogeneous job it reads the first component."""
    words: list[str] = []
    chars = 0
    for number, line in enumerate(script.splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if line.startswith("#SBATCH"):
            if (chars := chars + len(line)) > MAX_CHARS:
                raise InputError(f"the script's #SBATCH lines have over {MAX_CHARS:,} characters")
            try:
                found = shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError as error:
                raise InputError(f"cannot read line {number} of the script: {error}") from error
            if found[:1] in (["hetjob"], ["packjob"]):
                break
            words += found
    if len(words) > MAX_WORDS:
        raise InputError(f"the script's #SBATCH lines have over {MAX_WORDS:,} words")
    fields = vars(_parser().parse_known_args(words)[0])
    if [] in fields.values():  # what argparse makes of --mem=--
        raise InputError("cannot read the script's #SBATCH lines: an option has -- for its value")
    fields["min_nodes"], fields["max_nodes"] = fields.pop("nodes", (0, 0))
    fields["gpus_per_node"] = max(fields.get("gpus_per_node", 0), fields.pop("gres_gpus", 0))
    # --exclusive=user still shares the node, with the user's own jobs.
    fields["exclusive"] = fields.get("exclusive") == ""
    return Ask(**fields)
