import gzip
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Label
from hpcpower.formats.jobs import read_jobs
from hpcpower.formats.options import ReadOptions

CLEAN = """job_id,user,nodes,start_time,end_time,avg_node_w
007,ann,2,2024-03-01 10:00:00,2024-03-01 11:00:00,1250.5
8,bo,1,2024-03-13 14:30:00,2024-03-13 15:00:00,300
"""
START_S = 1709287200
RUN = f"{START_S},{START_S + 3600}"


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "jobs"
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        source = read_jobs(path, ReadOptions(**options))
        return list(source), source

    return write_and_read


def test_clean_table(read):
    (job, _), source = read(CLEAN, cluster="c")
    assert job.key == ("c", "007", START_S, 0)
    assert (job.state, job.runtime_s, job.request.nodes, job.label) == ("ended", 3600, 2, Label(1250.5))
    assert (source.format, source.skipped, source.progress) == ("csv", 0, 1)


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(CLEAN.encode()),
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "Jobs of March, by user\n\n" + CLEAN.replace(",", "\t") + "\t\t\t\t\t\n",
        CLEAN.replace(",", ";").replace("1250.5", "1.250,5").replace("job_id", "Job ID").replace("_time", " Time"),
        CLEAN.replace("1250.5", '"1,250.5 W"').replace("\n", ",\n"),
        CLEAN.replace("2024-03-01", "01/03/2024").replace("2024-03-13", "13/03/2024"),
        CLEAN.replace("2024-03-01", "3/1/24").replace("2024-03-13", "3/13/24").replace("14:30:00", "2:30 PM"),
        CLEAN.replace("2024-03-01", "01.03.2024").replace("2024-03-13", "Wed 13 March 2024"),
        CLEAN.replace("2024-03-01 10:00:00", "2024-03-01T12:00:00+02:00").replace(
            "2024-03-01 11:00:00", "1709290800000"
        ),
    ],
)
def test_as_people_save_it(read, saved):
    jobs, source = read(saved)
    assert (jobs, source.skipped) == (read(CLEAN)[0], 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("2024-03-01", "01/03/2024").replace("2024-03-13", "12/03/2024"), "line 2.*--day-first"),
        (CLEAN.replace(",", ";").replace("1250.5", "1.250"), "line 2.*decimals or thousands"),
        (CLEAN.replace("nodes", "size"), "no column for nodes.*--map nodes="),
        (CLEAN.replace("avg_node_w", "power"), "'power' does not say"),
        (CLEAN.replace("user", "Nodes"), "two columns"),
        (CLEAN.replace("ann", '"ann'), "quote"),
        (f"nodes,start,end,time_limit\n1,{RUN},60\n", "has no unit"),
        (CLEAN.replace("ann", "é").encode("latin-1"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (b"PAR1 and no more", "cut short"),
        ("", "empty"),
    ],
)
def test_refusals_name_the_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_options(read):
    body = "7;2;01/03/2024 11:00;01:00:00;2\n"
    columns = ["job_id", "size", "start", "elapsed", "used"]
    mapping = {"nodes": "size", "energy_kwh": "used"}
    (job,), _ = read(body, columns=columns, mapping=mapping, timezone="Europe/Rome", day_first=True)
    assert (job.start_s, job.runtime_s, job.label) == (START_S, 3600, Label(1000))


@pytest.mark.parametrize("options", [{"timezone": "Mars/Base"}, {"format": "xls"}, {"mapping": {"watts": "user"}}])
def test_bad_options(read, options):
    with pytest.raises(InputError, match=r"Mars|xls|no such field"):
        read(CLEAN, **options)


def test_bad_rows_are_skipped_and_bad_watts_only_lose_the_label(read):
    rows = [f"1,1,{RUN},0", f"2,1,{RUN},1e9", f"3,1,{START_S},{START_S},200", f"4,1,{START_S},{START_S - 5},200"]
    rows += [f"5,x,{RUN},200", f"6,1,{START_S},,200", "7,1,,,", f"8,1,{RUN},2,5", f"9,{RUN},200"]
    jobs, source = read("\n".join(["job_id,nodes,start,end,avg_node_w", *rows]))
    assert [(job.key.job_id, job.label) for job in jobs] == [(number, None) for number in "1234"]
    assert len(source.unlabelled) == 4
    assert [line for line, _ in source.examples] == [6, 7, 8, 9, 10]


def test_an_unused_power_column_is_pointed_out(read):
    assert "'PSU watts'" in read(CLEAN.replace("avg_node_w", "PSU watts"))[1].notes[0]


def test_ids_made_from_content_are_stable_and_distinct(read):
    header, same, other = "nodes,start,end\n", f"1,{RUN}\n", f"2,{RUN}\n"
    keys = {job.key.job_id for job in read(header + same + same + other)[0]}
    assert len(keys) == 3
    assert keys == {job.key.job_id for job in read(header + other + same + same)[0]}


def test_array_tasks_that_share_an_id_are_all_kept(read):
    jobs, _ = read("job_id,nodes,start,end\n" + f"5,1,{RUN}\n" * 3)
    assert [job.key.attempt for job in jobs] == [0, 1, 2]


def test_parquet_times_without_a_zone(read):
    start, end = (pa.array([datetime.fromisoformat(f"2024-03-01 {hour}:00")], pa.timestamp("ns")) for hour in (10, 11))
    table = {"job_id": [5.0], "nodes": [1], "start_time": start, "end_time": end}
    assert read(table)[0][0].key == ("", "5", START_S, 0)
    assert read(table, timezone="Asia/Tokyo")[0][0].start_s == START_S - 9 * 3600


def test_pm100_columns(read):
    table = {"job_id": [1], "user_id": [9], "nodes": [[4, 5]], "num_nodes_alloc": [2], "num_cores_req": [64]}
    table |= {"num_gpus_req": [8], "mem_req": [2], "time_limit": [30], "job_state": ["COMPLETED"]}
    table |= {"start_time": [START_S], "end_time": [START_S + 60], "node_power_consumption": [[1000, 0, 2000]]}
    (job,), source = read(table)
    assert (source.format, job.request.user, job.request[5:10]) == ("pm100", "9", (2, 64, 8, 2048, 1800))
    assert job.label == Label(750, 500, 1000)


def test_f_data_columns(read):
    table = {"jid": ["jid_1"], "usr": ["usr_2"], "jnam": ["jnam_3"], "nnuma": [4], "cnumr": [192], "elpl": [600.0]}
    table |= {"adt": ["2024-03-01 19:00:00+09"], "sdt": ["2024-03-01 19:01:00+09"], "edt": ["2024-03-01 19:02:00+09"]}
    (job,), source = read(table | {"avgpcon": [200.0], "minpcon": [160.0], "maxpcon": [400.0]})
    assert (source.format, job.key.submit_s, job.label) == ("f-data", START_S, Label(50, 40, 100))


def test_swf(read):
    header = f"; UnixStartTime: {START_S}\n; MaxNodes: 4\n; MaxProcs: 32\n"
    rows = "1 10 5 100 12 -1 -1 12 600 1024 1 3 4 7 1 -1 -1 -1\n2 20 -1 -1 -1 -1 -1 1 60 -1 5 3 4 -1 1 -1 -1 -1\n3 4\n"
    (job,), source = read(header + rows)
    assert (job.key, job.start_s, job.runtime_s) == (("", "1", START_S + 10, 0), START_S + 15, 100)
    assert job.request[:10] == ("3", "4", "", "1", "7", 2, 12, 0, 12, 600)
    assert source.reasons == {"never started": 1, "wrong number of columns": 1}
