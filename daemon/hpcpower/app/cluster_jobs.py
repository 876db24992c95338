"""Runs hpcpowerctl commands as one Slurm job array, through submitit, and gathers their results."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hpcpower.domain.errors import InputError, UnavailableError
from hpcpower.domain.job import clean_text
from hpcpower.formats.slurm_fields import duration_s, memory_mb
from hpcpower.schedulers.commands import CommandRunner

JOB_NAME = "hpcpower"
LONGEST_POLL_S = 30
# A controller may restart while the jobs run on.
PATIENCE_S = 900
# A shared file system may show a job's result this long after its end.
FILE_DELAY_S = 15


class Resources(NamedTuple):
    """For each job. `time` and `mem` are spelt as for sbatch."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str = "240"
    cpus: int = 1
    gpus: int = 0
    mem: str | None = None
    at_once: int = 16


class Outcome(NamedTuple):
    job_id: str
    result: dict[str, Any] | None
    error: str | None


def run_command(arguments: Sequence[str], threads: int) -> tuple[int, str, str]:
    """On the compute node."""
    argv = [sys.executable, "-P", "-m", "hpcpower.cli", *arguments]
    env = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    done = subprocess.run(argv, env=env, capture_output=True, encoding="utf-8", errors="replace", check=False)
    return done.returncode, done.stdout, done.stderr


def run_on_cluster(
    commands: Sequence[Sequence[str]],
    resources: Resources,
    folder: Path,
    submitted: Callable[[str, Path], None],
    progress: Callable[[float], None],
) -> list[Outcome]:
    """Each command prints one JSON object. If the wait is interrupted, the jobs are cancelled."""
    try:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError
    except ImportError as error:
        raise UnavailableError("this needs submitit: pip install 'hpcpower[cluster]'") from error
    parameters, slurm = _parameters(resources), CommandRunner(os.environ, 60)
    slurm(["sbatch", "--version"])
    if "%" in str(folder.absolute()):
        raise InputError(f"Slurm would read the % in {folder.absolute()} as a pattern; give another --folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # For the owner alone: submitit passes the command and its result through it as pickles.
        own = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder))
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from error
    executor = submitit.SlurmExecutor(own, max_num_timeout=0)
    executor.update_parameters(**parameters)
    try:
        jobs = executor.map_array(run_command, commands, [resources.cpus] * len(commands))
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(f"Slurm refused the jobs: {' '.join(str(error).split())[:300]}") from error
    array_id = str(jobs[0].job_id).partition("_")[0]
    try:
        submitted(array_id, own)
        _wait(slurm, array_id, [job.paths.result_pickle for job in jobs], progress)
    except KeyboardInterrupt:
        slurm(["scancel", array_id])
        raise
    return [_outcome(job) for job in jobs]


def _parameters(resources: Resources) -> dict[str, Any]:
    try:
        limit_s, mem_mb = duration_s(resources.time), memory_mb(resources.mem or "")
    except ValueError as error:
        raise InputError(str(error)) from error
    if not limit_s:
        raise InputError("give a time limit, such as 90 or 4:00:00")
    names = {name: getattr(resources, name) for name in ("partition", "account", "qos")}
    if not all(name is None or name.isprintable() for name in names.values()):
        raise InputError("a partition, an account or a QOS is one line of text")
    return {
        **names,
        "job_name": JOB_NAME,
        "time": -(-int(limit_s) // 60),
        "cpus_per_task": resources.cpus,
        "srun_args": [f"--cpus-per-task={resources.cpus}"],  # in Slurm 22.05, srun does not inherit it
        "gres": f"gpu:{resources.gpus}" if resources.gpus else None,
        "mem": f"{round(mem_mb)}M" if mem_mb else None,
        "array_parallelism": resources.at_once,
        "wckey": None,  # submitit's own is refused where wckeys are enforced
        "signal_delay_s": 1,
    }


def _wait(slurm: CommandRunner, array_id: str, results: Sequence[Path], progress: Callable[[float], None]) -> None:
    """By squeue: submitit asks sacct, and without accounting would wait for ever for a job that was killed."""
    pause_s, answered_s, listed_s = 0.5, time.monotonic(), time.monotonic()
    while (done := sum(path.exists() for path in results)) < len(results):
        progress(done / len(results))
        try:
            if (
                array_id
                in slurm(["squeue", "--me", "--all", "--noheader", f"--name={JOB_NAME}", "--format=%F"]).split()
            ):
                listed_s = time.monotonic()
            elif time.monotonic() - listed_s > FILE_DELAY_S:
                return
            answered_s = time.monotonic()
        except UnavailableError as error:
            if time.monotonic() - answered_s > PATIENCE_S:
                raise UnavailableError(f"{error}. Job {array_id} may still be running.") from error
        time.sleep(pause_s := min(pause_s * 1.2, LONGEST_POLL_S))


def _outcome(job: Any) -> Outcome:
    from submitit.core.utils import FailedJobError

    stopped = f"it was cancelled, ran out of time or memory, or could not start; see {job.paths.stderr}"
    try:
        if not job.paths.result_pickle.exists():
            return Outcome(job.job_id, None, stopped)
        status, printed, said = job.result()
    except FailedJobError:
        return Outcome(job.job_id, None, stopped)
    with job.paths.stderr.open("a", encoding="utf-8") as log:
        log.write(said)
    if status:
        last = clean_text(said.strip().rpartition("\n")[2]).removeprefix("Error: ")
        return Outcome(job.job_id, None, stopped if status < 0 else last)
    job.paths.folder.joinpath(f"{job.job_id}.json").write_text(printed, encoding="utf-8")
    return Outcome(job.job_id, json.loads(printed), None)
