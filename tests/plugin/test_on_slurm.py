"""The script and the C module inside a real slurmctld, against a stand-in daemon."""

import pytest

from hpcpower.sandbox.slurm import PROGRAMS, PrivateSlurm
from support import plugin_peers as peers
from support.plugin_peers import NOTE, policy
from support.services import open_folder, require, require_root

pytestmark = pytest.mark.slurm

OWNER = "nobody"
PATIENT = {"deadline_ms": 5000}  # a busy test machine must not turn answers into fallbacks
SITE_LUA = """
function slurm_job_submit(job)
    if job.name == "forbidden" then return slurm.ESLURM_ACCESS_DENIED end
    if job.name == "routed" then job.partition = "other" job.admin_comment = "by site" end
    return slurm.SUCCESS
end
"""


@pytest.fixture(scope="module")
def cluster():
    require(*PROGRAMS, "gcc", "make", "protoc-c")
    require_root()
    site = {"licences": {"matlab": 5, "rack": 400}, "features": {"n4": "cool"}}
    with open_folder() as folder, PrivateSlurm(folder, **site) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    cluster.policy_path.write_text(policy())
    cluster.write_job_submit(SITE_LUA, PATIENT)
    yield cluster
    assert cluster.controller_alive()
    cluster.cancel_all()
    assert "after an error" not in cluster.controller_log() and "error in an update" not in cluster.controller_log()


@pytest.fixture
def daemon(slurm):
    with peers.StandInDaemon(slurm.submit_socket) as daemon:
        yield daemon


def held(slurm, *options, **how):
    return slurm.sbatch("--hold", *options, user=OWNER, **how)


def outcome(slurm, job):
    fields = slurm.show(job)
    return fields["Licenses"], fields.get("AdminComment")


def update(slurm, job, *changes):
    return slurm.run("scontrol", "update", f"JobId={job}", *changes, user=OWNER, check=False).returncode == 0


def wait_until_running(slurm, job):
    slurm.wait_for(lambda: slurm.show(job)["JobState"] == "RUNNING")


def assert_the_fallback_holds_the_budget(slurm):
    first, second = (slurm.sbatch("-N3", user=OWNER) for _ in range(2))
    assert outcome(slurm, first) == outcome(slurm, second) == ("watts:660", None)
    wait_until_running(slurm, first)
    slurm.wait_for(lambda: slurm.show(second)["Reason"] == "Licenses")


def test_a_job_that_does_not_fit_waits_and_then_runs(slurm, daemon):
    done = slurm.run("sbatch", "--parsable", "-Jw=600", "--wrap=sleep 600", user=OWNER)
    assert done.stderr == ""
    first, second = int(done.stdout), slurm.sbatch("-Jw=300", "-N2", user=OWNER)
    assert outcome(slurm, first) == outcome(slurm, second) == ("watts:600", NOTE)
    slurm.wait_for(lambda: slurm.show(second)["Reason"] == "Licenses")
    slurm.run("scancel", str(first))
    wait_until_running(slurm, second)


def test_kinds_of_request(slurm, daemon):
    for options, expected in [
        (["-Jw=5000"], "watts:1000"),
        (["-Lwatts:1,matlab:2"], "matlab:2,watts:150"),
        (["-Lwatts:99999"], "watts:150"),
        (["-pother"], "(null)"),
        (["-pother,main"], "watts:150"),
        (["-wn[1-3]"], "watts:450"),
    ]:
        assert outcome(slurm, held(slurm, *options)) == (expected, NOTE), options
    array = held(slurm, "--array=1-3")
    assert outcome(slurm, f"{array}_2") == ("watts:150", NOTE)
    second = "watts:400"
    if slurm.run("sbatch", "--version").stdout.split()[-1] >= "23.02":  # only the leader may hold licences
        slurm.policy_path.write_text(slurm.policy_path.read_text().replace("het_components=1", "het_components=0"))
        second = "(null)"
    leader = held(slurm, "-Jw=600", ":", "-Jw=600")
    assert [outcome(slurm, f"{leader}+{offset}") for offset in (0, 1)] == [("watts:600", NOTE), (second, NOTE)]
    slurm.run("scontrol", "release", str(leader), user=OWNER)
    wait_until_running(slurm, leader)


def test_what_the_daemon_is_told(slurm, daemon):
    for options, expected in [
        (
            ["-N2-3", "-n4", "-c2", "-t90", "--mem=1G", "--exclusive"],
            {"min_nodes": 2, "max_nodes": 3, "tasks": 4, "cpus_per_task": 2, "time_limit_s": 5400}
            | {"mem_per_node_mb": 1024, "exclusive": True, "user": b"nobody", "partition": b""},
        ),
        (["--mem-per-cpu=50", "--ntasks-per-node=3"], {"mem_per_cpu_mb": 50, "tasks_per_node": 3, "exclusive": False}),
        (["--gres=gpu"], {"gpus_per_node": 1}),
        (["--gres=gpu:a100:2"], {"gpus_per_node": 2}),
        (["--gpus-per-node=a100:1"], {"gpus_per_node": 1}),
        (["--gpus=3", "--cpus-per-gpu=2"], {"gpus_per_job": 3, "min_cpus": 6}),
        (["-n2", "--gpus-per-task=1"], {"gpus_per_task": 1}),
        (["--sockets-per-node=1", "--gpus-per-socket=1"], {"gpus_per_socket": 1, "sockets_per_node": 1}),
        (["-n4", "--ntasks-per-gpu=2"], {"gpus_per_job": 2}),
    ]:
        held(slurm, *options)
        assert {key: getattr(daemon.last_request(), key) for key in expected} == expected, options


def test_srun_and_salloc(slurm, daemon):
    report = ("sh", "-c", "squeue -h -j $SLURM_JOB_ID -o %W")
    for command in ("salloc", "srun"):
        assert slurm.run(command, "-Jw=321", *report, user=OWNER).stdout == "watts:321\n"
    assert daemon.last_request().script.split()[0].endswith(b"sh")


def test_the_sites_routing_and_rejections_stand(slurm, daemon):
    assert outcome(slurm, held(slurm, "-Jrouted")) == ("(null)", f"by site {NOTE}")
    assert "denied" in slurm.run("sbatch", "-Jforbidden", "--wrap=true", user=OWNER, check=False).stderr


def test_hostile_text(slurm, daemon):
    for name in (b"\xff\xfe\xc3", b"a\"b'c]]", b"two\nlines", b"%s%n%s", b"x" * 1000):
        assert outcome(slurm, held(slurm, b"--job-name=" + name)) == ("watts:150", NOTE)
        assert daemon.last_request().name == name
    script = "#!/bin/sh\n" + "#" * 4_000_000
    assert outcome(slurm, held(slurm, script=script)) == ("watts:150", NOTE)
    assert daemon.last_request().script == script[:16384].encode()


def test_the_note_in_the_users_comment(slurm, daemon):
    slurm.policy_path.write_text(policy(field="comment"))
    job = held(slurm, "--comment=100%s mine")
    assert slurm.show(job)["Comment"] == f"100%s mine {NOTE}"
    assert update(slurm, job, "Comment=new")
    assert slurm.show(job)["Comment"] == f"new {NOTE}"
    for length in range(1022 - len(NOTE), 1025 - len(NOTE)):
        assert len(slurm.show(held(slurm, "--comment=" + "x" * length))["Comment"]) <= 1024


def test_domains_and_preferences(slurm, daemon):
    slurm.policy_path.write_text(policy("main enforce=1 node_w=220 domains=rack:400"))
    job = slurm.sbatch("-Jw=500 prefer=cool", user=OWNER)
    wait_until_running(slurm, job)
    update(slurm, job, "Licenses=")
    assert (slurm.show(job)["Licenses"], slurm.show(job)["NodeList"]) == ("watts:500,rack:400", "n4")
    assert held(slurm, "-Jprefer=cool", "-wn1") and held(slurm, "-Jprefer=cool", "-xn4")


def test_a_stopped_daemon(slurm):
    with peers.StandInDaemon(slurm.submit_socket):
        assert outcome(slurm, held(slurm)) == ("watts:150", NOTE)
    assert_the_fallback_holds_the_budget(slurm)


def test_a_frozen_daemon(slurm, daemon):
    slurm.write_job_submit(SITE_LUA)
    slurm.wait_for(lambda: outcome(slurm, held(slurm)) == ("watts:150", NOTE))
    with daemon.frozen():
        assert_the_fallback_holds_the_budget(slurm)
    slurm.wait_for(lambda: outcome(slurm, held(slurm)) == ("watts:150", NOTE))


def test_restarts_lose_no_prediction(slurm, daemon):
    jobs = [held(slurm)]
    with peers.StandInDaemon(slurm.submit_socket):
        daemon.go_away()
        jobs.append(held(slurm))
    with peers.StandInDaemon(slurm.submit_socket):
        jobs.append(held(slurm))
        slurm.run("scontrol", "reconfigure")
        jobs.append(held(slurm))
        slurm.restart_controller()
        jobs.append(held(slurm))
    assert {outcome(slurm, job) for job in jobs} == {("watts:150", NOTE)}


def test_a_reloaded_script_gives_up_its_stream(slurm, daemon):
    for _ in range(peers.WORKERS + 2):
        slurm.write_job_submit(SITE_LUA, PATIENT)
        assert outcome(slurm, held(slurm)) == ("watts:150", NOTE)


def test_nonsense_at_the_socket(slurm):
    with peers.raw_server(slurm.submit_socket, peers.response(peers.grpc_body())):
        assert outcome(slurm, held(slurm)) == ("watts:150", NOTE)
    implausible = {name: peers.response(peers.grpc_body(**changes)) for name, changes in peers.IMPLAUSIBLE.items()}
    for name, reply in (peers.BROKEN_PROTOCOL | implausible).items():
        with peers.raw_server(slurm.submit_socket, reply):
            assert outcome(slurm, held(slurm)) == ("watts:220", None), name
    with peers.raw_server(slurm.submit_socket, peers.BROKEN_PROTOCOL["noise"]):
        assert_the_fallback_holds_the_budget(slurm)


def test_a_missing_c_module_and_no_site_functions(slurm, daemon):
    slurm.write_job_submit(settings={"module_folder": slurm.folder / "nowhere"})
    slurm.restart_controller()
    assert_the_fallback_holds_the_budget(slurm)
    assert slurm.controller_log().count("nowhere/hpcpower_shim.so") == 1


def test_the_owner_of_a_pending_job(slurm, daemon):
    job = held(slurm, "-Lmatlab:1")
    for changes, expected in [
        (["Licenses=watts:1,matlab:2"], "matlab:2,watts:150"),
        (["Name=w=1", "TimeLimit=5"], "matlab:2,watts:150"),
        (["NumNodes=2"], "matlab:2,watts:150"),
        (["Name=plain"], "matlab:2,watts:150"),
        (["NumNodes=3"], "matlab:2,watts:450"),
        (["Partition=other"], "matlab:2,watts:450"),
        (["Licenses="], "watts:450"),
        (["Partition=main", "Licenses=watts:0"], "watts:450"),
    ]:
        assert update(slurm, job, *changes), changes
        assert outcome(slurm, job) == (expected, NOTE), changes
    assert daemon.last_request().script == b"#!/bin/sh\nsleep 600\n"
    assert [slurm.show(job)[key] for key in ("JobName", "TimeLimit")] == ["plain", "00:05:00"]

    outside = held(slurm, "-pother", "-N2")
    assert update(slurm, outside, "Partition=main")
    assert outcome(slurm, outside) == ("watts:300", NOTE)
    for action in ("release", "hold"):
        slurm.run("scontrol", action, str(job), user=OWNER)


@pytest.mark.parametrize(("user", "module"), [(OWNER, "lib"), (OWNER, "nowhere"), ("root", "lib")])
def test_a_missing_socket_or_policy_does_not_fail_a_change_of_partition(slurm, user, module):
    slurm.write_job_submit(settings={"module_folder": slurm.folder / module})
    job = slurm.sbatch("--hold", "-pother", user=user)
    slurm.run("scontrol", "update", f"JobId={job}", "Partition=main", user=user)
    slurm.policy_path.unlink()
    slurm.run("scontrol", "update", f"JobId={job}", "Partition=other", user=user)
    assert slurm.show(job)["Partition"] == "other"


def test_the_owner_of_a_running_job_and_an_administrator(slurm, daemon):
    job = slurm.sbatch("-Lmatlab:1", user=OWNER)
    wait_until_running(slurm, job)
    for licences in ("", "watts:1", "matlab:1", "matlab:1,watts:0", ","):
        update(slurm, job, f"Licenses={licences}")
        assert outcome(slurm, job) == ("matlab:1,watts:150", NOTE)
    assert update(slurm, job, "Name=renamed", "TimeLimit=5")
    assert "Used=150" in slurm.run("scontrol", "show", "licenses", "watts").stdout
    slurm.run("scontrol", "update", f"JobId={job}", "Licenses=watts:20")
    assert outcome(slurm, job) == ("watts:20", NOTE)


def test_the_owner_of_a_partly_running_array(slurm, daemon):
    array = slurm.sbatch("--array=1-4%1", user=OWNER)
    wait_until_running(slurm, f"{array}_1")
    slurm.run("scontrol", "update", f"JobId={array}_1", "Licenses=watts:20")
    for target in (array, f"{array}_1", f"{array}_3", f"{array}_[1-4]", array):
        for licences in ("", "watts:1"):
            assert update(slurm, target, f"Licenses={licences}")
    assert [slurm.show(f"{array}_{task}")["Licenses"] for task in range(1, 5)] == ["watts:20", *["watts:150"] * 3]


def test_the_holder_runs_while_the_nodes_are_full(slurm, daemon):
    holder = slurm.sbatch("-pholder", "-Jhpcpower-holder", "-Lwatts:400")
    full = slurm.sbatch("-N4", "--exclusive", user=OWNER)
    wait_until_running(slurm, holder)
    wait_until_running(slurm, full)
    assert outcome(slurm, holder) == ("watts:400", None)
