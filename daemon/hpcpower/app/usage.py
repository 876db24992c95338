"""Energy, cost and carbon for a period. A job is taken to draw evenly from its start to its end."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from hpcpower.app.caller import Caller
from hpcpower.app.core import Core
from hpcpower.app.tariffs import J_PER_KWH, LAST_TIME_S, Floats, Steps, Tariff, known, tariff_of
from hpcpower.domain.errors import DeniedError, InputError
from hpcpower.domain.job import Scope, clean_text
from hpcpower.domain.tariff import Rate
from hpcpower.store.usage import GROUPS, UsageStore
from hpcpower_proto.v1 import usage_pb2 as pb

UNMEASURED = "unmeasured"
SCOPES = (Scope.NODE, Scope.COMPONENTS, UNMEASURED)
MAX_ROWS = 250_000
MAX_STEPS = 800
STEPS_S = (60, 300, 900, 3600, 6 * 3600, 86400)

# The columns of a table of amounts.
_JOBS, _PARTIAL, _NODE_HOURS, _ENERGY_KWH, _COST, _CARBON_KG = range(6)
_SCOPE_NUMBERS: Mapping[str | None, int] = {None: 2, **{scope: number for number, scope in enumerate(SCOPES)}}


class _Sums:
    """Of one scope. Its memory grows with the rows that will be shown, not with the jobs."""

    def __init__(self, query: pb.UsageQuery, edges_s: Floats) -> None:
        self._by_job, self._limit, self._edges_s = query.by == "job", query.limit, edges_s
        self._places: dict[str, int] = {}
        self.names: list[Sequence[Any]] = []  # by job, the whole run
        self.amounts: Floats = np.zeros((0, 6))
        self.total = np.zeros(6)
        self.rows = 0
        self.until_edges_j = np.zeros(len(edges_s))

    def add(self, runs: list[Sequence[Any]], amounts: Floats) -> None:
        self.total += amounts.sum(axis=0)
        if self._by_job:
            self.rows += len(runs)
            self.names, self.amounts = self.names + runs, np.vstack([self.amounts, amounts])
            if self._limit:
                self.rank()
            return
        places = np.array([self._places.setdefault(run[6], len(self._places)) for run in runs])
        self.names, self.rows = [(name,) for name in self._places], len(self._places)
        summed = np.column_stack([np.bincount(places, column, self.rows) for column in amounts.T]).astype(float)
        summed[: len(self.amounts)] += self.amounts
        self.amounts = summed

    def draw(self, power_w: Floats, from_s: Floats, to_s: Floats) -> None:
        """A start adds a ramp to the energy used so far, and an end takes one away."""
        since_s, size = self._edges_s - self._edges_s[0], len(self._edges_s)
        for times_s, sign in ((from_s, 1), (to_s, -1)):
            at = np.searchsorted(self._edges_s, times_s)
            slope_w = np.bincount(at, power_w, size).cumsum()
            offset_j = np.bincount(at, power_w * (times_s - self._edges_s[0]), size).cumsum()
            self.until_edges_j += sign * (slope_w * since_s - offset_j)

    def rank(self) -> None:
        order = np.lexsort((-self.amounts[:, _NODE_HOURS], -self.amounts[:, _ENERGY_KWH]))[: self._limit or None]
        self.names, self.amounts = [self.names[at] for at in order], self.amounts[order]


def report(core: Core, query: pb.UsageQuery, caller: Caller) -> pb.UsageReport:
    only = _check(query, caller)
    store, tariff = UsageStore(core.store.database), tariff_of(core.config.tariff, query.tariff)
    length_s = query.to_s - query.from_s
    step_s = next((s for s in STEPS_S if length_s <= s * MAX_STEPS), 86400 * math.ceil(length_s / MAX_STEPS / 86400))
    edges_s = np.append(np.arange(query.from_s, query.to_s, step_s), query.to_s).astype(float)
    sums = [_Sums(query, edges_s) for _ in SCOPES]
    lacking: set[str] = set()
    for runs in store.finished(query.from_s, query.to_s, query.by, only):
        lacking |= _add(runs, query, tariff, sums)
        if sum(len(each.names) for each in sums) > MAX_ROWS:
            raise InputError(f"the report would have over {MAX_ROWS:,} rows; give --limit, or a shorter period")
    reply = pb.UsageReport(
        from_s=query.from_s,
        to_s=query.to_s,
        by=query.by,
        currency=tariff.settings.currency,
        pue=tariff.settings.pue,
        unmeasured_jobs=int(sums[-1].total[_JOBS]),
        running_jobs=store.running(query.to_s, only),
        step_s=step_s,
    )
    for name in ("price_per_kwh", "carbon_g_per_kwh"):
        if (steps := getattr(tariff, name)).varies:
            getattr(reply, name).extend(steps.mean(edges_s[:-1], edges_s[1:]))
    for scope, each in zip(SCOPES, sums, strict=True):
        if each.rows:
            each.rank()
            reply.rows.extend(_row(scope, *pair) for pair in zip(each.amounts.tolist(), each.names, strict=True))
            power_w = () if scope == UNMEASURED else (np.diff(each.until_edges_j) / np.diff(edges_s)).clip(0).round(3)
            reply.scopes.add(total=_row(scope, each.total.tolist(), ("",)), rows=each.rows, power_w=power_w)
    reply.notes.extend([*_job_notes(reply, store, only), *_rate_notes(reply, query, tariff, lacking)])
    reply.notes.extend(f"Only the jobs of the {name} {clean_text(value)} are counted." for name, value in only.items())
    return reply


def _check(query: pb.UsageQuery, caller: Caller) -> dict[str, str]:
    """Returns what a run must have to be counted."""
    if query.by not in (*GROUPS, "job"):
        raise InputError(f"a report is by {', '.join(GROUPS)} or job")
    if not 0 <= query.from_s < query.to_s < LAST_TIME_S:
        raise InputError("the period must end after it begins, between 1970 and 2200")
    only = {name: value for name in GROUPS if (value := getattr(query, name))}
    if not caller.admin and only.setdefault("user", caller.name) != caller.name:
        raise DeniedError(f"{caller.name} may see only their own jobs")
    return only


def _add(runs: Sequence[Sequence[Any]], query: pb.UsageQuery, tariff: Tariff, sums: Sequence[_Sums]) -> set[str]:
    """Returns the rates that the table lacks for any of these runs."""
    columns = list(zip(*runs, strict=True))
    start_s, end_s, nodes, energy_j, partial = (np.array(column, float) for column in columns[:5])
    scopes = np.array([_SCOPE_NUMBERS[scope] for scope in columns[5]])
    measured = scopes != SCOPES.index(UNMEASURED)
    # Times are whole seconds, so a run of none gets one to draw its energy in.
    length_s = np.maximum(end_s - start_s, 1)
    from_s, to_s = np.maximum(start_s, query.from_s), np.minimum(start_s + length_s, query.to_s)
    power_w = np.where(measured, energy_j, 0) / length_s
    energy_kwh = power_w * (to_s - from_s) / J_PER_KWH
    node_hours = nodes * (np.minimum(end_s, to_s) - from_s) / 3600
    charged = tariff.charge(energy_kwh, from_s, to_s)
    amounts = np.column_stack([np.ones(len(runs)), partial * measured, node_hours, energy_kwh, *charged])
    for number, each in enumerate(sums):
        if len(own := np.flatnonzero(scopes == number)):
            each.add([runs[at] for at in own.tolist()], amounts[own])
            each.draw(power_w[own], from_s[own], to_s[own])
    return {name for name, steps in _rates(tariff) if steps.table_lacks(from_s[measured], to_s[measured])}


def _row(scope: str, amounts: Sequence[float], names: Sequence[Any]) -> pb.UsageRow:
    jobs, partial, node_hours, energy_kwh, cost, carbon_kg = amounts
    row = pb.UsageRow(scope=scope, jobs=int(jobs), partial_jobs=int(partial), node_hours=node_hours)
    if scope != UNMEASURED:
        row.MergeFrom(pb.UsageRow(energy_kwh=energy_kwh, cost=known(cost), carbon_kg=known(carbon_kg)))
    if len(names) == 1:
        row.name = names[0]
    else:
        row.start_s, (row.name, row.user, row.account, row.partition, row.job_name) = names[0], names[6:]
    return row


def _rates(tariff: Tariff) -> list[tuple[str, Steps]]:
    return [("price", tariff.price_per_kwh), ("carbon intensity", tariff.carbon_g_per_kwh)]


def _day(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s).astimezone():%Y-%m-%d %H:%M %Z}"


def _job_notes(reply: pb.UsageReport, store: UsageStore, only: Mapping[str, str]) -> Iterator[str]:
    totals = [scope.total for scope in reply.scopes]
    counts = {
        "Jobs with no measurement, which are in no energy, cost or carbon figure": reply.unmeasured_jobs,
        "Jobs measured only in part, which count for that part": sum(total.partial_jobs for total in totals),
        "Jobs still running, which count once they end": reply.running_jobs,
        "Jobs left out because their run time is not known": store.untimed(reply.from_s, reply.to_s, only),
    }
    yield from (f"{text}: {count:,}." for text, count in counts.items() if count)
    if any(total.scope == Scope.COMPONENTS for total in totals):
        yield "Component figures cover CPUs and GPUs alone, and are not added to those of whole nodes."
    if not totals:
        ends_s = store.ends(only)
        stored = f" The stored ones ended from {_day(ends_s[0])} to {_day(ends_s[1])}." if ends_s else ""
        yield f"No finished job ran in this period.{stored}"


def _rate_notes(reply: pb.UsageReport, query: pb.UsageQuery, tariff: Tariff, lacking: set[str]) -> Iterator[str]:
    if not any(scope.total.HasField("energy_kwh") for scope in reply.scopes):
        return
    units = (reply.currency, "g CO2e")
    for (name, steps), field, unit in zip(_rates(tariff), Rate._fields[1:], units, strict=True):
        if query.tariff.rates and not any(rate.HasField(field) for rate in query.tariff.rates):  # type: ignore[arg-type]
            yield f"Your table of rates has no column {field}."
        if steps.fixed is not None and (name in lacking or not steps.varies):
            yield f"The fixed {name} is {f'{steps.fixed:g} {unit}'.strip()} for a kWh."
        if name in lacking:
            instead = "those rows have no figure" if steps.fixed is None else "the fixed one is used there"
            yield f"The table of rates has no {name} for some of the jobs' time, so {instead}."
        if steps.open_from_s is not None and steps.open_from_s < reply.to_s - 86400:
            yield f"The table's last {name}, of {_day(steps.open_from_s)}, is taken to hold from then on."
    if not any(steps.stated for _, steps in _rates(tariff)):
        yield "For cost and carbon, give --price and --carbon or --rates, or set them in [tariff]."
    elif reply.pue != 1:
        yield f"Cost and carbon include a PUE of {reply.pue:g}; energy does not."
