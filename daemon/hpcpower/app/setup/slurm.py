"""Setting Slurm up for hpcpower, and undoing that."""

import grp
import os
import pwd
import re
from collections.abc import Mapping
from pathlib import Path

from hpcpower.app.config import Config
from hpcpower.app.scheduler import scheduler_environment
from hpcpower.app.setup import job_submit
from hpcpower.app.setup.daemon import Sections, Wishes, existing_config, plan_daemon
from hpcpower.app.setup.plan import Action, Plan, read_text
from hpcpower.app.setup.release import plan_enable, plan_release
from hpcpower.app.setup.slurm_conf import PARTITION, SlurmConf
from hpcpower.domain.errors import InputError
from hpcpower.sandbox.sources import shim_sources
from hpcpower.schedulers.commands import CommandRunner
from hpcpower.schedulers.slurm.site import read_settings, read_survey
from hpcpower.schedulers.slurm.text import records
from hpcpower.store.folder import StateFolder

MAX_LICENCES = 2**31 - 1  # one more is fatal to slurmctld
# Each is spelt out, against whatever PartitionName=DEFAULT says.
HOLDER_SETTINGS = "Hidden=YES RootOnly=YES Default=NO MaxTime=UNLIMITED OverSubscribe=NO PreemptMode=OFF State=UP"
_PLUGINS = ("JobSubmitPlugins", "lua")


class Controller:
    """The running slurmctld, and where its files are."""

    def __init__(self, config: Config) -> None:
        self.run = CommandRunner(scheduler_environment(config), config.scheduler.timeout_s)
        self.shown = self.run(["scontrol", "show", "config"])
        self.settings: Mapping[str, str] = read_settings(lambda _argv: self.shown)
        self.conf_path = config.scheduler.slurm_conf or Path(self.settings["SLURM_CONF"])
        self.script_path = self.conf_path.with_name("job_submit.lua")

    def lists(self, key: str, name: str) -> bool:
        return name in re.split(r"[,/]", self.settings.get(key, "").lower())

    @property
    def hosts(self) -> list[str]:
        """Their addresses, where slurm.conf gives any."""
        found = re.findall(r"^SlurmctldHost\[\d+\] += ([^\s(]+)(?:\((\S+)\))?", self.shown, re.MULTILINE)
        return [address or name for name, address in found]

    @property
    def user(self) -> pwd.struct_passwd:
        name = self.settings["SlurmUser"].partition("(")[0]
        try:
            return pwd.getpwnam(name)
        except KeyError as error:
            raise InputError(
                f"this host has no user {name!r}, which is SlurmUser; use the host of slurmctld"
            ) from error

    def partitions(self) -> dict[str, dict[str, str]]:
        shown = records(self.run(["scontrol", "--oneliner", "--all", "show", "partition"]), PARTITION)
        return {row[PARTITION]: row for row in shown}

    def read_conf(self) -> SlurmConf:
        return SlurmConf(self.conf_path, self.settings["ClusterName"])

    def reconfigure(self) -> None:
        self.run(["scontrol", "reconfigure"])
        # A controller that cannot load its new configuration may exit only after it has replied.
        self.run(["scontrol", "show", "config"])


def install_hint(prefix: Path) -> str:
    where = "" if prefix == Path("/usr") else f" PREFIX={prefix}"
    return f"install the hpcpower-slurm package, or run `make -C {shim_sources()} install{where} LUA=VERSION`"


def plan_install(wishes: Wishes, watts: int | None, holder_node: str | None, prefix: Path) -> Plan:
    config, plan = existing_config(wishes.config_path), Plan()
    if config.scheduler.kind != "slurm":
        raise InputError(f"{wishes.config_path} has scheduler.kind = {config.scheduler.kind!r}; change that first")
    controller = Controller(config)
    conf, places = controller.read_conf(), job_submit.places_for(config, prefix)
    script = _site_script(controller, conf)
    if not job_submit.chained_places(script):
        plan_enable(plan, config)
    script = job_submit.chain(script, places, controller.script_path)
    places = job_submit.chained_places(script) or places
    if missing := [path for path in (places.script, places.module) if not path.exists()]:
        raise InputError(f"{missing[0]} is missing; {install_hint(prefix)}")
    if not conf.item(*_PLUGINS):
        conf.put_item(*_PLUGINS)
    _put_licence(plan, conf, config, watts)
    _put_holder(plan, conf, controller, config, holder_node)

    plan_daemon(plan, wishes, _daemon_settings(controller, config), controller.hosts, "scontrol")
    # The script comes first: slurmctld exits if it is told to load one that is not there.
    if plan.edit("Chain hpcpower after the site's own submit rules", controller.script_path, script):
        plan.notes += _backup_note(controller)
    _plan_conf(plan, conf, controller, stale=not controller.lists(*_PLUGINS))
    return plan


def plan_undo(config_path: Path) -> Plan:
    config, plan = existing_config(config_path), Plan()
    controller = Controller(config)
    conf, old = controller.read_conf(), read_text(controller.script_path)
    script = old and job_submit.unchain(old)
    plan_release(plan, config, config_path)
    # A script that we made is the site's own once they have changed it.
    ours = script in (None, job_submit.EMPTY_SCRIPT)
    goes = ours and _PLUGINS in conf.added()
    for key, name in conf.added():
        conf.take_out(key, name, keep=(key, name) == _PLUGINS and not goes)
    if not goes and plan.edit("Unchain hpcpower", controller.script_path, script):
        plan.notes += _backup_note(controller)
    _plan_conf(plan, conf, controller, stale=False)
    if goes and plan.edit("Delete the script, which Slurm no longer loads", controller.script_path, None):
        plan.notes += _backup_note(controller)
    if script and job_submit.chained_places(script):
        plan.notes.append(f"Setup did not add the lines about hpcpower to {controller.script_path}; remove them.")
    if left := [licence for licence in config.budget.licences if conf.item("Licenses", licence)]:
        plan.notes.append(f"Setup did not add the licences {', '.join(left)}; no job holds them, so they can go too.")
    return plan


def _site_script(controller: Controller, conf: SlurmConf) -> str:
    folders = controller.settings.get("PluginDir", "").split(":")
    if not any(Path(folder, "job_submit_lua.so").exists() for folder in folders):
        raise InputError(f"this Slurm has no job_submit_lua.so in {':'.join(folders)}; it must be built with Lua")
    script = read_text(controller.script_path)
    if script is None:
        return job_submit.EMPTY_SCRIPT
    if not conf.item(*_PLUGINS) and job_submit.unchain(script) != job_submit.EMPTY_SCRIPT:
        raise InputError(
            f"Slurm does not use {controller.script_path} now, and setup would put its rules into force; "
            "move it away, or add lua to JobSubmitPlugins first"
        )
    return script


def _put_licence(plan: Plan, conf: SlurmConf, config: Config, watts: int | None) -> None:
    licence = config.budget.licence
    present = conf.item("Licenses", licence)
    if watts is not None and present != f"{licence}:{watts}":
        if not 1 <= watts <= MAX_LICENCES:
            raise InputError(f"Slurm takes a licence total from 1 to {MAX_LICENCES:,}, not {watts:,}")
        if "@" in licence:
            raise InputError(f"{licence} is a remote licence; set its total with sacctmgr, and leave out --watts")
        if present and ("Licenses", licence) not in conf.added():
            raise InputError(f"slurm.conf has the site's own {present}; change it there, or set budget.licence")
        clamp = re.search(r"^limit_w=(\d+)", read_text(StateFolder(config.state_dir).policy) or "", re.MULTILINE)
        if clamp and int(clamp[1]) > watts:
            raise InputError(
                f"a job may now ask for {int(clamp[1]):,} W, which Slurm would reject with a total of {watts:,}; "
                "lower the budget first, with `hpcpowerctl budget set`"
            )
        conf.put_item("Licenses", f"{licence}:{watts}")
    if watts is None and not present and "@" not in licence:
        plan.notes.append("Jobs will only be annotated. To be able to enforce a budget, run this again with --watts.")
    elif not conf.item("SchedulerParameters", "bf_licenses"):
        conf.put_item("SchedulerParameters", "bf_licenses")


def _put_holder(plan: Plan, conf: SlurmConf, controller: Controller, config: Config, node: str | None) -> None:
    name = config.budget.holder_partition
    if node is None:
        if not conf.has_partition(name) and conf.item("Licenses", config.budget.licence):
            plan.notes.append(
                "Under a budget, an idle job holds the watts that others may not have. It will take a CPU in the "
                "default partition, unless --holder-node names a node that runs no compute jobs."
            )
        return
    # An unknown node in a partition is fatal to slurmctld.
    if node not in {
        row["NodeName"] for row in records(controller.run(["scontrol", "-oa", "show", "node"]), "NodeName")
    }:
        raise InputError(f"Slurm has no node {node!r}; add it to slurm.conf, and restart slurmctld and slurmd first")
    partitions = read_survey(controller.run, controller.settings, {}).site.partitions
    if conf.has_partition(name):
        if name in partitions and partitions[name].nodes == {node}:
            return
        if (PARTITION, name) not in conf.added():
            raise InputError(f"slurm.conf has the site's own partition {name}; change it, or budget.holder_partition")
        conf.take_out(PARTITION, name)
    conf.add_partition(name, f"Nodes={node} {HOLDER_SETTINGS}")
    if shared := [other for other, each in partitions.items() if other != name and node in each.nodes]:
        plan.notes.append(f"{node} is also in {', '.join(shared)}, where the holder will keep whole-node jobs off it.")


def _daemon_settings(controller: Controller, config: Config) -> Sections:
    scheduler, sockets, user = {"kind": "slurm"}, {}, controller.user
    if "SLURM_CONF" in os.environ and not config.scheduler.slurm_conf:
        scheduler["slurm_conf"] = str(controller.conf_path)
    if user.pw_uid and not config.sockets.submit_group:
        sockets["submit_group"] = grp.getgrgid(user.pw_gid).gr_name
    return {"scheduler": scheduler, "sockets": sockets}


def _plan_conf(plan: Plan, conf: SlurmConf, controller: Controller, *, stale: bool) -> None:
    changed = [path for path, text in conf.texts.items() if plan.edit("Change Slurm's configuration", path, text)]
    if changed or stale:
        summary = "Run `scontrol reconfigure`, which also resets what `scontrol update` has changed in partitions"
        plan.steps.append(Action(summary, controller.reconfigure, controller.reconfigure))
    if changed:
        plan.notes.append(f"Unless the nodes share or fetch it, copy {', '.join(map(str, changed))} to them.")


def _backup_note(controller: Controller) -> list[str]:
    others = f"Do the same on each controller ({', '.join(controller.hosts)}): slurmctld needs its job_submit.lua."
    return [others] * (len(controller.hosts) > 1)
