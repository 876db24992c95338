"""Setup's edits to the site's own files, and that undoing them restores every byte."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.app.setup import job_submit
from hpcpower.app.setup.job_submit import Places
from hpcpower.app.setup.plan import Action, Plan, apply
from hpcpower.app.setup.slurm_conf import SlurmConf
from hpcpower.domain.errors import InputError, UnavailableError
from support.services import require


def conf_of(folder, text):
    (folder / "slurm.conf").write_bytes(text.encode(errors="surrogateescape"))
    return SlurmConf(folder / "slurm.conf", "tiny")


def add_all(conf):
    conf.put_item("Licenses", "watts:900")
    conf.put_item("SchedulerParameters", "bf_licenses")
    conf.add_partition("holder", "Nodes=h1")


def undo(conf):
    for key, name in conf.added():
        conf.take_out(key, name)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Licenses=a:1\n", "Licenses=a:1,watts:900\n"),
        ("  licenses = a:1  # seats\n", "  licenses = a:1,watts:900  # seats\n"),
        ('Licenses="a:1"\r\n', 'Licenses="a:1,watts:900"\r\n'),
        ("Licenses=a:1,\\\nb:2\n", "Licenses=a:1,\\\nb:2,watts:900\n"),
        ("Licenses=a:1 KillWait=5\n", "Licenses=a:1,watts:900 KillWait=5\n"),
        ("Licenses=a:1\nLicenses=b:1\n", "Licenses=a:1\nLicenses=b:1,watts:900\n"),
        ("Licenses=kilowatts:1\n", "Licenses=kilowatts:1,watts:900\n"),
        ("#Licenses=a:1\n", "#Licenses=a:1\n# hpcpower setup added Licenses=watts\nLicenses=watts:900\n"),
    ],
)
def test_a_licence_joins_the_list_that_slurm_reads(tmp_path, before, after):
    conf = conf_of(tmp_path, before)
    conf.put_item("Licenses", "watts:900")
    assert conf.texts[conf.path].startswith(after)
    assert conf.item("Licenses", "watts") == "watts:900"


LINES = st.sampled_from(
    [
        *("", "# caf\udce9", "#Licenses=watts:1", "ClusterName=tiny", "Licenses=a:1", 'LICENSES = "a;b" # x'),
        *('Licenses=""', "SchedulerParameters=defer,\\\nbf_continue", "KillWait=1 SchedulerParameters=defer"),
        "PartitionName=main Nodes=ALL \\\n  Default=YES",
    ]
)


@settings(derandomize=True, deadline=None)
@given(st.lists(LINES, max_size=6), st.sampled_from(["\n", "\r\n"]))
def test_undoing_restores_every_byte(tmp_path_factory, lines, newline):
    text = "\n".join(lines).replace("\n", newline)
    conf = conf_of(tmp_path_factory.getbasetemp(), text)
    add_all(conf)
    assert conf.item("SchedulerParameters", "bf_licenses")
    assert conf.has_partition("holder")
    undo(conf)
    assert conf.texts[conf.path] == text


def test_undoing_keeps_what_the_site_changed_since(tmp_path):
    conf = conf_of(tmp_path, "ClusterName=tiny\n")
    add_all(conf)
    edited = conf.texts[conf.path].replace("watts:900", "watts:5,ansys:3").replace("h1", "h1 \\\n Hidden=YES")
    conf = conf_of(tmp_path, edited + "KillWait=9\n")
    undo(conf)
    assert conf.texts[conf.path] == "ClusterName=tiny\nLicenses=ansys:3\nKillWait=9\n"


def test_included_files_are_edited_in_place(tmp_path):
    (tmp_path / "tiny.conf").write_text("Licenses=b:1\n")
    conf = conf_of(tmp_path, "Licenses=a:1\ninclude %c.conf\n")
    conf.put_item("Licenses", "watts:900")
    assert conf.texts[tmp_path / "tiny.conf"] == "Licenses=b:1,watts:900\n"
    with pytest.raises(InputError, match="includes itself"):
        conf_of(tmp_path, "Include slurm.conf\n")


HOOK = 'function slurm_job_submit() if x then return "end" end for _ = 1, 2 do end return 0 end\n'


@pytest.mark.parametrize(
    "script",
    [
        HOOK,
        HOOK.rstrip(),
        f"#!/usr/bin/env lua if\n{HOOK}  return 0 -- done\n".replace("\n", "\r\n"),
        f"{HOOK}--[==[ end\nreturn ]==]\nlocal s = [[\nreturn do]] .. 'if\\''\nreturn\n  0;",
        f"{HOOK}-- hpcpower.chain()\nrepeat until true\nreturn 0\n",
    ],
)
def test_the_chain_runs_after_the_sites_functions(tmp_path, script):
    require("lua5.1")
    ours = tmp_path / "hpcpower.lua"
    ours.write_text("return {chain = function(given) print(type(slurm_job_submit), given.socket) end}")
    places = Places(script=ours, socket=Path("/tmp/a b/é.sock"))
    chained = job_submit.chain(script, places, Path("job_submit.lua"))
    (tmp_path / "job_submit.lua").write_bytes(chained.encode())
    assert subprocess.check_output(["lua5.1", tmp_path / "job_submit.lua"], text=True) == "function\t/tmp/a b/é.sock\n"
    assert job_submit.chained_places(chained) == places
    assert job_submit.chain(chained, places, Path()) == chained
    assert job_submit.unchain(chained) == script


@pytest.mark.parametrize("last", ['return dofile("/etc/rules.lua")', "x = 1 return 0"])
def test_a_script_that_cannot_be_chained_safely_is_refused(last):
    with pytest.raises(InputError, match=r"rules\.lua, line 2"):
        job_submit.chain(f"{HOOK}{last}\n", Places(), Path("rules.lua"))


def test_a_script_chained_by_hand_is_left_alone():
    script = (Path(__file__).parents[2] / "lua/job_submit.lua").read_text()
    assert job_submit.chain(script, Places(socket=Path("/elsewhere")), Path()) == script


def test_edits_keep_links_and_modes_and_are_backed_up(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    plan = Plan()
    plan.edit("Change", link, "new")
    backups = apply(plan, tmp_path / "state")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o640)
    assert (backups / real.relative_to("/")).read_text() == "old"


def test_a_failure_puts_the_files_back_before_reverting(tmp_path):
    def fail():
        raise UnavailableError("no answer")

    old, seen, plan = tmp_path / "old", [], Plan()
    old.write_text("old")
    plan.edit("Change", old, "new")
    plan.edit("Create", tmp_path / "new", "new")
    plan.steps.append(Action("Reload", fail, lambda: seen.append(old.read_text())))
    with pytest.raises(UnavailableError, match="Reload: no answer"):
        apply(plan, tmp_path / "state")
    assert seen == ["old"]
    assert not (tmp_path / "new").exists()
