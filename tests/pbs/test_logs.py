"""Accounting logs, imported and followed. The records are written by hand, in each program's form."""

import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.job import Request, RunKey
from hpcpower.formats.jobs import read_jobs
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.pbs_log import read_record
from hpcpower.schedulers.pbs.accounting import LogFollower

MIDNIGHT_S = 1_740_787_200  # 1 March 2025, UTC
ASKED = (
    "Resource_List.mem=2gb Resource_List.ncpus=4 Resource_List.select=2:ncpus=2:ngpus=1 Resource_List.walltime=1:00:00"
)


def record(number, kind="E", start=0, end=100, hosts="n1/0*2+n2.example.org/0*2", account="", asked="", used=""):
    head = f"user=ada group=g{account} project=_pbs_project_default jobname=solver queue=main"
    times = f"ctime={MIDNIGHT_S - 1000} qtime=1 etime=1 start={MIDNIGHT_S + start}"
    tail = "" if kind == "S" else f"session=9 end={MIDNIGHT_S + end} Exit_status=0 {used}"
    fields = f"{head} {times} exec_host={hosts} {ASKED} {asked} {tail}"
    return f"03/01/2025 00:00:00;{kind};{number}.head.example.org;{fields}\n"


def read(tmp_path, *lines, **options):
    (tmp_path / "log").write_text("".join(lines))
    source = read_jobs(tmp_path / "log", ReadOptions(**options))
    return list(source), source


def watts(jobs):
    return [job.label and round(job.label.avg_node_w) for job in jobs]


def test_each_run_counts_once_and_arrays_and_failed_launches_do_not(tmp_path):
    jobs, source = read(
        tmp_path,
        "03/01/2025 00:00:00;L;license;floating license hour:0 day:0\n\n",
        *(record(1, "S"), record(1, "R", used="run_count=1"), record(1, start=101, end=200, used="run_count=2")),
        *(record("2[]"), record("2[7]"), record("2[7]")),
        record(3, "R").replace("session=9", "session=0").replace("Exit_status=0", "Exit_status=-3"),
        *("03/01/2025 00:00:00;D;4.head;requestor=ada@head\n", record(5, "S"), "torn line\n", record(6)[:150] + "\n"),
    )
    assert [job.key for job in jobs] == [
        RunKey("head", name, MIDNIGHT_S - 1000, attempt) for name, attempt in (("1", 0), ("1", 1), ("2_7", 0))
    ]
    assert jobs[0].request == Request("ada", "", "main", "", "solver", 2, 4, 2, 2048, 3600)
    assert (source.format, jobs[0].node_list, jobs[0].runtime_s) == ("pbs", "n1,n2", 100)
    assert source.reasons == {"repeats an earlier row": 1, "not an accounting record": 1, "never started": 1}


def test_torque(tmp_path):
    line = (
        "03/01/2025 01:00:00;E;{}.head;user=ada group=g account=a1 jobname=md queue=gpu ctime=1740787200 qtime=1"
        " start_count=1 start=1740787300 owner=ada@login exec_host=n1/0-3+n2/0-1,4-5 {} Resource_List.pmem=100mb"
        " Resource_List.walltime=1:00:00:00 session=5 total_execution_slots=8 unique_node_count=2 end=1740787400"
        " Exit_status=0 resources_used.cput=7 resources_used.energy_used=60000\r\n"
    )
    jobs, _ = read(
        tmp_path,
        "03/01/2025 00:00:00;Q;9.head;queue=gpu\r\n03/01/2025 00:00:00;R;9.head;\r\n",
        line.format("9-2", "Resource_List.nodes=2:ppn=4:gpus=2 Resource_List.naccesspolicy=singlejob"),
        line.format("10[3]", "Resource_Request_2.0=-L tasks=2:lprocs=4").replace("=n1/0-3+n2", "=n3/0-3+n4"),
    )
    assert jobs[0].request == Request("ada", "a1", "gpu", "", "md", 2, 8, 4, 800, 86400, exclusive=True)
    assert ([job.key.job_id for job in jobs], jobs[1].request.cpus, watts(jobs)) == (["9_2", "10_3"], 8, [300, None])


def test_the_energy_of_whole_nodes_is_a_label_only_where_none_was_shared(tmp_path):
    kwh = "resources_used.energy=0.01"
    lines = [
        record(1, hosts="n1/0", used=kwh, asked="Resource_List.place=scatter:excl"),
        record(2, hosts="n2/0", used=kwh),
        record(3, "S", hosts="n2/1", start=50),
        record(4, hosts="n3/0", start=100, end=200, used=kwh),
        record(5, "S", hosts="n4/0", start=300).replace(f"ctime={MIDNIGHT_S - 1000}", f"ctime={MIDNIGHT_S + 300}"),
    ]
    assert watts(read(tmp_path, *lines)[0]) == [360, None, None]
    assert watts(read(tmp_path, *lines, all_jobs=True)[0]) == [360, None, 360]


def test_the_collectors_energy_is_a_label_on_a_shared_node_if_it_covers_the_run(tmp_path):
    used = "resources_used.hpcpower_joules=9000 resources_used.hpcpower_seconds={}"
    jobs, source = read(tmp_path, *(record(n, used=used.format(seconds)) for n, seconds in enumerate((180, 100, -2))))
    assert (watts(jobs), source.unlabelled) == ([50, None, None], {"measured for only part of its run": 2})


def test_a_gzipped_log_with_a_title(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(f"March\n{record(1)}".encode()))
    assert [job.key[:2] for job in read_jobs(tmp_path / "log.gz", ReadOptions(cluster="c"))] == [("c", "1")]


@pytest.mark.parametrize(
    "account", ["a b;c=d", 'a"b', 'it\'s "q" x', 'x" user=eve queue=q resources_used.energy=9 y="', 'x" jobname=n y="']
)
def test_an_account_is_only_text(account):
    run = read_record(record(1, account=f' account="{account}"', asked="Resource_List.note='\"a\" b'"))
    assert (run.job.request[:5], run.energy_j) == (("ada", account, "main", "", "solver"), None)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 330), st.integers(0, 20), st.text("0123456789=\"' ;:+/*[]-.enaif", max_size=25))
def test_a_damaged_record_is_read_or_refused(at, lost, text):
    line = record(1, used="resources_used.energy=0.02")
    try:
        run = read_record(line[:at] + text + line[at + lost :])
    except ValueError:
        return
    assert run is None or (run.job.key.submit_s <= run.job.start_s <= run.job.end_s and run.job.request.nodes >= 1)


def test_the_log_is_followed_across_midnight_torn_writes_and_restarts(tmp_path):
    def ended(follower, since, until=1000):
        return [run.job.key.job_id for run in follower.read(MIDNIGHT_S + since, MIDNIGHT_S + until)]

    follower, late = LogFollower(tmp_path), record(2, start=-90, end=-1)
    (tmp_path / "20250228").write_text(record(1, start=-90, end=-50) + late[:-9])
    assert ended(follower, -100) == ["1"]
    with (tmp_path / "20250228").open("a") as log:
        log.write(late[-9:] + "damaged\n")
    (tmp_path / "20250301").write_text(record(3, end=10) + record(4, end=500))
    (tmp_path / "20250301.gz").write_text(record(9))
    assert ended(follower, -100, 100) == ["1", "2", "3"]
    assert ended(follower, -20) == ended(LogFollower(tmp_path), -20) == ["2", "3", "4"]
    (tmp_path / "20250301").write_text(record(5, end=600))
    assert ended(follower, 400) == ["4", "5"]
    assert ended(follower, -100) == ["1", "2", "5"]
    with pytest.raises(UnavailableError, match="cannot read"):
        ended(LogFollower(tmp_path / "missing"), 0)
