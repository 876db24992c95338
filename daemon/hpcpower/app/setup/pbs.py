"""Setting PBS up for hpcpower, and undoing that."""

import json
import os
import re
import signal
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from hpcpower.app.config import Config
from hpcpower.app.setup.daemon import Wishes, existing_config, plan_daemon
from hpcpower.app.setup.job_submit import Places
from hpcpower.app.setup.lines import insert_lines, remove_lines
from hpcpower.app.setup.plan import Action, Plan, read_text
from hpcpower.app.setup.release import plan_enable, plan_release
from hpcpower.app.setup.slurm_conf import MARK
from hpcpower.domain.errors import InputError, UnavailableError
from hpcpower.sandbox.sources import pbs_hooks
from hpcpower.schedulers.commands import CommandRunner, RefusedError
from hpcpower.schedulers.pbs.text import DEFAULT_CONF, read_conf
from hpcpower.store.folder import StateFolder

SERVER_HOOK, NODE_HOOK = "hpcpower", "hpcpower_node"
_LISTED = re.compile(r'^[ \t]*resources:[ \t]*"([^"\n]*)"', re.MULTILINE)
_MARKED = re.compile(rf"^{MARK} resources=(\S+)", re.MULTILINE)


class Hook(NamedTuple):
    name: str
    script: Path
    events: str
    options: str
    settings: Mapping[str, str] = {}


class Server:
    """The running pbs_server, and where its files are."""

    def __init__(self, config: Config) -> None:
        self.conf_path = config.scheduler.pbs_conf or Path(os.environ.get("PBS_CONF_FILE") or DEFAULT_CONF)
        conf = read_conf(self.conf_path)
        self.home, self._qmgr = Path(conf["PBS_HOME"]), f"{conf['PBS_EXEC']}/bin/qmgr"
        self.sched_config = self.home / "sched_priv" / "sched_config"
        self._run = CommandRunner({**os.environ, "PBS_CONF_FILE": str(self.conf_path)}, config.scheduler.timeout_s)
        [(self.host, self.settings)] = self.listed("server").items()

    def qmgr(self, *commands: str) -> None:
        for command in commands:
            self._run([self._qmgr, "-c", command])

    def listed(self, kind: str) -> dict[str, dict[str, str]]:
        # qmgr goes on with a long value on a line that starts with a tab.
        text = self._run([self._qmgr, "-c", f"list {kind}"]).replace("\n\t", "")
        found = re.findall(rf"^{kind} (\S+)\n((?: +.*\n)*)", text, re.MULTILINE | re.IGNORECASE)
        return {name: dict(re.findall(r"^ +(\S+) = (.*)", body, re.MULTILINE)) for name, body in found}

    def hook_file(self, name: str, suffix: str) -> str | None:
        return read_text(self.home / "server_priv" / "hooks" / f"{name}.{suffix}")

    def hook_settings(self, name: str) -> dict[str, object]:
        try:
            return dict(json.loads(self.hook_file(name, "CF") or "{}"))
        except (ValueError, TypeError) as error:
            raise InputError(f"the configuration of the hook {name} is not a JSON object; import it again") from error

    def reread_sched_config(self) -> None:
        lock = self.home / "sched_priv" / "sched.lock"
        try:
            process = psutil.Process(int((read_text(lock) or "").partition("\n")[0]))
            if process.name().startswith("pbs_sched"):
                process.send_signal(signal.SIGHUP)
                return
        except (ValueError, psutil.Error):
            pass
        raise UnavailableError(f"the pbs_sched of {lock} is not running on this host; start it")


def hooks_for(server: Server, config: Config) -> tuple[Hook, Hook]:
    # postqueuejob, from 23.06, knows the queue that a job was routed to, but PBS drops its changes to an array.
    version = [int(part) for part in re.findall(r"\d+", server.settings.get("pbs_version", ""))]
    queued = "queuejob,postqueuejob" if version >= [23, 6] else "queuejob"
    paths = {"socket": config.submit_socket, "policy": StateFolder(config.state_dir).policy}
    moved = {key: str(path) for key, path in paths.items() if path != getattr(Places(), key)}
    return (
        # The highest order: the site's own hooks run first.
        Hook(SERVER_HOOK, pbs_hooks() / "server_hook.py", f"{queued},modifyjob,runjob", "order=1000", moved),
        Hook(NODE_HOOK, pbs_hooks() / "node_hook.py", "execjob_begin,execjob_end,exechost_periodic", "freq=30"),
    )


def plan_install(wishes: Wishes) -> Plan:
    config, plan = existing_config(wishes.config_path), Plan()
    server = Server(config)
    resources, present = server.listed("resource"), server.listed("hook")
    if SERVER_HOOK not in present:
        plan_enable(plan, config)
    scheduler = {"kind": "pbs"} | ({} if server.conf_path == DEFAULT_CONF else {"pbs_conf": str(server.conf_path)})
    plan_daemon(plan, wishes, {"scheduler": scheduler}, [server.host])
    for name, kind in _resources(config).items():
        if name not in resources:
            create = f"create resource {name} {kind}"
            plan.steps.append(Action(f"qmgr: {create}", partial(server.qmgr, create), partial(_delete, server, name)))
        elif name in config.budget.licences and not {"q", "r"} <= set(resources[name].get("flag", "")):
            raise InputError(f"PBS has the site's own resource {name}, without flag=qr; choose another budget.licence")
    _plan_sched_config(plan, server, with_resources(_sched_config(server), config.budget.licences))
    server_hook, node_hook = hooks_for(server, config)
    _plan_hook(plan, server, server_hook, present.get(SERVER_HOOK))
    if wishes.listen or config.network.listen or NODE_HOOK in present:
        _plan_hook(plan, server, node_hook, present.get(NODE_HOOK))
    return plan


def plan_undo(config_path: Path) -> Plan:
    config, plan = existing_config(config_path), Plan()
    server = Server(config)
    if config.scheduler.kind != "pbs":
        raise InputError(f'{config_path} does not have scheduler.kind = "pbs", so there is nothing to undo')
    plan_release(plan, config, config_path)
    for name in sorted(server.listed("hook").keys() & {SERVER_HOOK, NODE_HOOK}):
        plan.steps.append(Action(f"qmgr: delete hook {name}", partial(server.qmgr, f"delete hook {name}")))
    text = _sched_config(server)
    _plan_sched_config(plan, server, without_resources(text))

    def delete(name: str) -> None:
        try:
            _delete(server, name)
        except RefusedError:
            plan.notes.append(f"Jobs still name {name}. Once they have gone, run: qmgr -c 'delete resource {name}'")

    present, listed_by_us = server.listed("resource"), _MARKED.findall(text)
    for name in _resources(config):
        if name in present and (name in listed_by_us or name not in config.budget.licences):
            plan.steps.append(Action(f"qmgr: delete resource {name}, unless a job names it", partial(delete, name)))
    return plan


def with_resources(sched_config: str, names: Sequence[str]) -> str:
    for name in names:
        if not (lines := list(_LISTED.finditer(sched_config))):
            raise InputError('sched_config has no line such as resources: "ncpus, mem"; add one')
        if name not in re.findall(r"[\w-]+", lines[-1][1]):
            sched_config = f"{sched_config[: lines[-1].end(1)]}, {name}{sched_config[lines[-1].end(1) :]}"
            sched_config = insert_lines(sched_config, len(sched_config), [f"{MARK} resources={name}"])
    return sched_config


def without_resources(sched_config: str) -> str:
    while mark := _MARKED.search(sched_config):
        sched_config = remove_lines(sched_config, *mark.span())
        for line in list(_LISTED.finditer(sched_config))[-1:]:
            kept = ",".join(item for item in line[1].split(",") if item.strip() != mark[1])
            sched_config = sched_config[: line.start(1)] + kept + sched_config[line.end(1) :]
    return sched_config


def _resources(config: Config) -> dict[str, str]:
    shipped = dict(re.findall(r"^create resource (\S+) (\S+)", (pbs_hooks() / "resources.qmgr").read_text(), re.M))
    return dict.fromkeys(config.budget.licences, shipped.pop("watts")) | shipped


def _delete(server: Server, resource: str) -> None:
    server.qmgr(f"delete resource {resource}")


def _sched_config(server: Server) -> str:
    if (text := read_text(server.sched_config)) is None:
        raise InputError(f"{server.sched_config} is missing; run this on the host of pbs_server")
    return text


def _plan_sched_config(plan: Plan, server: Server, text: str) -> None:
    if plan.edit("Change the resources that the scheduler counts", server.sched_config, text):
        plan.steps.append(Action("Have pbs_sched read it", server.reread_sched_config, server.reread_sched_config))


def _plan_hook(plan: Plan, server: Server, hook: Hook, present: Mapping[str, str] | None) -> None:
    """One that is there keeps its events and the site's further settings, and gets this version's script."""
    name, old = hook.name, server.hook_settings(hook.name)
    settings = {**old, **hook.settings}
    current = server.hook_file(name, "PY") == hook.script.read_text() and settings == old
    if present and current and present.get("enabled") == "true":
        return

    def install() -> None:
        if not present:
            server.qmgr(f'create hook {name} enabled=false,event="{hook.events}",{hook.options}')
        server.qmgr(f"import hook {name} application/x-python default {hook.script}")
        if settings != old:
            with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
                json.dump(settings, file)
                file.flush()
                server.qmgr(f"import hook {name} application/x-config default {file.name}")
        server.qmgr(f"set hook {name} enabled=true")

    summary = f"Update and enable the hook {name}" if present else f"Create the hook {name}, for {hook.events}"
    revert = None if present else partial(server.qmgr, f"delete hook {name}")
    plan.steps.append(Action(f"{summary}, from {hook.script}", install, revert))
