"""Input past each limit of docs/importing.md is refused, in a process with little memory and little time."""

import gzip
import io
import json
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpcpower.app.inputs import read_windows, submission_of
from hpcpower.app.tariffs_file import read_rates
from hpcpower.domain.errors import InputError
from hpcpower.formats.curves import read_curves
from hpcpower.formats.gpu_traces import read_traces
from hpcpower.formats.jobs import read_jobs
from hpcpower.formats.node_series import read_node_series
from hpcpower.predict.model import model_from_bytes

SPARE_BYTES = 600 * 2**20
CPU_S = 60
TABLE = "start,elapsed,hosts\n"
SACCT = "JobID|Start|ElapsedRaw|NNodes|NodeList|JobName|AllocTRES\n"


def jobs(path):
    source = read_jobs(path)
    list(source)
    return " ".join(each.reason for each in source.examples)


def windows(path):
    read_windows(path, "UTC", None)


def script(path):
    submission_of(path, {})


def text(*parts):
    """A part is text, or text and how often it repeats."""
    return lambda path: path.write_text("".join(part if type(part) is str else part[0] * part[1] for part in parts))


def sparse(size_bytes, head=b""):
    def write(path):
        with path.open("wb") as file:
            file.write(head)
            file.truncate(size_bytes)

    return write


def rows(header, row, count):
    return lambda path: path.write_text(header + "".join(row.format(1772000000 + n) for n in range(count)))


def repetitive_parquet(path):
    pq.write_table(pa.table({"start": pa.nulls(2_000_000)}), path)


def inflated_model(path):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("header.npy", b"")
        archive.getinfo("header.npy").file_size = 5 * 10**9
    path.write_bytes(file.getvalue())


# The reader, what writes its input, and a part of the refusal.
CASES = {
    "history": (jobs, sparse(201 * 10**9), "over 200,000 MB"),
    "curves": (read_curves, sparse(11 * 10**9), "over 10,000 MB"),
    "node series": (read_node_series, sparse(11 * 10**9), "over 10,000 MB"),
    "gpu traces": (read_traces, sparse(11 * 10**9), "over 10,000 MB"),
    "tariffs": (read_rates, sparse(51 * 10**6), "over 50 MB"),
    "parquet": (windows, repetitive_parquet, "over 50 MB"),
    "gzip": (jobs, lambda path: path.write_bytes(gzip.compress(b"\n" * 10**6) * 2000), "over 500 times"),
    "unpacked": (windows, lambda path: path.write_bytes(gzip.compress(bytes(range(256)) * 4000) * 99), "over 50 MB"),
    "title": (jobs, text(("Jobs\n", 50), TABLE), "no column for start_time"),
    "line": (jobs, sparse(10**10, TABLE.encode()), "a line of over"),
    "cell": (jobs, text(TABLE, ("1", 140_000)), "field limit"),
    "duration": (jobs, text(TABLE, "1772000000,", ("1", 130_000), "x,n1"), "too long for a duration"),
    "gpu cell": (read_traces, text("a,b,c\nx", ("1.", 60_000), ",x", (" ", 120_000), "x,x"), "no column for power"),
    "node list": (jobs, text(TABLE, "1772000000,1,n[1-99999]x[1-99999]"), "more than 200000 nodes"),
    "node name": (jobs, text(TABLE, "1772000000,1,n[1-200000]", (f"[{1:018}]", 200)), "too long for a node name"),
    "cluster": (jobs, rows(SACCT, "{0}|{0}|1|1|n{0}-[1-200000]|x|\n", 1000), "over 1,000,000 nodes"),
    "sacct fields": (jobs, text(SACCT, "1|1772000000|1|1|n1|", ("x|", 102), "\n"), "wrong number of columns"),
    "sacct row": (jobs, text(SACCT, "1|1772000000|1|1|n1|", ("x" * 20_000 + "\n", 6), "|\n"), "wrong number"),
    "sacct lines": (jobs, text(SACCT, "1|1772000000|1|1|n1|", ("x\n", 1001), "x|\n"), "wrong number"),
    "json record": (jobs, sparse(10**10, b'{"jobs": [{"name": "'), "over 134,217,728 characters"),
    "pbs quotes": (jobs, text("03/01/2026 00:00:00;E;1.a; ctime=1 qtime=1", (' a="x', 500_000)), "quoted values"),
    "node steps": (read_node_series, text("node,time,cpu\na,1,1\na,2,1\na,3,1\na,99999999,1"), "limit is 30,000,000"),
    "windows": (windows, rows("start,watts\n", "{},1\n", 20_001), "over 20,000 rows"),
    "rates": (read_rates, rows("start,price\n", "{},1\n", 200_001), "over 200,000 rates"),
    "directive characters": (script, text("#SBATCH -J ", ("x", 10**6)), "over 65,536 characters"),
    "directive words": (script, text("#SBATCH", (" -x", 20_000)), "over 1,000 words"),
    "model": (lambda path: model_from_bytes(path.read_bytes()), inflated_model, "over 4 GB"),
}


def refuse_all(path):
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    for name, (read, _, _) in CASES.items():
        try:
            answer = read(path / name)
        except InputError as error:
            answer = error
        print(json.dumps([name, str(answer)[:500]]), flush=True)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    try:
        for name, (_, write, _) in CASES.items():
            write(folder / name)
        done = subprocess.run([sys.executable, __file__, folder], capture_output=True, text=True, check=False)
    finally:
        for file in folder.iterdir():
            file.unlink()  # a copy of a sparse file would fill a disk
    return dict(map(json.loads, done.stdout.splitlines())), f"exit status {done.returncode}: {done.stderr[-1000:]}"


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused(answers, name):
    found, ending = answers
    assert CASES[name][2] in found.get(name, ending)


if __name__ == "__main__":
    refuse_all(Path(sys.argv[1]))
