"""Stands in for the commands of a Slurm too large to run here. scale.py links it under each command's name."""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

NODES_PER_JOB = 4
FOLDER = Path(os.environ.get("SCALE_FOLDER", "."))
CONFIG = "ClusterName = scale\nSLURM_VERSION = 22.05.8\nSlurmUser = root(0)\nDefMemPerCPU = 100\n"
PARTITION = "PartitionName=main Default=YES DefaultTime=NONE MaxTime=1-00:00:00 PriorityTier=1 PreemptMode=OFF\n"


def node_name(number: int) -> str:
    return f"n{number:05}"


def sinfo_rows(size: dict[str, int]) -> Iterator[dict[str, object]]:
    node = {"PartitionName": "main", "CPUsState": "8/0/0/8", "Sockets": 2, "Memory": 8000, "StateComplete": "allocated"}
    return (node | {"NodeList": node_name(number)} for number in range(size["nodes"]))


def squeue_rows(size: dict[str, int]) -> Iterator[dict[str, object]]:
    running = size["nodes"] // NODES_PER_JOB
    for number in range(running + size["queued"]):
        first = number * NODES_PER_JOB
        job = {"JobID": number + 1, "JobArrayID": number + 1, "SubmitTime": size["now_s"] - 9000 + number % 7200}
        job |= {"UserName": f"user{number % 300}", "UserID": 1000, "Name": f"md_protein_{number}", "Partition": "main"}
        job |= {"NumNodes": NODES_PER_JOB, "NumCPUs": 32, "NumTasks": 32, "TimeLimit": "3:00:00", "OverSubscribe": "NO"}
        job |= {"Licenses": "watts:1600", "PriorityLong": 10**6 - number, "State": "PENDING", "Reason": "Licenses"}
        job["admin_comment"] = f"hpcpower[min=330W avg=380W max=400W upper=410W id={number:016x}]"
        if number < running:
            job |= {"State": "RUNNING", "StartTime": size["now_s"] - 600, "Reason": "None"}
            job["NodeList"] = f"n[{first:05}-{first + NODES_PER_JOB - 1:05}]"
        yield job
    yield {"JobID": 10**7, "State": "RUNNING", "Name": "hpcpower-holder", "UserID": 0, "Licenses": "watts:1"}


def main() -> None:
    command, arguments = Path(sys.argv[0]).name, " ".join(sys.argv[1:])
    if command == "scontrol":
        answers = {"config": CONFIG, "partition": PARTITION, "licenses": "LicenseName=watts Total=9000000\n"}
        sys.stdout.write(answers.get(sys.argv[-1], ""))
        return
    columns = re.findall(r"([\w-]+):(\|\w+\|)", arguments)
    cache = FOLDER / f"{command}.txt"
    if not cache.exists():
        size = json.loads((FOLDER / "size.json").read_text())
        rows = squeue_rows(size) if command == "squeue" else sinfo_rows(size)
        cache.write_text("".join("".join(f"{row.get(name, 'N/A')}\0" for name, _ in columns) + ".\n" for row in rows))
    sys.stdout.buffer.write(cache.read_bytes().replace(b"\0", columns[0][1].encode()))


if __name__ == "__main__":
    main()
