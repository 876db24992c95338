"""Round trips through the plugin's C client, for the benchmarks that time submissions."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil

from hpcpower.domain.job import Request
from hpcpower.sandbox.sources import build_shim
from hpcpower_proto.v1 import submit_pb2, submit_pb2_grpc

SCRIPT = (
    "#!/bin/bash\n"
    + "#SBATCH --mail-type=END\n" * 8
    + "module load gcc/12.2 openmpi/4.1 solver/NUMBER\nexport OMP_NUM_THREADS=1\ncd $SLURM_SUBMIT_DIR\n"
    + "# What this step does, and why.\n" * 18
    + "cp input.NUMBER $TMPDIR\nsrun ./solver --case NUMBER > out.NUMBER\npython collect.py out.NUMBER\n"
)


class Timer:
    """No two jobs have the same name or script, so no cache can answer."""

    def __init__(self, folder: Path, requests: Sequence[Request]) -> None:
        self._folder, self._requests, self._sent = folder, requests, 0
        self._shim = build_shim(folder / "shim")

    def round_trips_s(self, count: int, *sockets: Path) -> np.ndarray:
        """A row for each job, a column for each socket."""
        jobs = self._folder / "jobs.lua"
        jobs.write_text("return {" + ",\n".join(self._job(self._sent + at) for at in range(count)) + "}")
        self._sent += count
        driver = Path(__file__).with_name("submit_calls.lua")
        done = subprocess.run(
            ["lua5.1", driver, self._shim, jobs, *sockets], capture_output=True, text=True, check=True
        )
        return np.loadtxt(done.stdout.splitlines(), ndmin=2)[1:]  # the first one connects

    def _job(self, number: int) -> str:
        request = self._requests[number * 7919 % len(self._requests)]
        texts = {field: getattr(request, field) for field in ("user", "account", "partition", "qos")}
        texts |= {"name": f"{request.name}_{number}", "script": SCRIPT.replace("NUMBER", str(number))}
        sizes = {"min_nodes": request.nodes, "min_cpus": request.cpus or 0, "time_limit_s": request.time_limit_s or 0}
        fields = [f"{key}=[==[{text}]==]" for key, text in texts.items()] + [f"{key}={n}" for key, n in sizes.items()]
        return "{" + ",".join(fields) + "}"


def wait_until_quiet() -> None:
    """A daemon trains when it starts. A baseline taken meanwhile would flatter every ratio."""
    for _ in range(120):
        if psutil.cpu_percent(1.5) < 10:
            return
    raise SystemExit("this machine is busy, so there is no idle baseline")


@contextlib.contextmanager
def empty_server(socket: Path) -> Iterator[Path]:
    """A process like the daemon's submit process, whose handler does nothing."""
    process = subprocess.Popen([sys.executable, __file__, socket], env=os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"})
    try:
        while not socket.exists():
            time.sleep(0.05)
        yield socket
    finally:
        process.kill()
        process.wait()


class _Empty(submit_pb2_grpc.SubmitServicer):
    def Annotate(self, request: submit_pb2.Submission, context: grpc.ServicerContext) -> submit_pb2.Annotation:
        return submit_pb2.Annotation()

    def AnnotateEach(
        self, request_iterator: Iterator[submit_pb2.Submission], context: grpc.ServicerContext
    ) -> Iterator[submit_pb2.Annotation]:
        return (submit_pb2.Annotation() for _ in request_iterator)


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(2))
    submit_pb2_grpc.add_SubmitServicer_to_server(_Empty(), server)
    server.add_insecure_port(f"unix:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
