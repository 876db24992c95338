"""Letting go of all that hpcpower holds in the scheduler, which must come before its definitions are removed."""

import contextlib
import time
from pathlib import Path

from hpcpower.app import watchdog
from hpcpower.app.config import Config
from hpcpower.app.session import open_session
from hpcpower.app.setup.daemon import plan_stop
from hpcpower.app.setup.plan import Action, Plan
from hpcpower.domain.errors import UnavailableError
from hpcpower.store.folder import StateFolder
from hpcpower_proto.v1 import admin_pb2 as pb

# Collectors hear that a cap is withdrawn when they next report, by default within 30 s.
UNCAP_WAIT_S = 65
ATTEMPTS = 3


def plan_release(plan: Plan, config: Config, config_path: Path) -> None:
    summary = "Release every job's watts, the holder, the drains and any caps, as `hpcpowerctl disable` does"
    plan.steps.append(Action(summary, lambda: release(config)))
    plan_stop(plan, config_path)


def plan_enable(plan: Plan, config: Config) -> None:
    if StateFolder(config.state_dir).disabled.exists():
        plan.steps.append(Action("Enable hpcpower again, with any budget that it had", lambda: watchdog.enable(config)))


def release(config: Config) -> None:
    folder, capped = StateFolder(config.state_dir), False
    running = bool(folder.holder_note(folder.owner_lock))
    if running:
        with contextlib.suppress(UnavailableError), open_session(config) as session:
            capped = bool(session.call("GetBudget", pb.BudgetQuery())["capped"])
    watchdog.disable(config)
    if running:
        # A dry run returns after a whole round, so none that began before the release can still undo it.
        with contextlib.suppress(UnavailableError), open_session(config) as session:
            session.call("ChangeBudget", pb.BudgetChange(dry_run=True, clear=True))
    if capped:
        time.sleep(UNCAP_WAIT_S)
    for _ in range(ATTEMPTS):
        if not (result := watchdog.disable(config))["refusals"]:
            return
    raise UnavailableError(f"some jobs keep their watts ({result['refusals'][0]}); run this again")
