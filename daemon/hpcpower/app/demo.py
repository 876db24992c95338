"""The main job from end to end, on real processes in a scratch folder."""

import contextlib
import getpass
import math
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grpc

from hpcpower.app.inputs import submission_of
from hpcpower.app.simulate import compare_policies
from hpcpower.budget.updates import first_fit
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job, Request
from hpcpower.formats.jobs import read_jobs
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.history import synthetic_history, write_table
from hpcpower.sandbox.slurm import PrivateSlurm
from hpcpower_proto.v1.submit_pb2_grpc import SubmitStub

SYNTHETIC_JOBS = 3000
SUBMITTED_JOBS = 6
SLURM_JOBS = 4
# Of what the submitted jobs would reserve together.
BUDGET_SHARE = 0.7
LICENCE_TOTAL_W = 1_000_000

Row = dict[str, Any]


def run_demo(history: Path | None, slurm: bool, say: Callable[[str], None]) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        # Not TMPDIR, which may be too long for a socket's path.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hpcpower-", dir="/tmp")))
        described = f"history in {history.name}" if history else "synthetic history"
        if history is None:
            history = folder / "synthetic.csv"
            write_table(synthetic_history(SYNTHETIC_JOBS, int(time.time())), history)
        jobs = sorted((job for job in read_jobs(history) if job.label), key=lambda job: job.key.submit_s)
        if not jobs:
            raise InputError(f"{history} has no job with measured power; `hpcpowerctl import` tells why")
        cluster = None
        if slurm:
            say("Starting a private Slurm.")
            # sbatch can only submit as us, to its own partition, so the history is made ours too.
            jobs = [
                job._replace(request=job.request._replace(user=getpass.getuser(), partition="main")) for job in jobs
            ]
            write_table(jobs, history := folder / "ours.csv")
            patient = {"deadline_ms": 2000}  # a busy laptop would miss the usual one, and show no prediction
            cluster = stack.enter_context(PrivateSlurm(folder / "slurm", watts=LICENCE_TOTAL_W, settings=patient))
        daemon = PrivateDaemon(folder, cluster)
        say(f"Imported {daemon.ctl('import', history)['imported']:,} jobs of the {described}.")
        trained = daemon.ctl("train")
        say(f"Trained on {trained['jobs']:,} of them.")
        stack.enter_context(daemon)
        say(f"Started hpcpowerd. Submitting jobs like the newest, {'with sbatch' if slurm else 'over gRPC'}.")
        if cluster:
            budget_w, rows = _through_slurm(cluster, daemon, _varied(jobs, SLURM_JOBS))
        else:
            budget_w, rows = _over_grpc(daemon, _varied(jobs, SUBMITTED_JOBS))
    comparison = compare_policies(jobs[-SYNTHETIC_JOBS:])
    return {"history": described, "budget_w": budget_w, "jobs": rows, "comparison": comparison}


def _varied(jobs: Sequence[Job], count: int) -> list[Request]:
    """Recent requests, from the hottest to the coolest."""
    recent = sorted(jobs[-200:], key=lambda job: -(job.label.avg_node_w if job.label else 0))
    return [recent[(2 * at + 1) * len(recent) // (2 * count)].request for at in range(count)]


def _row(request: Request, note: str, reserve_w: int) -> Row:
    watts = {f"{part}_node_w": int(figure) for part, figure in re.findall(r"(\w+)=(\d+)W", note)}
    return {"user": request.user, "name": request.name, "nodes": request.nodes, **watts, "reserve_w": reserve_w}


def _budget_w(rows: Sequence[Row]) -> int:
    reserves_w = [row["reserve_w"] for row in rows]
    return int(max(BUDGET_SHARE * sum(reserves_w), 1.1 * max(reserves_w)))


def _over_grpc(daemon: PrivateDaemon, requests: Sequence[Request]) -> tuple[int, list[Row]]:
    rows = []
    with grpc.insecure_channel(f"unix:{daemon.submit_socket}") as channel:
        for request in requests:
            submission = submission_of(None, request._asdict())
            submission.time_limit_s = request.time_limit_s or 0
            annotation = SubmitStub(channel).Annotate(submission, timeout=30)
            rows.append(_row(request, annotation.note, annotation.reserve_w))
    budget_w = _budget_w(rows)
    free_w = daemon.ctl("budget", "set", budget_w)["domains"][0]["free_w"]
    for row, admitted in zip(rows, first_fit((row["reserve_w"] for row in rows), free_w), strict=True):
        row["outcome"] = "starts" if admitted else "waits for watts"
    return budget_w, rows


def _through_slurm(slurm: PrivateSlurm, daemon: PrivateDaemon, requests: Sequence[Request]) -> tuple[int, list[Row]]:
    """One node each, so that only watts can keep a job waiting."""
    daemon.ctl("budget", "set", LICENCE_TOTAL_W)
    rows = {}
    for request in requests:
        minutes = min(math.ceil((request.time_limit_s or 3600) / 60), 24 * 60)
        job_id = slurm.sbatch("--hold", f"--job-name={request.name}", "--nodes=1", "--ntasks=8", f"--time={minutes}")
        shown = slurm.show(job_id)
        submitted = request._replace(nodes=1)
        rows[job_id] = _row(submitted, shown["AdminComment"], int(shown["Licenses"].partition(":")[2]))
    budget_w = _budget_w(list(rows.values()))
    daemon.ctl("budget", "set", budget_w)
    slurm.run("scontrol", "release", ",".join(map(str, rows)))

    def where(field: str, value: str) -> list[int]:
        return [job_id for job_id in rows if slurm.show(job_id)[field] == value]

    slurm.wait_for(lambda: where("Reason", "Licenses"))
    waiting = where("JobState", "PENDING")
    for job_id, row in rows.items():
        row["outcome"] = "waits on Licenses, then starts" if job_id in waiting else "starts"
    while where("JobState", "PENDING"):
        slurm.run("scancel", *map(str, slurm.wait_for(lambda: where("JobState", "RUNNING"))))
    return budget_w, list(rows.values())
