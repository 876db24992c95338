"""The model's life: restored from the store, trained from it, and taken into use."""

import json
from typing import Any, NamedTuple

from hpcpower.app.annotate import Surroundings
from hpcpower.app.core import Core
from hpcpower.app.embedding import embedder_for
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import Job, Scope
from hpcpower.engine.engine import Engine
from hpcpower.engine.learner import Learner
from hpcpower.predict.model import Model, model_from_bytes
from hpcpower.predict.settings import DAY_S
from hpcpower.replay import history


class Trained(NamedTuple):
    """What the trainer's process hands back."""

    model: bytes | None
    jobs: int
    reason: str
    holdout_mape_pct: float | None


def stored_history(core: Core) -> list[Job]:
    settings = core.config.model
    return core.store.jobs.recent_finished(settings.window_days * DAY_S, settings.max_jobs)


def stored_model(core: Core) -> Model | None:
    """A damaged file costs only accuracy, until the next fit replaces it."""
    try:
        model = model_from_bytes(core.folder.model.read_bytes()) if core.folder.model.exists() else None
    except InputError as error:
        core.set_problem("model", str(error))
        return None
    return model


def restore_learner(core: Core) -> Learner:
    settings = core.config.model
    return history.restore(stored_history(core), settings, stored_model(core), core.machine, embedder_for(settings))


def restore_engine(core: Core) -> Engine:
    engine = Engine(restore_learner(core), core.machine, core.config.control)
    restore_guard(core, engine)
    return engine


def restore_guard(core: Core, engine: Engine) -> None:
    if guard := core.store.documents.get("guard", dict[str, Any]):
        engine.restore_guard(guard)


def surroundings(core: Core) -> Surroundings:
    whole_node = core.engine.learner.scope is not Scope.COMPONENTS
    return Surroundings(core.site, core.machine, core.config.budget.classes, whole_node)


def fit(core: Core) -> Trained:
    """Reads the store and writes nothing, so that it can run beside the daemon."""
    settings = core.config.model
    # Jobs still in the queue were part of what was known about the others.
    jobs = [*stored_history(core), *(record.job for record in core.store.jobs.unfinished())]
    training = history.train(jobs, settings, stored_model(core), core.machine, embedder_for(settings))
    return Trained(
        training.model.to_bytes() if training.model else None, training.jobs, training.reason, training.holdout_mape
    )


def install(core: Core, trained: Trained) -> None:
    if trained.model is None:
        return
    model = model_from_bytes(trained.model)
    core.folder.write(core.folder.model, trained.model)
    info = {"name": model.name, "trained_jobs": model.trained_jobs, "trained_s": model.trained_s}
    core.folder.write(core.folder.model_info, json.dumps(info).encode())
    core.set_problem("model", None)
    if core.live:
        core.live.reload()
