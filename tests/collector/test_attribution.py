import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower_collector.attribution import Claim, Idle, Power, assumed_idle, attribute
from support.sysfs import acpi_meter, write

watts = st.floats(1, 3000)
part = st.just(0.0) | st.floats(0.001, 1)
gpu_names = st.sampled_from("abcd")
powers = st.builds(Power, watts, st.just(0.0) | watts, st.dictionaries(gpu_names, watts))
idles = st.builds(Idle, watts, watts, watts)
cores = st.just(0.0) | st.floats(0.001, 128)
claims = st.builds(Claim, st.floats(0.001, 1), part, part, cores, st.dictionaries(gpu_names, part))


@settings(derandomize=True, deadline=None, max_examples=400)
@given(powers, idles, st.lists(claims, max_size=6), cores)
def test_jobs_and_the_remainder_add_up_to_the_node(power, idle, claims, system_cores):
    jobs_w, unattributed_w = attribute(power, idle, claims, system_cores)
    assert min([*jobs_w, unattributed_w]) >= 0
    total_w = unattributed_w + sum(job_w * claim.presence for job_w, claim in zip(jobs_w, claims, strict=True))
    assert total_w == pytest.approx(power.node_w)


@settings(derandomize=True, deadline=None)
@given(powers, idles, cores, cores)
def test_a_job_with_the_whole_node_is_given_all_of_it(power, idle, job_cores, system_cores):
    claim = Claim(1, 1, 1, job_cores, dict.fromkeys(power.gpu_w, 1))
    assert attribute(power, idle, [claim], system_cores)[0] == [pytest.approx(power.node_w)]


def test_the_example_in_the_manual():
    claims = [Claim(1, 0.25, 0.375, 12, {"a": 1}), Claim(1, 0.5, 0.25, 4, {})]
    jobs_w, unattributed_w = attribute(Power(900, 340, {"a": 300, "b": 60}), Idle(380, 100, 160), claims, 0)
    assert [round(watts) for watts in (*jobs_w, unattributed_w)] == [594, 156, 150]


def test_idle_is_assumed_from_the_load_until_it_has_been_seen():
    assert assumed_idle(Power(500, 400, {}), 1) == Idle(500, 160, 100)
    assert assumed_idle(Power(200, 0, {}), 0) == Idle(200, 0, 200)


def job_watts(sample):
    return {job.job_id: round(job.power_w) for job in sample.jobs}


def test_a_shared_node_from_sensors_to_samples(node):
    node.start().run(10)
    node.add_job(1, "0-3", gpus="1", cores=3)
    node.add_job(2, "4-5", cores=1)
    node.sysfs.packages[0].power_w, node.gpus.cards[1].power_mw, node.gpus.cards[1].util_pct = 250, 300_000, 90
    node.run(11)
    sample = node.report()
    assert job_watts(sample) == {"1": 300 + 60 + 150, "2": 30 + 50}
    assert (sample.node_w, sample.idle_w, sample.unattributed_w) == (680, 240, 60 + 30)
    assert [gpu.job_id for gpu in sample.gpus] == ["", "1"]
    job = sample.jobs[0]
    assert (job.share, job.gpus, job.gpu_util_pct, job.use.cpu_pct, job.use.memory_mb) == (0.5, 1, 90, 75, 1536)


def test_energy_is_conserved_while_jobs_come_and_go(node):
    acpi_meter(node.sysfs.root, 200)  # it lags, and reads less than its parts
    node.start()
    for job_id in range(1, 8):
        node.add_job(job_id, f"{job_id}", gpus=f"{job_id % 2}", cores=0.5, after_s=0.3)
        node.run(job_id)
        if job_id > 2:
            node.end_job(job_id - 2, after_s=0.6)
    node.run(11)
    node.report()
    samples = node.daemon.samples
    joules = sum(s.unattributed_w * s.interval_s + sum(j.power_w * j.present_s for j in s.jobs) for s in samples)
    assert joules == pytest.approx(200 * 39)
    assert [sum(job.last for job in node.daemon.of_job(job_id)) for job_id in range(1, 8)] == [1] * 5 + [0] * 2


def test_the_lag_after_a_job_is_not_taken_for_idle(node):
    acpi_meter(node.sysfs.root, 900)
    node.add_job(1, "0-7")
    node.start().end_job(1)
    node.run(41)
    assert not node.report().HasField("idle_w")
    acpi_meter(node.sysfs.root, 300)
    node.run(30)
    assert node.report().idle_w == 300


def test_a_job_is_not_charged_for_the_time_before_it(node):
    node.start().run(7)
    node.add_job(1, "0-7", gpus="0,1")
    node.gpus.cards[0].power_mw = 400_000
    node.run(1)
    assert job_watts(node.report()) == {"1": 580}
    assert [(sample.interval_s, sample.node_w) for sample in node.daemon.samples] == [(7, 240), (1, 580)]


@pytest.mark.parametrize(
    ("settings", "numbers", "owners"),
    [
        ({"gpu_order": "minor"}, "1", ["1", ""]),
        ({"gpu_order": "pci"}, "1", ["", "1"]),
        ({}, "1", ["", ""]),
        ({}, "0,1", ["1", "1"]),
    ],
)
def test_gpu_numbers_follow_the_sites_order_and_none_is_guessed(node, settings, numbers, owners):
    node.gpus.cards[0].minor, node.gpus.cards[1].minor = 1, 0
    node.start(**settings).add_job(1, "0", gpus=numbers)
    node.run(1)
    assert {gpu.uuid: gpu.job_id for gpu in node.report().gpus} == dict(zip(node.gpus.uuids, owners, strict=True))


@pytest.mark.parametrize("context", range(3), ids=["compute", "mps", "graphics"])
def test_a_process_on_a_gpu_outranks_the_prologs_number(node, context):
    node.add_job(1, "0", gpus="0")
    node.add_job(2, "1")
    write(node.folder / "proc/77", {"cgroup": "0::/system.slice/slurmstepd.scope/job_2/step_0/user/task_0"})
    node.gpus.cards[0].pid, node.gpus.cards[0].context = 77, context
    node.start().run(10)
    assert [gpu.job_id for gpu in node.report().gpus] == ["2", ""]


def test_a_mig_card_is_counted_once_beside_a_whole_one(node):
    node.gpus.cards[0].slices, node.gpus.cards[0].power_mw = 4, 300_000
    node.add_job(1, "0", gpus="0,1")
    node.add_job(2, "1")
    write(node.notices, {"2.start": "started=1\ngpus=2\nvisible=MIG-0-2"})
    node.add_job(3, "2", gpus="4")
    node.start().run(10)
    sample = node.report()
    assert sample.node_w == 480
    assert job_watts(sample) == {"1": 200 + 15, "2": 100 + 15, "3": 60 + 15}
    assert [job.gpus for job in sample.jobs] == [0.5, 0.25, 1]
