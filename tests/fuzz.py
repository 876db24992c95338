"""Fuzz one reader: any input must give a usable result or an InputError, within two seconds.

    pip install atheris
    python tests/fuzz.py TARGET FOLDER -max_total_time=30    # other options of libFuzzer may follow
    python tests/fuzz.py TARGET FOLDER/findings/FILE         # repeats a finding, with its traceback

FOLDER keeps the corpus from run to run, and one input for each place that failed. With no target, it lists them.
A folder in memory is quicker. Inputs are short unless -max_len=65536 is given, which brings out slow patterns.
"""

import gzip
import io
import json
import math
import random
import re
import sys
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hpcpower"]):
    from hpcpower.app.inputs import read_windows, submission_of
    from hpcpower.app.tariffs_file import read_rates
    from hpcpower.domain import note
    from hpcpower.domain.errors import InputError
    from hpcpower.formats import node_series, slurm_fields
    from hpcpower.formats.curves import read_curves
    from hpcpower.formats.gpu_traces import read_traces
    from hpcpower.formats.jobs import read_jobs
    from hpcpower.predict.model import model_from_bytes
    from hpcpower.predict.tokens import script_tokens

SLOW_S = 2
# Values that changing a byte at a time seldom reaches.
EDGES = ["", "0", "-1", "1e308", "-1e308", "1e-320", "nan", "inf", "null", "[]", "{}", "true", "\u00b2", "\u0663"]
EDGES += ["9" * 19, "-" + "9" * 19, "9" * 400, "9" * 400 + "h", "0001-01-01", "9999-12-31 24:00", "\\ud800", "1,234"]
SACCT = Path(__file__).parent / "formats" / "slurm-22.05"
NOTE = "hpcpower[min=1W avg=2W max=3W upper=4W id=0123456789abcdef]"
JOBS = [
    "job_id,user,submit,start,end,nodes,cpus,gpus,mem,time_limit,avg_node_w,max_job_w,exclusive\n"
    "1,ada,2026-03-01 08:00:00,2026-03-01T09:00:00Z,1772362800,2,64,gpu:2,4G,1-02:00:00,310.5,900,yes\n",
    'Jobs\nstart;elapsed;hosts;energy_j;time_limit_h\n13/02/2026 8:00 pm;1h 30min;"n[1-2]";1.234,5;2\n'
    "46000,5;60;a;2K;1\n",
    "start\truntime_s\tnodes\tjob_w_series\n1 Mar 2026 08:00\t600\t2\t[400, 500]\n",
]
SWF = "; UnixStartTime: 1272639895\n; MaxNodes: 4\n; MaxProcs: 32\n1 0 5 100 16 -1 -1 16 600 1024 1 3 2 7 1 1 -1 -1\n"
PBS = "".join(
    f'03/01/2026 00:00:00;{kind};{number}.head;user=ada account="a b" project=p jobname=x queue=q ctime=1772000000'
    f" qtime=1 start=1772000100 exec_host=n1/0*2+n2/0-3 Resource_List.{asked} Resource_List.walltime=1:00:00 session=9"
    f" end=1772000200 Exit_status=0 resources_used.{used} run_count=1\n"
    for kind, number, asked, used in (
        ("S", "1", "select=2:ncpus=2:ngpus=1 Resource_List.mem=2gb", "energy=0"),
        ("E", "2[1]", "nodes=2:ppn=4#excl Resource_List.pmem=1mw", "energy=0.02"),
        ("R", "3", "ncpus=4", "hpcpower_joules=50000 resources_used.hpcpower_seconds=190"),
    )
)
GPU_ROWS = "".join(f"2026/03/01 08:00:0{n // 2}.{n % 2}02, {n}0 %, 1{n}0.25 W\n" for n in range(6))
GPU = [GPU_ROWS, "timestamp, utilization.gpu [%], power.draw [W]\n" + GPU_ROWS, "run;ts;power\na;0;90,5\na;1;[N/A]\n"]
NODES = "node,time,cpu,mem,power_w,runtime,rack\na,1772000000,5,6,300,1:00,r\na,1772000060,7,8,310,2m,r\n"
WINDOWS = "start,end,kw,price,carbon\n2026-03-01 08:00,2026-03-01 09:00,900,0.21,300\n2.3.2026 10:00,,1.5,-1,\n"
SCRIPT = (
    "#!/bin/bash\n#SBATCH -J 'a b' -N 2-4 -n8 --mem=4G -t 1-2:00 # why\n#SBATCH --gres=gpu:a100:2 -G 2 --exclusive\n"
    'module load gcc/12\nA[1]=$(date) srun -n 4 ./solve "$A" > out 2>&1 | tee `x` \\\n log\ncat <<END\n'
)


def jobs(path):
    for job in read_jobs(path):
        assert 0 <= job.key.submit_s <= job.start_s <= job.end_s < 2**33
        assert job.label is None or 0 < job.label.avg_node_w < math.inf
        "".join([*job.key[:2], *job.request[:5], job.node_list]).encode()  # as the store will


def fields(path):
    for name in ("duration_s", "amount", "memory_mb", "tres", "gpu_count", "expand_nodes"):
        with suppress(ValueError):  # their callers add the file and the line
            getattr(slurm_fields, name)(path.read_text(errors="replace"))


def comment(path):
    assert note.read_note(note.with_note(path.read_text(errors="replace"), NOTE)) == note.read_note(NOTE)


def links(path):
    with suppress(InputError):
        node_series.read_placement(path)
    node_series.read_dependencies(path)


def windows(path):
    assert all(each.start_s < each.end_s and math.isfinite(each.watts) for each in read_windows(path, "local", None))


def parquet_seeds():
    import pyarrow.csv
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.csv.read_csv(io.BytesIO(JOBS[0].encode())), file := io.BytesIO())
    return [file.getvalue()]


def json_seeds():
    records = json.loads((SACCT / "jobs.json").read_text())["jobs"]
    return [json.dumps({"jobs": [record | {"steps": record["steps"][:1]}]}) for record in records[:3]]


def model_seeds():
    import numpy as np

    from hpcpower.domain.hardware import Machine
    from hpcpower.predict.settings import ModelSettings
    from hpcpower.replay.history import train
    from support.histories import history

    packed = train(history(120), ModelSettings(), None, Machine()).model.to_bytes()
    np.savez(plain := io.BytesIO(), **np.load(io.BytesIO(packed)))
    return [packed, plain.getvalue()]


TARGETS = {
    "table": (jobs, lambda: [*JOBS, gzip.compress(JOBS[0].encode())]),
    "parquet": (jobs, parquet_seeds),
    "sacct": (jobs, lambda: ["".join(file.read_text().splitlines(True)[:5]) for file in SACCT.glob("*.txt")]),
    "sacct-json": (jobs, json_seeds),
    "swf": (jobs, lambda: [SWF]),
    "pbs": (jobs, lambda: [PBS]),
    "gpu": (read_traces, lambda: GPU),
    "curves": (read_curves, lambda: ["job_id,time,node_w\n1,2026-03-01 08:00:00,300.5\n1,1772352060,\n"]),
    "nodes": (node_series.read_node_series, lambda: [NODES]),
    "links": (links, lambda: ["job_id,node,after\n2,n1,afterok:1_*+5(unfulfilled)\n"]),
    "fields": (fields, lambda: ["r[1-2]n[01-03,7],x", "1-02:03:04", "1.5Gn", "cpu=4,mem=2G,gres/gpu:a100=2"]),
    "sbatch": (lambda path: submission_of(path, {}), lambda: [SCRIPT]),
    "tokens": (lambda path: script_tokens(path.read_bytes()), lambda: [SCRIPT]),
    "note": (comment, lambda: [f"mine {NOTE} too"]),
    "tariffs": (read_rates, lambda: [WINDOWS]),
    "windows": (windows, lambda: [WINDOWS]),
    "model": (lambda path: model_from_bytes(path.read_bytes()), model_seeds),
}


def mutate(data, max_size, seed):
    """Besides libFuzzer's changes: puts an edge value for a word, or repeats a piece to bring out slow patterns."""
    rng = random.Random(seed)
    words = list(re.finditer(rb"[\w.]+", data))
    if not words or (draw := rng.random()) < 0.6:
        return atheris.Mutate(data, max_size)
    start, end = rng.choice(words).span()
    new = rng.choice(EDGES).encode() if draw < 0.99 else data[end - 1 : end + rng.randrange(3)] * 8000
    return (data[:start] + new + data[end:])[:max_size]


def fuzz(read, seeds, folder, options):
    for name in ("corpus", "findings"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed.encode() if isinstance(seed, str) else seed)

    def keep(name, data):
        if not (file := folder / "findings" / name).exists():
            file.write_bytes(data)
            print("FINDING", file, flush=True)

    def run(data):
        (path := folder / "input").write_bytes(data)
        began_s = time.process_time()
        try:
            with suppress(InputError), warnings.catch_warnings(action="error", category=RuntimeWarning):
                read(path)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [each for each in frames if "hpcpower" in each.filename or each.filename == __file__][-1]
            keep(f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}", data)
        if time.process_time() - began_s > SLOW_S:
            keep("slow", data)

    defaults = [f"-max_len={max(2048, *map(len, seeds))}", "-timeout=20", f"-artifact_prefix={folder}/findings/"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *defaults, *options], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {' '.join(TARGETS)}")
    (reader, make_seeds), place = TARGETS[sys.argv[1]], Path(sys.argv[2])
    if place.is_file():
        reader(place)
    else:
        fuzz(reader, make_seeds(), place, sys.argv[3:])
