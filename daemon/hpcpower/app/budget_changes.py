"""Administrators' changes to the budget: checked, recorded, and put into force at once."""

import contextlib
import dataclasses
import math
import subprocess
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from google.protobuf.json_format import MessageToJson

from hpcpower.app.allowance import domains_of
from hpcpower.app.budget_view import describe
from hpcpower.app.caller import Caller
from hpcpower.app.core import Core
from hpcpower.app.enforcement import missing_licence
from hpcpower.budget.windows import DAY_S
from hpcpower.domain.budget import MAX_BUDGET_W, WHOLE_MACHINE, Budget, Mode, Window
from hpcpower.domain.errors import InputError, NotFoundError, UnavailableError
from hpcpower.domain.job import clean_text
from hpcpower.store.documents import AuditEntry
from hpcpower_proto.v1 import admin_pb2 as pb

MAX_WINDOWS = 20_000
LAST_TIME_S = 2**32
HOOK_TIMEOUT_S = 60


def change_budget(core: Core, change: pb.BudgetChange, caller: Caller) -> pb.BudgetReply:
    caller.require_admin()
    with core.live.turn if core.live else contextlib.nullcontext():
        if core.live:
            core.live.election.require()
            core.live.round(survey=True)
        budget, said = core.budget, []
        for step in (_watts, _mode, _windows, _override):
            for changed, words in step(core, budget, change):
                budget = changed
                said.append(words)
        if not said:
            raise InputError("there is nothing to change")
        _check_enforceable(core, budget)
        if change.dry_run:
            reply = describe(core, budget)
            reply.dry_run = True
            return reply
        core.store.documents.put("budget", budget, AuditEntry(core.clock(), caller.name, "; ".join(said)))
        core.budget = budget
        if core.live:
            core.live.round()
        reply = describe(core, budget)
    if core.live and change.HasField("watts"):
        run_hook(core, reply)
    return reply


Steps = Iterator[tuple[Budget, str]]


def _amount(watts: float, least_w: float = 1) -> float:
    if not least_w <= watts <= MAX_BUDGET_W:
        raise InputError(f"{watts:g} W is out of range: give from {least_w:g} to {MAX_BUDGET_W:,} W")
    return watts


def _watts(core: Core, budget: Budget, change: pb.BudgetChange) -> Steps:
    name, known = change.domain, core.config.budget.domains
    what = f"budget of {name}" if name else "budget"
    if change.clear:
        kept = {other: watts for other, watts in budget.watts.items() if name not in (other, WHOLE_MACHINE)}
        yield dataclasses.replace(budget, watts=kept), f"{clean_text(what)} cleared"
    elif change.HasField("watts"):
        if name and name not in known:
            raise InputError(f"there is no power domain {name!r}; the configuration has {', '.join(known) or 'none'}")
        if name and not budget.watts:
            raise InputError("set the whole machine's budget first")
        was = f" (was {budget.watts[name]:.0f} W)" if name in budget.watts else ""
        # Setting a budget is the choice to hold it, unless a mode has been chosen.
        mode = budget.mode or (None if budget.partition_modes or change.mode else Mode.ENFORCE)
        budget = dataclasses.replace(budget, watts={**budget.watts, name: _amount(change.watts)}, mode=mode)
        yield budget, f"{what} set to {change.watts:.0f} W{was}"


def _mode(core: Core, budget: Budget, change: pb.BudgetChange) -> Steps:
    if not change.mode:
        return
    if change.mode not in list(Mode):
        raise InputError(f"there is no mode {change.mode!r}; choose from {', '.join(Mode)}")
    if core.site.partitions and (unknown := set(change.partitions) - set(core.site.partitions)):
        raise InputError(f"there is no partition {min(unknown)!r}; there are {', '.join(core.site.partitions)}")
    mode = Mode(change.mode)
    if change.partitions:
        modes = {**budget.partition_modes, **dict.fromkeys(change.partitions, mode)}
        yield dataclasses.replace(budget, partition_modes=modes), f"{', '.join(change.partitions)} set to {mode}"
    else:
        yield dataclasses.replace(budget, mode=mode, partition_modes={}), f"all partitions set to {mode}"


def _windows(core: Core, budget: Budget, change: pb.BudgetChange) -> Steps:
    if not (change.add_windows or change.remove_windows or change.clear_windows):
        return
    now_s, numbers = core.clock(), {window.number for window in budget.windows}
    if unknown := set(change.remove_windows) - numbers:
        raise NotFoundError(f"there is no window {min(unknown)}; see `hpcpowerctl budget schedule list`")
    removed = numbers if change.clear_windows else set(change.remove_windows)
    kept = [each for each in budget.windows if each.number not in removed and (each.daily or each.end_s > now_s)]
    if change.add_windows and not budget.watts:
        raise InputError("a window lowers the standing budget, so set that first")
    if len(kept) + len(change.add_windows) > MAX_WINDOWS:
        raise InputError(f"at most {MAX_WINDOWS:,} windows can be scheduled")
    seen = {dataclasses.replace(each, number=0) for each in kept}
    new = [each for each in dict.fromkeys(map(_window, change.add_windows)) if each not in seen]
    coming = [each for each in new if each.daily or each.end_s > now_s]
    if new and not coming:
        raise InputError(f"the window ended at {_when(new[-1].end_s)}, which is past")
    added = [dataclasses.replace(each, number=at) for at, each in enumerate(coming, max(numbers, default=0) + 1)]
    words = [
        f"window {each.number}: {each.watts:.0f} W {_when(each.start_s)} to {_when(each.end_s)}" + " daily" * each.daily
        for each in added[:3]
    ]
    words += [f"{len(added) - 3} more windows added"] * (len(added) > 3) + [f"{len(removed)} windows removed"] * bool(
        removed
    )
    yield dataclasses.replace(budget, windows=(*kept, *added)), ", ".join(words) or "windows unchanged"


def _window(given: pb.Window) -> Window:
    if not 0 < given.start_s < given.end_s < LAST_TIME_S:
        raise InputError("a window must end after it starts")
    if given.daily and given.end_s - given.start_s >= DAY_S:
        raise InputError("a daily window must be shorter than a day")
    return Window(math.floor(given.start_s), math.ceil(given.end_s), _amount(given.watts, 0), given.daily)


def _when(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%d %H:%M} UTC"


def _override(core: Core, budget: Budget, change: pb.BudgetChange) -> Steps:
    if not (job_id := change.override_job):
        return
    with core.lock:
        queued = {part for key in core.watched for part in (key.job_id, key.job_id.replace("+", "_").partition("_")[0])}
    # Those of jobs that have gone must not pass to a later job with the same id.
    kept = {other: watts for other, watts in budget.overrides.items() if other in queued and other != job_id}
    if change.remove_override:
        yield dataclasses.replace(budget, overrides=kept), f"override of job {clean_text(job_id)} removed"
    elif job_id not in queued:
        raise NotFoundError(f"job {job_id!r} is not in the queue")
    else:
        watts = _amount(change.override_w) if change.HasField("override_w") else MAX_BUDGET_W
        most = f"{watts:.0f} W" if change.HasField("override_w") else "what fits"
        yield dataclasses.replace(budget, overrides={**kept, job_id: watts}), f"job {job_id} may start with {most}"


def _check_enforceable(core: Core, budget: Budget) -> None:
    with core.lock:
        domains = domains_of(core, budget, core.clock())
    enforced = any(budget.mode_of(name) is Mode.ENFORCE for name in core.site.partitions)
    for domain in domains:
        if budget.watts[domain.name] != core.budget.watts.get(domain.name) and domain.budget_w <= domain.fixed_w:
            raise InputError(
                f"{domain.budget_w:,.0f} W leaves nothing for jobs: {domain.fixed_w:,.0f} W are drawn with none running"
            )
        if enforced and core.live and core.live.tracker.polled_s and not domain.total_w:
            raise InputError(missing_licence(domain.licence) + ", or choose --mode shadow")


def run_hook(core: Core, reply: pb.BudgetReply) -> None:
    """The site's own program gets the state and the ranked jobs. It runs apart, so a slow one holds up nothing."""
    state = MessageToJson(reply, preserving_proto_field_name=True, always_print_fields_with_no_presence=True).encode()

    def run() -> None:
        with core.attempt("budget hook"):
            try:
                subprocess.run(core.config.budget.hook, input=state, timeout=HOOK_TIMEOUT_S, check=True)
            except (OSError, subprocess.SubprocessError) as error:
                raise UnavailableError(str(error)) from error

    if core.config.budget.hook:
        threading.Thread(target=run, name="hook", daemon=True).start()
