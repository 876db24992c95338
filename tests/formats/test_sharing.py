import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.formats.accounting import asks_exclusive
from hpcpower.formats.jobs import read_jobs
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.sacct import parse_sacct

HEADER = "JobID|User|Cluster|Submit|Start|End|NNodes|NCPUS|NodeList|ConsumedEnergyRaw|SubmitLine\n"
T0 = 1_700_000_000


def row(number, start, end, nodes="n1", user="a", cpus=4, cluster="c", line="sbatch job"):
    finish, energy_j = ("Unknown", 0) if end is None else (T0 + end, 300 * (end - start))
    return f"{number}|{user}|{cluster}|{T0 + start}|{T0 + start}|{finish}|1|{cpus}|{nodes}|{energy_j}|{line}\n"


def one_after_another(step=1, users="abc", cpus=lambda n: 4, **rest):
    return [
        row(1 + n * step, n * 100, n * 100 + 100, user=users[n % len(users)], cpus=cpus(n), **rest) for n in range(12)
    ]


@pytest.fixture
def labelled(tmp_path):
    def read(rows, **options):
        (path := tmp_path / "dump").write_text(HEADER + "".join(rows))
        return [job.label is not None for job in read_jobs(path, ReadOptions(**options))]

    return read


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9), st.sets(st.sampled_from("xyz"), min_size=1)), max_size=8)
)
def test_agrees_with_comparing_every_pair(runs):
    text = HEADER + "".join(row(n + 1, start, start + s, ",".join(nodes)) for n, (start, s, nodes) in enumerate(runs))
    alone = [sum(a < c + d and c < a + b and bool(x & y) for c, d, y in runs) == 1 for a, b, x in runs]
    assert [each.job.label is not None for each in parse_sacct(text, "|")] == alone


def test_a_running_job_shares_but_another_cluster_does_not():
    for cluster, alone in (("c", False), ("other", True)):
        (only,) = parse_sacct(HEADER + row(1, 0, None, cluster=cluster) + row(2, 50, 60), "|")
        assert (only.job.label is not None) == alone


def test_a_full_dump_labels_small_jobs_except_at_its_edges(labelled):
    assert labelled(one_after_another(cpus=lambda n: 64 if n == 5 else 4)) == [False, *[True] * 10, False]


def test_gaps_in_the_ids_leave_only_jobs_that_fill_their_nodes(labelled):
    assert labelled(one_after_another(step=7, cpus=lambda n: 64 if n % 2 else 4)) == [False, True] * 6
    assert not any(labelled(one_after_another(step=7)))


@pytest.mark.parametrize("step", [1, 7])
def test_one_users_dump_proves_nothing(labelled, step):
    rows = one_after_another(step, users="a", cpus=lambda n: 64)
    assert not any(labelled(rows))
    assert all(labelled(rows, all_jobs=True))
    assert all(labelled(one_after_another(step, users="a", line="sbatch -N 1 --exclusive job")))


def test_the_largest_size_is_no_whole_node_if_two_fit(labelled):
    rows = [*one_after_another(step=7, cpus=lambda n: 32), row(99, 0, 100, cpus=32)]
    assert not any(labelled(rows))


def test_a_job_on_unknown_nodes_may_be_anyones_neighbour():
    found = parse_sacct(HEADER + row(1, 0, 100, "n[1-2,+") + row(2, 50, 150) + row(3, 150, 200), "|")
    assert [each.job.label is not None for each in found] == [False, False, True]


@pytest.mark.parametrize(
    "line", ["sbatch --exclusive=user job", "sbatch job --exclusive", "sbatch --wrap srun --exclusive a"]
)
def test_not_every_exclusive_is_the_jobs(line):
    assert not asks_exclusive(line)
