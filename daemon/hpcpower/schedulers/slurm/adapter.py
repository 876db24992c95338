"""Slurm as a Scheduler."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import structlog

from hpcpower.domain.budget import Drain
from hpcpower.domain.queue import Accounted, Holder, JobChange, Queue
from hpcpower.domain.site import Site, Survey
from hpcpower.schedulers.commands import RefusedError, Runner, in_batches
from hpcpower.schedulers.slurm import drains, holder
from hpcpower.schedulers.slurm.accounting import AccountingReader
from hpcpower.schedulers.slurm.miscount import Miscount
from hpcpower.schedulers.slurm.queue import QueueReader, Rows, squeue_rows
from hpcpower.schedulers.slurm.site import (
    read_layers,
    read_licence_rows,
    read_qos_preemption,
    read_settings,
    read_survey,
    read_switches,
)
from hpcpower.schedulers.slurm.text import number, write_licences

SETTINGS_AGE_S = 60

log = structlog.get_logger()


class Slurm:
    def __init__(
        self, run: Runner, *, note_field: str, holder_partition: str, own_uid: int, rows: Rows | None = None
    ) -> None:
        self._run = run
        self._note_key = "admincomment" if note_field == "admin_comment" else "comment"
        self._holder_partition = holder_partition
        self._own_uid = own_uid
        self._queue = QueueReader(rows or squeue_rows(run, note_field))
        self._accounting = AccountingReader(run)
        self._settings: Mapping[str, str] = {}
        self._qos_preempts: Mapping[str, frozenset[str]] = {}
        self._switches: Mapping[str, str] = {}
        self._settings_s = -float("inf")
        self._totals: dict[str, int] = {}
        self._used: dict[str, int] = {}
        self._miscount = Miscount()

    def survey(self) -> Survey:
        if time.monotonic() - self._settings_s > SETTINGS_AGE_S:
            self._settings = read_settings(self._run)
            if "preempt/qos" in self._settings.get("PreemptType", ""):
                try:
                    self._qos_preempts = read_qos_preemption(self._run)
                except RefusedError as error:  # slurmdbd is down; the last answer will do
                    log.warning("cannot read QoS preemption", error=str(error))
            self._switches = read_switches(self._run, self._settings)
            self._settings_s = time.monotonic()
        site, nodes = read_survey(self._run, self._settings, self._qos_preempts)
        admin_uids, layers = site.admin_uids | {self._own_uid}, read_layers(self._run, site.version)
        return Survey(dataclasses.replace(site, admin_uids=admin_uids, switches=self._switches, layers=layers), nodes)

    def totals(self) -> dict[str, int]:
        rows = read_licence_rows(self._run)
        self._totals, self._used = (
            {row["LicenseName"]: number(row.get(key, "")) for row in rows} for key in ("Total", "Used")
        )
        return self._totals

    def queue(self, site: Site) -> Queue:
        used, self._used = self._used, {}
        queue = self._queue.read(site)
        self._miscount.observe(used, queue)
        return queue._replace(holders=self._miscount.net(queue.holders))

    def finished(self, since_s: int, until_s: int) -> list[Accounted]:
        return self._accounting.read(since_s, until_s)

    def change(self, changes: Sequence[JobChange]) -> list[str]:
        """Arguments are never split, so users' text stays text."""
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for change in changes:
            groups[self._settings_of(change)].append(change.queued.address)
        return in_batches(
            self._run, groups, lambda settings, batch: ["scontrol", "update", f"jobid={','.join(batch)}", *settings]
        )

    def _settings_of(self, change: JobChange) -> tuple[str, ...]:
        licences = None if change.licences is None else write_licences(change.licences)
        fields = (("licenses", licences), (self._note_key, change.comment))
        return tuple(f"{key}={text}" for key, text in fields if text is not None)

    def withhold(self, site: Site, holders: Sequence[Holder], licences: Mapping[str, int]) -> list[Holder]:
        partition = self._holder_partition if self._holder_partition in site.partitions else site.default_partition
        gross = self._miscount.gross
        holders = [each._replace(licences=gross(each.licences)) for each in holders]
        wanted = {name: min(count, self._totals.get(name, count)) for name, count in gross(licences).items()}
        return self._miscount.net(holder.hold(self._run, partition, holders, wanted))

    def drain(self, licence: str, wanted: Sequence[Drain], /) -> None:
        drains.publish(self._run, licence, wanted)
