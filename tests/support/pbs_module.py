"""A stand-in for the `pbs` module, with the habits that hooks were seen to meet in OpenPBS 23.06."""

import json
import sys
import types

from hpcpower.sandbox import sources

EVENTS = {"QUEUEJOB": 1, "MODIFYJOB": 2, "RUNJOB": 16, "POSTQUEUEJOB": 134217728}
EVENTS |= {"EXECJOB_BEGIN": 64, "EXECJOB_EPILOGUE": 256, "EXECJOB_END": 512, "EXECHOST_PERIODIC": 2048}
STATES = {"TRANSIT": 0, "QUEUED": 1, "HELD": 2, "WAITING": 3, "RUNNING": 4}
BUILT_IN = ("select", "place", "nodes", "ncpus", "mem", "walltime", "energy")
OURS = ("watts", "hpcpower_note", "hpcpower_joules", "hpcpower_seconds")
_ATTRIBUTES = (
    "Job_Name euser project Account_Name executable argument_list array_index array_indices_submitted job_state "
    "run_count exec_vnode"
)


class RejectedError(Exception):
    pass


class Wrapped:
    """Not a str: only str() gives its text."""

    def __init__(self, text, **attributes):
        self._text = text
        vars(self).update(attributes)

    def __str__(self):
        return self._text


class Duration(int):
    def __str__(self):
        return f"{self // 3600:02}:{self // 60 % 60:02}:{self % 60:02}"


class Resources:
    """Values show as attributes only once a subscript has loaded them."""

    def __init__(self, defined, given):
        kinds = {"select": Wrapped, "place": Wrapped, "mem": Wrapped, "walltime": Duration}
        vars(self).update(dict.fromkeys(defined))
        self._unloaded = {name: kinds.get(name, lambda same: same)(value) for name, value in given.items()}

    def __getitem__(self, name):
        vars(self).update(vars(self).pop("_unloaded", {}))
        return getattr(self, name)

    def __setitem__(self, name, value):
        if name not in vars(self):
            raise type("UnsetResourceNameError", (Exception,), {})(name)
        vars(self).update(vars(self).pop("_unloaded", {}))
        setattr(self, name, value)


class StandInPbs:
    """Each event runs the hook with fresh globals, as the server does."""

    def __init__(self, script, config_path, monkeypatch, **settings):
        self._code = compile((sources.pbs_hooks() / script).read_text(), script, "exec", optimize=2)
        self.defined, self.logged = [*BUILT_IN, *OURS, "ngpus"], []
        config_path.write_text(json.dumps(settings, default=str))
        self.module = types.SimpleNamespace(
            **EVENTS,
            **{f"JOB_STATE_{name}": number for name, number in STATES.items()},
            QTYPE_ROUTE=2,
            LOG_WARNING=4,
            hook_config_filename=str(config_path),
            logmsg=lambda level, text: self.logged.append(text),
            server=lambda: types.SimpleNamespace(
                default_queue=Wrapped("main"), queues=lambda: [types.SimpleNamespace(name="route", queue_type=2)]
            ),
            get_local_nodename=lambda: "n1",
        )
        monkeypatch.setitem(sys.modules, "pbs", self.module)

    def restart_interpreter(self):
        for name in [name for name in sys.modules if name.startswith("hpcpower_hook_state")]:
            if link := sys.modules.pop(name).link:
                link.close()

    def job(self, queue="", route=False, id="", **fields):
        job = types.SimpleNamespace(id=id, **{name: fields.pop(name, None) for name in _ATTRIBUTES.split()})
        job.queue = queue and Wrapped(queue, queue_type=2 if route else 1)
        job.Job_Name = job.Job_Name and Wrapped(job.Job_Name)
        job.job_state = STATES.get(job.job_state)
        job.Resource_List, job.resources_used = Resources(self.defined, fields), Resources(self.defined, {})
        return job

    def fire(self, kind, job=None, requestor="ada", **more):
        """Like PBS, it takes any exception as a rejection."""

        def reject(reason):
            raise RejectedError(reason)

        event = types.SimpleNamespace(type=EVENTS[kind], job=job, requestor=requestor, reject=reject, **more)
        self.module.event = lambda: event
        exec(self._code, {"__name__": "builtins"})
        return job
