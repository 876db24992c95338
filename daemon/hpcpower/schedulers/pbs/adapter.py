"""PBS as a Scheduler. A licence is a consumable resource of the server, and withholding lowers the server's total."""

import dataclasses
import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hpcpower.domain.budget import MAX_BUDGET_W, Drain
from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.job import JobState
from hpcpower.domain.queue import Accounted, Holder, JobChange, Queue
from hpcpower.domain.site import Site, Survey
from hpcpower.formats.pbs_log import NOTE_RESOURCE
from hpcpower.schedulers.commands import Runner, in_batches
from hpcpower.schedulers.pbs.accounting import LogFollower
from hpcpower.schedulers.pbs.queue import QueueReader
from hpcpower.schedulers.pbs.site import survey_of
from hpcpower.schedulers.pbs.text import fields, is_reservation, records

TOTAL_W = MAX_BUDGET_W  # PBS has no standing total: what is not withheld of this is available
EXPRESS_PRIORITY = 150  # the default of preempt_queue_prio


class Pbs:
    """`publish_room` takes the text that the hook's runjob event reads, which is good for `room_lasts_s`."""

    def __init__(
        self,
        run: Runner,
        *,
        home: Path,
        licences: Sequence[str],
        own_uid: int,
        publish_room: Callable[[str], None],
        room_lasts_s: float,
    ) -> None:
        self._run, self._home, self._licences, self._own_uid = run, home, licences, own_uid
        self._publish_room, self._room_lasts_s = publish_room, room_lasts_s
        self._queue = QueueReader(run, licences)
        self._accounting = LogFollower(home / "server_priv" / "accounting")
        self._queues: Mapping[str, Mapping[str, str]] = {}
        self._drains: dict[str, Sequence[Drain]] = {}
        self._seen_s = 0.0
        self._assigned_w: dict[str, int] = {}
        # What could let a waiting job start: as last seen, and when a scheduling cycle was last asked for.
        self._prospects: int | None = None
        self._cycled_for: object = None

    def _server(self) -> tuple[str, dict[str, str]]:
        for name, cells in records(self._run, ["qstat", "-B", "-f"], "Server: "):
            return name, fields(cells)
        raise UnavailableError("qstat -B shows no server")

    def _read_queues(self) -> None:
        self._queues = {name: fields(cells) for name, cells in records(self._run, ["qstat", "-Q", "-f"], "Queue: ")}

    def survey(self) -> Survey:
        self._read_queues()
        vnodes = {name: fields(cells) for name, cells in records(self._run, ["pbsnodes", "-a", "-v"], "Name=")}
        site, nodes = survey_of(*self._server(), self._queues, vnodes)
        return Survey(dataclasses.replace(site, admin_uids=frozenset({0, self._own_uid})), nodes)

    def totals(self) -> dict[str, int]:
        """The server counts a resource that sched_config does not list, but nothing enforces it."""
        listed = self._run(["qmgr", "-c", "list resource"])
        counted = re.findall(r"^Resource (\S+)\s+type = long\s+flag = \w*q", listed, re.MULTILINE)
        try:
            config = (self._home / "sched_priv" / "sched_config").read_text(errors="replace")
            enforced = re.findall(r"[\w-]+", " ".join(re.findall(r"^\s*resources:([^#\n]*)", config, re.MULTILINE)))
        except OSError:
            enforced = counted
        return {name: TOTAL_W for name in self._licences if name in counted and name in enforced}

    def queue(self, site: Site) -> Queue:
        # The server first: a job that ends before the list is read then still counts, and frees nothing yet.
        seen_s, (_, server) = time.time(), self._server()
        self._read_queues()
        funded = [
            name
            for name, queue in self._queues.items()
            if is_reservation(name) and f"resources_available.{self._licences[0]}" in queue
        ]
        jobs = self._queue.read(site, funded)
        self._seen_s, self._assigned_w = seen_s, self._amounts(server, "resources_assigned")
        waiting = any(queued.job.state is JobState.PENDING and queued.eligible for queued in jobs)
        self._prospects = hash(tuple((q.job.key, q.fixed, *q.licences.values()) for q in jobs)) if waiting else None
        return Queue(jobs, _holders(self._amounts(server, "resources_available")))

    def _amounts(self, server: Mapping[str, str], attribute: str) -> dict[str, int]:
        return {name: int(text) for name in self._licences if (text := server.get(f"{attribute}.{name}"))}

    def finished(self, since_s: int, until_s: int) -> list[Accounted]:
        return self._accounting.read(since_s, until_s)

    def change(self, changes: Sequence[JobChange]) -> list[str]:
        """A job that has started takes no change, not even to its note. qalter cannot unset, so 0 stands for none."""
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for queued, licences, note in changes:
            amounts = {} if licences is None else dict.fromkeys(queued.licences, 0) | dict(licences)
            settings = [f"{name}={watts}" for name, watts in amounts.items()]
            settings += [] if note is None else [f'{NOTE_RESOURCE}="{note}"']
            if settings and not queued.fixed:
                groups["qalter", "-l", ",".join(settings)].append(queued.address)
        return in_batches(self._run, groups, lambda command, addresses: [*command, *addresses])

    def withhold(self, site: Site, holders: Sequence[Holder], licences: Mapping[str, int]) -> list[Holder]:
        available_w = {name: TOTAL_W - watts for name, watts in licences.items()}
        free_w = {name: watts - self._assigned_w.get(name, 0) for name, watts in available_w.items()}
        held = holders[0].licences if holders else {}
        if licences or held:
            self._publish_room(self._room(free_w))
        commands = [f"unset server resources_available.{name}" for name in held if name not in licences]
        commands += [
            f"set server resources_available.{name}={watts}"
            for name, watts in available_w.items()
            if held.get(name) != licences[name]
        ]
        for command in commands:
            self._run(["qmgr", "-c", command])
        outlook = (self._prospects, free_w, dict(self._drains))
        if self._prospects is not None and (licences or held) and outlook != self._cycled_for:
            self._start_cycle()
            self._cycled_for = outlook
        return _holders(available_w)

    def _room(self, free_w: Mapping[str, int]) -> str:
        # A reservation's jobs have been promised their start, and preemption needs the watts of its victims at once.
        exempt = [
            name
            for name, queue in self._queues.items()
            if is_reservation(name) or int(queue.get("Priority", 0)) >= EXPRESS_PRIORITY
        ]
        times = {"seen_s": self._seen_s, "until_s": self._seen_s + self._room_lasts_s}
        return json.dumps({**times, "free_w": free_w, "drains": self._drains, "exempt": exempt})

    def _start_cycle(self) -> None:
        """A new total starts none by itself. The one command that does would also undo `scheduling=false`."""
        if self._server()[1].get("scheduling") == "True":
            self._run(["qmgr", "-c", "set server scheduling=true"])

    def drain(self, licence: str, drains: Sequence[Drain], /) -> None:
        """PBS reserves nothing without nodes, so the hook keeps to these, from the next call of `withhold`."""
        self._drains[licence] = drains


def _holders(available_w: Mapping[str, int]) -> list[Holder]:
    withheld = {name: TOTAL_W - watts for name, watts in available_w.items()}
    return [Holder("server", True, withheld)] if withheld else []
