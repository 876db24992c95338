"""qsub's time with hpcpower's hook over that with an empty one, on a private OpenPBS with a real, trained daemon.

Needs root, and OpenPBS on PATH or in HPCPOWER_TEST_PBS. The hooks take turns, so that other load falls on all alike.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hpcpower.sandbox import sources
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.history import synthetic_history, write_table
from support.pbs_server import USER, PrivatePbs, running_pbs
from support.services import open_folder

TURN_JOBS = 20
EVENTS = {"both_events": "queuejob,postqueuejob", "queuejob": "queuejob"}
# It runs beside the server, so that entering the namespaces is not timed.
SUBMITTER = f"""
import subprocess, time
for number in range({TURN_JOBS} + 1):
    argv = ["qsub", "-f", "-h", "-N", f"regrid_{{number}}", "-l", "select=2:ncpus=8,walltime=3000", "--", "/bin/true"]
    started_s = time.perf_counter()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    print(time.perf_counter() - started_s)
"""


def turn(pbs: PrivatePbs, hook: str, event: str) -> tuple[list[float], int]:
    """Each submission's seconds, without the first, which may compile the hook; and how many went unannotated."""
    pbs.qmgr(*(f'set hook {name} enabled={name == hook},event="{event}"' for name in ("empty", "hpcpower")))
    times_s = [float(line) for line in pbs.run("/usr/bin/python3", "-c", SUBMITTER, user=USER).stdout.split()]
    shown = pbs.run("qstat", "-f").stdout
    pbs.cancel_all()
    return times_s[1:], len(times_s) - min(shown.count("hpcpower_note"), shown.count("Resource_List.watts"))


def measure(turns: int) -> dict[str, float]:
    with running_pbs() as pbs, open_folder() as folder:
        daemon = PrivateDaemon(folder, scheduler={"kind": "pbs", "pbs_conf": pbs.conf_path, "poll_interval_s": 3600})
        write_table(synthetic_history(1200, int(time.time())), folder / "jobs.csv")
        daemon.ctl("import", folder / "jobs.csv")
        daemon.ctl("train")
        (folder / "empty.py").write_text("import pbs\npbs.event().accept()\n")
        pbs.add_hook("empty", folder / "empty.py", "queuejob")
        settings = {"socket": daemon.submit_socket, "policy": daemon.state_dir / "plugin.policy"}
        pbs.add_hook("hpcpower", sources.pbs_hooks() / "server_hook.py", "queuejob", settings)
        times_s: dict[tuple[str, str], list[float]] = {}
        missed = 0
        with daemon:
            daemon.ctl("budget", "set", "10kW")
            for _ in range(turns):
                for event in EVENTS.values():
                    for hook in ("empty", "hpcpower"):
                        taken_s, bare = turn(pbs, hook, event)
                        times_s.setdefault((event, hook), []).extend(taken_s)
                        missed += bare if hook == "hpcpower" else 0
    median_ms = {key: 1000 * statistics.median(each) for key, each in times_s.items()}
    figures = {}
    for name, event in EVENTS.items():
        figures[f"{name}_empty_ms"] = median_ms[event, "empty"]
        figures[f"{name}_over_empty"] = median_ms[event, "hpcpower"] / median_ms[event, "empty"]
    return {key: round(value, 3) for key, value in figures.items()} | {"unannotated_jobs": missed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15, help=f"of {TURN_JOBS} jobs for each hook and event")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = measure(options.turns)
    print(json.dumps(figures) if options.json else "\n".join(f"{key}: {value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
