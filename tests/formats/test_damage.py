"""Inputs that once ended in a traceback or a silent misreading. tests/fuzz.py looks for more."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpcpower.app.inputs import read_windows
from hpcpower.domain.errors import InputError
from hpcpower.formats.gpu_traces import read_traces
from hpcpower.formats.jobs import read_jobs
from hpcpower.learning.archive import pack, unpack
from hpcpower.predict.model import model_from_bytes
from hpcpower.schedulers.slurm.script import read_directives

PBS = "03/01/2026 00:00:00;E;1.head;user=a ctime=1772000000 qtime=1 start=1772000100 {} end=1772000200\n"
TABLE = "nodes,start,elapsed\n1,1772000000,60\n"
SACCT = "JobID|Start|ElapsedRaw|NNodes\n1|1772000000|60|1\n"
HUGE = "9" * 400


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "input").write_text(text)
        return tmp_path / "input"

    return save


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PBS.format("") + PBS.format(f"Resource_List.nodes={HUGE} Resource_List.pmem=1mb"), "18 digits"),
        (PBS.format("") + PBS.format("").replace("start=", "start=-9999999999"), "whole number"),
        (TABLE + f"1,1772000000,{HUGE}h\n", "too long for a duration"),
        (SACCT + "2|1772000000|-1e30|1\n", "negative duration"),
    ],
    ids=["pbs-count", "pbs-time", "table", "sacct"],
)
def test_an_absurd_value_costs_only_its_row(saved, text, cause):
    source = read_jobs(saved(text))
    assert len(list(source)) == 1
    assert [cause in each.reason for each in source.examples] == [True]


def test_a_far_day_number_costs_only_its_row(saved):
    source = read_jobs(saved("nodes,start,elapsed\n" + "1,46000.5,60\n" * 3000 + "1,0099999999,60\n"))
    assert len(list(source)) == 3000
    assert "day number" in source.examples[0].reason


def test_json_gives_only_text_and_numbers_that_can_be_stored(saved):
    record = json.loads((Path(__file__).parent / "slurm-22.05/jobs.json").read_text())["jobs"][0]
    record |= {"cluster": "a\ud800", "submit_line": "sbatch --exclusive", "steps": []}
    record["tres"]["allocated"].append({"type": "energy", "count": 1000})
    record["time"] |= {"start": 1772000000, "end": 1772000005, "elapsed": int(HUGE)}
    [job] = read_jobs(saved(json.dumps({"jobs": [record]})))
    assert (job.key.cluster, job.label.avg_node_w * job.request.nodes) == ("a?", 200)


def test_parquet_whose_names_are_not_text_is_refused(tmp_path):
    pq.write_table(pa.table({"nodes": [1]}), path := tmp_path / "jobs", store_schema=False)
    path.write_bytes(path.read_bytes().replace(b"nodes", b"no\xffes"))
    with pytest.raises(InputError, match="damaged"):
        read_jobs(path)


def test_day_numbers_are_not_taken_for_a_gpus_seconds(saved):
    with pytest.raises(InputError, match="day numbers"):
        read_traces(saved("time,index,power\n46460.549722,0,100\n46460.549734,0,110\n"))
    assert read_traces(saved("time,index,power\n46460.5,0,100\n46460.6,0,110\n")).traces[0].step_s == 0.1


def test_a_window_of_infinite_watts_is_refused(saved):
    with pytest.raises(InputError, match="line 2"):
        read_windows(saved("start,end,mw\n2026-03-01,2026-03-02,1e308\n"), "UTC", None)


def test_two_dashes_are_no_value_for_a_directive():
    with pytest.raises(InputError, match="#SBATCH"):
        read_directives("#SBATCH --nodes=--")


@pytest.mark.parametrize("shape", [b"(8,)", b"(9,(", b"(99999999999999,)"])
def test_an_array_with_a_damaged_shape_is_refused(shape):
    packed, file = io.BytesIO(pack({}, {"a": np.zeros(9)})), io.BytesIO()
    with zipfile.ZipFile(packed) as whole, zipfile.ZipFile(file, "w") as damaged:
        damaged.writestr("header.npy", whole.read("header.npy"))
        damaged.writestr("a.npy", whole.read("a.npy").replace(b"(9,), }".ljust(20), (shape + b", }").ljust(20)))
    with pytest.raises(ValueError, match=r"longer than its shape|Error"):
        unpack(file.getvalue())
    with pytest.raises(InputError, match="damaged"):
        model_from_bytes(file.getvalue())
