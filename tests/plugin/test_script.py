"""lua/hpcpower.lua under each interpreter, with stand-ins for Slurm and for the C module."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpcpower.sandbox import sources
from hpcpower_proto.v1 import submit_pb2
from support.lua_process import Lua
from support.plugin_peers import ANSWER, IMPLAUSIBLE, NOTE, policy
from support.services import require

NO_VAL, NO_VAL16, DENIED, OWNER = 4294967294, 65534, 2002, 1000
UNSET = dict.fromkeys(["min_nodes", "max_nodes", "num_tasks", "min_cpus", "time_limit", "het_job_offset"], NO_VAL)
UNSET |= dict.fromkeys(
    ["cpus_per_task", "ntasks_per_node", "ntasks_per_tres", "sockets_per_node", "shared", "pn_min_cpus"], NO_VAL16
)
PARTITIONS = {"main": {"flag_default": 1}, "other": {"flag_default": 0}}
DOMAINS = ("main enforce=1 node_w=220 domains=a:500", "other enforce=0 node_w=220 domains=a:500,b:100")
FAKE_SHIM = """
package.loadlib = function() return function() return {client = function() return {annotate = function(_, request)
    asked = request return answer, "stand-in is down"
end} end} end end
"""


class Plugin:
    def __init__(self, lua, policy_path):
        self.lua, self.policy_path = lua, policy_path
        lua(FAKE_SHIM)
        self.set_policy()
        self.answers(300)
        self.chain()

    def chain(self):
        self.lua("dofile($).chain{policy = $}", sources.lua_script(), self.policy_path)

    def set_policy(self, *partitions, **changes):
        self.policy_path.write_text(policy(*partitions, **changes))

    def answers(self, watts, **changes):
        self.lua("answer = $", watts and {**ANSWER, "reserve_w": watts, "prefer": "", **changes})

    def submit(self, uid=OWNER, **fields):
        job = {**UNSET, "user_id": uid, "user_name": "ada", "name": "job", "min_cpus": 1, **fields}
        call = "asked = nil local job = $ return slurm_job_submit(job, $, $), job, asked"
        self.code, job, self.asked = self.lua(call, job, PARTITIONS, uid)
        return job

    def licences(self, **fields):
        licences = self.submit(**fields).get("licenses")
        assert self.code == 0
        return licences

    def modify(self, job, uid=OWNER, **fields):
        job = {"job_state": 0, "user_id": OWNER, "partition": "main", "min_nodes": 1, "max_nodes": 0, **job}
        call = "asked = nil local update = $ return slurm_job_modify(update, $, $, $), update, asked"
        code, self.update, self.asked = self.lua(call, {**UNSET, **fields}, job, PARTITIONS, uid)
        assert "admin_comment" not in self.update
        return code or self.update.get("licenses")

    def logged(self):
        return list(self.lua("return slurm.logged")[0].values())


@pytest.fixture(params=["5.1", "5.4"])
def plugin(request, tmp_path):
    require(f"lua{request.param}")
    with Lua(request.param) as lua:
        yield Plugin(lua, tmp_path / "plugin.policy")


def test_the_request_has_exactly_the_fields_of_the_api(plugin):
    job = plugin.submit(
        default_account="physics", partition="main", script="#" * 20_000, time_limit=90, shared=0, min_mem_per_cpu=512
    )
    assert (job["licenses"], job["admin_comment"], plugin.logged()) == ("watts:300", NOTE, [])
    assert set(plugin.asked) == set(submit_pb2.Submission.DESCRIPTOR.fields_by_name)
    assert {key: value for key, value in plugin.asked.items() if value} == {
        "user": "ada",
        "account": "physics",
        "qos": "normal",
        "partition": "main",
        "name": "job",
        "script": "#" * 16384,
        "min_cpus": 1,
        "mem_per_cpu_mb": 512,
        "time_limit_s": 5400,
        "exclusive": True,
    }


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tres_per_node": "gres:gpu:2"}, {"gpus_per_node": 2}),
        ({"tres_per_node": "gpu"}, {"gpus_per_node": 1}),
        ({"tres_per_node": "gres/gpu:a100:2,gres/gpu:v100,gres/nvme:9"}, {"gpus_per_node": 3}),
        ({"tres_per_node": "gres:gpu:2080ti,gres:gpu:1g.5gb:4"}, {"gpus_per_node": 5}),
        ({"tres_per_node": "gres:gpumem:10,gres:mps:100"}, {"gpus_per_node": 0}),
        ({"tres_per_job": "gres/gpu:1k"}, {"gpus_per_job": 1024}),
        ({"tres_per_task": "cpu=4,gres/gpu:h100=2"}, {"gpus_per_task": 2}),
        ({"tres_per_socket": "gres:gpu:1"}, {"gpus_per_socket": 1}),
        ({"num_tasks": 6, "ntasks_per_tres": 2}, {"gpus_per_job": 3}),
        ({"tres_per_job": "gres:gpu:3", "ntasks_per_tres": 2}, {"tasks": 6}),
        ({"tres_per_job": "gres:gpu:3", "cpus_per_tres": "gres:gpu:4"}, {"min_cpus": 12}),
        ({"req_nodes": "n[01-03,7],r[1-2]x[1-2],big"}, {"min_nodes": 9}),
        ({"argv": {0: "python", 1: "train.py"}}, {"script": "python train.py"}),
        ({"time_limit": 4294967295, "user_name": None}, {"time_limit_s": 0, "user": "1000"}),
        ({"account": "a", "default_account": "b", "default_qos": "q"}, {"account": "a", "qos": "q"}),
    ],
)
def test_spellings(plugin, fields, expected):
    plugin.submit(**fields)
    assert {key: plugin.asked[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("fields", "nodes"),
    [
        ({}, 1),
        ({"min_nodes": 1, "max_nodes": 3}, 3),
        ({"min_nodes": 1, "max_nodes": 4, "num_tasks": 2}, 2),
        ({"num_tasks": 9}, 2),
        ({"num_tasks": 3, "cpus_per_task": 5}, 3),
        ({"num_tasks": 6, "ntasks_per_node": 2}, 3),
        ({"min_cpus": 17}, 3),
        ({"tres_per_job": "gres:gpu:5"}, 3),
        ({"num_tasks": 3, "tres_per_task": "gres:gpu:2"}, 3),
        ({"num_tasks": 3, "tres_per_node": "gres:gpu:1"}, 3),
        ({"num_tasks": 900}, 4),
    ],
)
def test_the_fallback_covers_the_nodes_that_the_job_may_get(plugin, fields, nodes):
    plugin.answers(None)
    job = plugin.submit(**fields)
    assert (job["licenses"], job.get("admin_comment")) == (f"watts:{220 * nodes}", None)


def test_an_implausible_answer_counts_as_none_and_is_logged_once(plugin):
    for name, changes in IMPLAUSIBLE.items():
        plugin.answers(300, **changes)
        job = plugin.submit()
        assert (job["licenses"], job.get("admin_comment")) == ("watts:220", None), name
    assert len(plugin.logged()) == 1


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("matlab:2", "matlab:2,watts:300"),
        ("watts:1;matlab,watts=4,watts", "matlab,watts:300"),
        ("watts2:5,kilowatts", "watts2:5,kilowatts,watts:300"),
        ("rack(n[1,2]):5", "rack(n[1,2]):5,watts:300"),
        ("a|b", "a|b"),
        ("x" * 1020, "x" * 1020),
    ],
    ids=lambda text: text[:20],
)
def test_the_users_licences_stay(plugin, asked, expected):
    assert plugin.licences(licenses=asked) == expected


def test_only_enforced_partitions_take_the_licence_up_to_the_clamp(plugin):
    plugin.set_policy(licence="pw@site", limit_w=250)
    assert [plugin.licences(partition=name) for name in (None, "other,main", "other")] == [*["pw@site:250"] * 2, None]
    assert plugin.licences(partition="other", licenses="pw@site:250,matlab") == "matlab"
    plugin.set_policy(limit_w=0)
    assert plugin.licences(licenses="watts:7") == "watts:7"


def test_domains(plugin):
    plugin.set_policy(*DOMAINS)
    assert plugin.licences(licenses="b:1,a:1") == "watts:300,a:300"
    assert plugin.licences(partition="main,other") == "watts:300,a:300,b:100"
    assert plugin.licences(partition="other") is None
    job = {"licenses": "watts:300,a:300"}
    assert plugin.modify(job, licenses="watts:300") == "watts:300,a:300"
    assert plugin.modify({**job, "job_state": 1}, licenses="watts:300") == "watts:300,a:300"
    assert plugin.modify(job, partition="main,other") == "watts:300,a:300,b:100"


def test_heterogeneous_components_share_the_clamp_or_leave_it_to_the_leader(plugin):
    plugin.answers(600)
    for _ in range(2):
        assert plugin.licences(het_job_offset=0) == "watts:600"
        assert plugin.licences(het_job_offset=0, uid=7) == plugin.licences() == "watts:600"
        assert [plugin.licences(het_job_offset=offset) for offset in (1, 2)] == ["watts:400", None]
    plugin.set_policy(het_components=0)
    assert [plugin.licences(het_job_offset=offset) for offset in (0, 1)] == ["watts:600", None]
    assert plugin.modify({"het_job_offset": 1}, min_nodes=2) is None


def test_the_note_joins_what_is_there(plugin):
    assert plugin.submit(admin_comment="100% site hpcpower[id=old]")["admin_comment"] == f"100% site {NOTE}"
    plugin.set_policy(field="comment")
    job = plugin.submit(comment="mine")
    assert (job["comment"], job.get("admin_comment")) == (f"mine {NOTE}", None)
    assert plugin.submit(comment="x" * 1000)["comment"] == "x" * 1000
    plugin.modify(job, comment="new hpcpower[id=forged]")
    assert plugin.update["comment"] == f"new {NOTE}"
    plugin.answers(None)
    assert plugin.submit(comment="mine hpcpower[id=old]")["comment"] == "mine"


def test_a_preference_is_set_only_where_the_user_left_the_choice(plugin):
    plugin.answers(300, prefer="cool")
    assert plugin.submit()["prefer"] == plugin.submit(tres_per_node="gres:gpu:2")["prefer"] == "cool"
    assert plugin.submit(prefer="mine")["prefer"] == "mine"
    for key in ("features", "req_nodes", "exc_nodes", "reservation", "tres_per_node"):
        assert "prefer" not in plugin.submit(**{key: "gres:gpu:a100:1" if key == "tres_per_node" else "x"})
    plugin.answers(300, prefer="a&[b")
    assert "prefer" not in plugin.submit()


def test_only_a_trusted_users_holder_is_left_alone(plugin):
    job = plugin.submit(uid=64030, name="hpcpower-holder", licenses="watts:9")
    assert (job["licenses"], job.get("admin_comment"), plugin.asked) == ("watts:9", None, None)
    assert plugin.licences(name="hpcpower-holder", licenses="watts:9") == plugin.licences(uid=0) == "watts:300"
    assert plugin.modify({"licenses": "watts:300"}, uid=0, licenses="", min_nodes=3) == ""
    assert plugin.asked is None


@pytest.mark.parametrize(
    ("job", "update", "expected"),
    [
        ({}, {"name": "new", "time_limit": 5}, None),
        ({}, {"licenses": ""}, "watts:200"),
        ({}, {"licenses": "watts:1,ansys"}, "ansys,watts:200"),
        ({}, {"licenses": "watts:1000"}, "watts:200"),
        ({}, {"licenses": "a|b"}, DENIED),
        ({}, {"min_nodes": 2}, "matlab,watts:300"),
        ({}, {"tres_per_node": "gres:gpu:2"}, "matlab,watts:300"),
        ({}, {"partition": "other"}, None),
        ({}, {"partition": "other", "licenses": ""}, "watts:200"),
        ({"job_state": 0x8000}, {"licenses": ""}, "watts:200"),
        ({"licenses": "watts:900"}, {"min_nodes": 1}, None),
        ({"licenses": None, "partition": "other"}, {"partition": "main"}, "watts:300"),
        ({"licenses": None, "partition": "other"}, {"licenses": "watts:5,a"}, "a"),
        ({"licenses": "a|b"}, {"min_nodes": 2}, None),
        ({"licenses": "a|b"}, {"licenses": "a"}, "a,watts:300"),
        ({"job_state": 1}, {"licenses": ""}, DENIED),
        ({"job_state": 1}, {"licenses": "matlab"}, "matlab,watts:200"),
        ({"job_state": 1}, {"min_nodes": 1}, None),
        ({"job_state": 1, "licenses": "watts:200"}, {"licenses": ""}, "watts:200"),
        ({"job_state": 1, "licenses": "matlab"}, {"licenses": ""}, ""),
    ],
)
def test_updates_by_the_owner(plugin, job, update, expected):
    assert plugin.modify({"licenses": "matlab,watts:200", **job}, **update) == expected
    assert not plugin.logged()


@pytest.mark.parametrize(
    "damaged",
    [
        "",
        "\0\xff",
        policy(version=2),
        policy(limit_w="-5"),
        policy(limit_w="1e99"),
        policy(licence="a,b"),
        policy(field="name"),
        policy(trusted_uids="root"),
        policy("main enforce=yes node_w=1"),
        policy("main enforce=1 node_w=1 domains=a"),
        policy()[:-30],
    ],
    ids=range(11),
)
def test_a_damaged_policy_keeps_the_last_good_one(plugin, damaged):
    plugin.set_policy(limit_w=123)
    assert plugin.licences() == "watts:123"
    plugin.policy_path.write_text(damaged)
    assert plugin.licences() == "watts:123"
    assert "ignoring damaged" in plugin.logged()[0]


def test_the_policy_may_be_missing_or_newer(plugin):
    plugin.policy_path.write_text("# remark\n\n" + policy("main enforce=1 node_w=9.5 x=y", new=1).replace("\n", "\r\n"))
    assert plugin.licences() == "watts:300"
    plugin.policy_path.unlink()
    job = plugin.submit()
    assert (job.get("licenses"), job["admin_comment"], plugin.logged()) == (None, NOTE, [])
    plugin.policy_path.mkdir()
    assert plugin.submit()["admin_comment"] == NOTE


def test_the_site_runs_first_and_once(plugin):
    plugin.lua("""calls = 0
        function slurm_job_submit(job)
            calls = calls + 1
            job.partition = job.name == "route" and "other" or nil
            if job.name == "crash" then error("site bug") end
            return job.name == "reject" and 2050 or nil
        end
        function slurm_job_modify() return 2051 end""")
    plugin.chain()
    plugin.chain()
    assert plugin.licences(name="route") is None
    assert plugin.licences(name="crash") == "watts:300"
    assert "site bug" in plugin.logged()[0]
    assert "licenses" not in plugin.submit(name="reject")
    assert (plugin.code, plugin.asked, plugin.lua("return calls")) == (2050, None, [3])
    assert plugin.modify({}, uid=0) == 2051


def test_errors_accept_the_job_but_release_no_licence(plugin):
    plugin.lua("package.loadlib = nil slurm.log_error = error")
    assert plugin.licences() == "watts:220"
    assert plugin.licences(tres_per_node={}) is None
    assert plugin.modify({"job_state": None, "licenses": "watts:5"}, licenses="") == DENIED


def test_wrong_settings_and_missing_parts_are_logged(plugin, tmp_path):
    plugin.lua("dofile($).chain{policy = $, sockett = 'x'}", sources.lua_script(), plugin.policy_path)
    assert plugin.licences() == "watts:300"
    assert not plugin.lua("return pcall(dofile, $)", shutil.copy(sources.lua_script(), tmp_path))[0]
    setting, part = plugin.logged()
    assert "sockett" in setting and "policy.lua" in part


def test_the_example_accepts_jobs_without_hpcpower(plugin):
    plugin.lua("local real = dofile dofile = error real($)", sources.lua_script().with_name("job_submit.lua"))
    assert (plugin.licences(), plugin.modify({})) == (None, None)


WORDS = st.lists(st.sampled_from([*":=,;[]-%(+", "watts", "gpu", "gres", "main", "0", "7", "9" * 25, "\xff"])).map(
    "".join
)


@settings(
    derandomize=True, deadline=None, max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(WORDS, WORDS, WORDS, st.integers(0, 2**32 - 1))
def test_any_request_holds_the_licence_once_and_within_the_clamp(plugin, licences, tres, hosts, size):
    plugin.answers(None)
    fields = {"licenses": licences, "tres_per_job": tres, "req_nodes": hosts, "num_tasks": size}
    for result in (plugin.licences(**fields), plugin.modify({"licenses": "watts:220"}, **fields)):
        (ours,) = [entry for entry in result.split(",") if entry.replace("=", ":").split(":")[0] == "watts"]
        assert 220 <= int(ours.removeprefix("watts:")) <= 880


def test_a_hierarchical_resource_gets_the_watts_of_one_node_but_never_more_than_its_layers_could_hold(plugin):
    plugin.set_policy(layers="500:2,900:4")
    assert plugin.licences(licenses="watts_per_node:1") == "watts:300,watts_per_node:300"
    plugin.answers(1000)
    counts = [plugin.licences(min_nodes=nodes).rpartition(":")[2] for nodes in (1, 2, 4)]
    assert counts == ["362", "250", "225"]
    assert plugin.licences(het_job_offset=0) == "watts:1000"
    assert plugin.licences(partition="other") is None
    plugin.answers(None)
    assert plugin.licences() == "watts:220,watts_per_node:220"


def test_an_owner_cannot_make_slurm_forget_a_waiting_jobs_hierarchical_resource(plugin):
    plugin.set_policy(layers="500:2")
    job = {"licenses": "watts:300,watts_per_node:300"}
    assert plugin.modify(job, licenses="") == job["licenses"]
    assert plugin.modify(job, licenses="matlab") == plugin.modify(job, min_nodes=2) == DENIED
