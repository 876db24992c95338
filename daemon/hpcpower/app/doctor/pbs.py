"""Checks of PBS's side."""

import functools
import os
import pwd
from collections.abc import Iterator, Mapping

from hpcpower.app.config import Config
from hpcpower.app.doctor import budget, daemon
from hpcpower.app.doctor.findings import Check, Facts, Finding, fault, ok, skipped, warning
from hpcpower.app.setup.job_submit import Places
from hpcpower.app.setup.pbs import NODE_HOOK, SERVER_HOOK, Hook, Server, hooks_for
from hpcpower.formats.pbs_log import NOTE_RESOURCE
from hpcpower.store.folder import StateFolder

SETUP = "hpcpowerctl setup pbs --apply"
# Either of a pair will do.
_ALIKE = {"execjob_epilogue": "exechost_periodic"}


class PbsChecks:
    def __init__(self, config: Config) -> None:
        self._config = config

    def by_name(self) -> Mapping[str, Check]:
        return {
            "plugin": self._server_hook,
            "sockets": lambda facts: daemon.submit_socket(facts, pwd.getpwuid(0)),
            "licence": budget.licences,
            "node hook": self._node_hook,
            "accounting": self._accounting,
        }

    @functools.cached_property
    def _server(self) -> Server:
        return Server(self._config)

    def _server_hook(self, _facts: Facts) -> Iterator[Finding]:
        server, config = self._server, self._config
        found = list(self._faults(hooks_for(server, config)[0]))
        if NOTE_RESOURCE not in server.listed("resource"):
            found.append(fault(f"there is no resource {NOTE_RESOURCE}", SETUP))
        if server.hook_file(SERVER_HOOK, "PY") is not None:
            given = server.hook_settings(SERVER_HOOK)
            for key, path in {"socket": config.submit_socket, "policy": StateFolder(config.state_dir).policy}.items():
                if (theirs := given.get(key, str(getattr(Places(), key)))) != str(path):
                    found.append(fault(f"the hook's {key} is {theirs}, but the daemon's is {path}", SETUP))
        yield from found or [ok(f"the hook {SERVER_HOOK} is enabled")]

    def _node_hook(self, facts: Facts) -> Iterator[Finding]:
        if any(node["heard_s"] is not None for node in facts.nodes):
            found = list(self._faults(hooks_for(self._server, self._config)[1]))
            yield from found or [ok(f"the hook {NODE_HOOK} is enabled")]
        else:
            yield skipped("only collectors need it")

    def _faults(self, hook: Hook) -> Iterator[Finding]:
        if (present := self._server.listed("hook").get(hook.name)) is None:
            yield fault(f"there is no hook {hook.name}", SETUP)
            return
        if present.get("enabled") != "true":
            yield fault(f"the hook {hook.name} is disabled", SETUP)
        events = {_ALIKE.get(event, event) for event in present.get("event", "").strip('"').split(",")}
        for event in hook.events.split(","):
            if _ALIKE.get(event, event) not in events:
                yield fault(f"the hook {hook.name} lacks {event}", f"qmgr -c 'set hook {hook.name} event += {event}'")
        if self._server.hook_file(hook.name, "PY") != hook.script.read_text():
            yield warning(f"the hook {hook.name} is not this version's", SETUP)

    def _accounting(self, _facts: Facts) -> Iterator[Finding]:
        folder = self._server.home / "server_priv" / "accounting"
        if os.access(folder, os.R_OK | os.X_OK):
            yield ok(f"{folder} can be read")
        else:
            yield fault(f"{folder} cannot be read", "run the daemon, and this, as root on the host of pbs_server")
