"""slurm-22.05/ holds one set of jobs on a four-node Slurm 22.05 in UTC, each node drawing a simulated 250 W."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import LabelSource, clean_text
from hpcpower.formats import sacct_json
from hpcpower.formats.jobs import read_jobs
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.sacct import SACCT_FIELDS, parse_sacct

REAL = Path(__file__).with_name("slurm-22.05")
HEADER = "JobID|JobName|State|Start|End|NNodes\n"
TIMES = "1700000000|1700000100"


def read(path, **options):
    source = read_jobs(path, ReadOptions(**{"timezone": "UTC", "all_jobs": True, **options}))
    return list(source), source


@pytest.fixture
def dump(tmp_path):
    def write(text, **options):
        (path := tmp_path / "dump").write_text(text)
        return read(path, **options)

    return write


def test_real_dump():
    jobs, source = read(REAL / "parsable.txt")
    assert [job.key.job_id for job in jobs] == ["1", "2", "3", "4_0", "4_1", "7+0", "7+1", "9", "9"]
    assert [job.request.name for job in jobs[:3]] == ["alone", "pipe|name", "two lines"]
    assert jobs[0].request[5:10] == (2, 2, 2, 2048, 300)
    assert jobs[0].label.avg_node_w == pytest.approx(250, abs=1)
    assert jobs[0].label.source is LabelSource.ACCOUNTING
    assert jobs[1].label is jobs[2].label is None
    assert jobs[7].key.submit_s < jobs[8].key.submit_s
    assert (source.format, source.reasons, source.progress) == ("sacct", {"has not ended": 1}, 1)


def test_a_step_stands_in_for_missing_energy_without_being_summed():
    jobs, _ = read(REAL / "parsable.txt")
    assert jobs[7].label.avg_node_w == pytest.approx(766 / 3)


@pytest.mark.parametrize("name", ["trailing.txt", "comma.txt", "epoch.txt", "all.txt", "jobs.json"])
def test_every_spelling_gives_the_same_jobs(name):
    def comparable(path):
        # Only some of the dumps hold the submit line.
        return sorted(job._replace(request=job.request._replace(exclusive=False)) for job in read(path)[0])

    assert comparable(REAL / name) == comparable(REAL / "parsable.txt")


def test_fixed_width_loses_only_what_sacct_cut():
    fixed, full = read(REAL / "fixed.txt")[0], read(REAL / "parsable.txt")[0]
    assert [job._replace(request=None) for job in fixed] == [job._replace(request=None) for job in full]
    assert [job.request.name for job in fixed[1:3]] == ["pipe|name", "two lines"]


def test_no_header(dump):
    header, _, body = (REAL / "parsable.txt").read_text().partition("\n")
    assert dump(body, columns=header.split("|"))[0] == read(REAL / "parsable.txt")[0]
    with pytest.raises(InputError, match="--columns"):
        dump(body)


def test_missing_column_is_named_with_the_command():
    with pytest.raises(InputError, match=r"no Start column.*sacct -a -D -P.*ConsumedEnergyRaw"):
        read(REAL / "default.txt")


def test_a_mapping_does_not_turn_a_dump_into_a_trusted_table():
    with pytest.raises(InputError, match="--map is for job tables"):
        read(REAL / "parsable.txt", mapping={"user": "Account"})


def test_slurm_22_05_knows_our_fields():
    assert set(SACCT_FIELDS) <= set((REAL / "helpformat.txt").read_text().split())


def test_output_of_a_poll():
    text = (REAL / "epoch.txt").read_text()
    found = parse_sacct(text, "@x7q@")
    assert (found[0].energy_j, found[0].comments) == (10002, ("a|b\nc",))
    assert (found[1].energy_j, found[1].job.label) == (2527, None)
    assert found[0].job.label
    assert not parse_sacct(text, "@x7q@", since_s=found[0].job.start_s + 1)[0].job.label
    assert parse_sacct("", "@") == []


@pytest.mark.parametrize("order", ["JobID|JobName|Start|End|NNodes", "JobID|Start|End|NNodes|JobName"])
def test_damaged_rows_are_counted_and_spare_their_neighbours(dump, order):
    def row(number, start="1700000000"):
        cells = {"JobID": str(number), "JobName": "x", "Start": start, "End": "1700000100", "NNodes": "1"}
        return "|".join(cells[name] for name in order.split("|"))

    jobs, source = dump("\n".join([order, row(1), row(2)[:8], row(3), row(4, "soon"), "", order, row(5)]))
    assert [(job.key.job_id, job.request.name) for job in jobs] == [("1", "x"), ("3", "x"), ("5", "x")]
    assert [line for line, _ in source.examples] == [3, 5]
    assert "'soon'" in source.examples[1].reason


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text('ab1 |\n",', max_size=12))
def test_a_name_may_hold_anything_but_a_row_of_its_own(name):
    assume(not re.search(r"\n *1[ab1, ]*\|", name))
    text = f"{HEADER}1|first|FAILED|{TIMES}|1\n2|{name}|FAILED|{TIMES}|2\n3|last|FAILED|{TIMES}|3\n"
    jobs = [each.job for each in parse_sacct(text, "|")]
    assert [(job.key.job_id, job.request.nodes) for job in jobs] == [("1", 1), ("2", 2), ("3", 3)]
    assert jobs[1].request.name.split() == clean_text(name).split()


def test_dumps_laid_end_to_end_neither_double_nor_share(dump):
    text = (REAL / "parsable.txt").read_text()
    jobs, source = dump(text + text)
    assert jobs == read(REAL / "parsable.txt")[0]
    assert source.reasons["repeats an earlier row"] == 9


def test_time_zone_and_the_hour_that_repeats(dump):
    text = "JobID|Start|End|Elapsed|NNodes\n1|2023-10-29T02:50:00|2023-10-29T02:10:00|00:20:00|1.5K\n"
    (job,), source = dump(text, timezone="Europe/Rome")
    assert (job.start_s, job.runtime_s, job.request.nodes, source.notes) == (1698540600, 1200, 1536, [])
    assert "--timezone" in dump(text, timezone=None)[1].notes[0]


@pytest.mark.parametrize(
    ("energy", "suspended", "reason"),
    [("0", "", "no power"), ("18446744073709551614", "", "no power"), ("794", "", "implausible"),
     ("99G", "", "implausible"), ("25K", "00:01:00", "was suspended")],
)  # fmt: skip
def test_energy_unfit_to_learn_from(dump, energy, suspended, reason):
    (job,), source = dump(
        f"JobID|Start|End|NCPUS|NodeList|ConsumedEnergy|Suspended\n1|{TIMES}|8|n1|{energy}|{suspended}"
    )
    assert job.label is None
    assert next(iter(source.unlabelled)).startswith(reason)


def test_json_of_later_releases(dump):
    def wrapped(number):
        return {"set": number is not None, "infinite": False, "number": number or 0}

    document = json.loads((REAL / "jobs.json").read_text())
    for job in document["jobs"]:
        job["state"]["current"] = [job["state"]["current"]]
        for part, key in (("time", "limit"), ("array", "task_id"), ("het", "job_offset")):
            job[part][key] = wrapped(job[part][key])
    document["jobs"].append({"job_id": 99})
    jobs, source = dump(json.dumps(document, indent=1))
    assert jobs == read(REAL / "jobs.json")[0]
    assert source.reasons["not a job record of sacct"] == 1


def test_json_is_read_in_pieces(monkeypatch):
    whole = read(REAL / "jobs.json")[0]
    monkeypatch.setattr(sacct_json, "CHUNK_CHARS", 7)
    assert read(REAL / "jobs.json")[0] == whole


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"jobs": [{"job_id": 1', "cut short"),
        ('{"nodes": []}', 'no "jobs"'),
        ('{"jobs": [{"job_state": 1}]}', "squeue"),
    ],
)
def test_other_json_is_refused(dump, text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        dump(text)
