"""The daemon's forecasts of running jobs and of the machine."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import structlog

from hpcpower.app.allowance import domains_of
from hpcpower.app.caller import Caller
from hpcpower.app.claims import head_of, in_order
from hpcpower.app.core import Core
from hpcpower.app.forecast_models import restored
from hpcpower.app.models import stored_history
from hpcpower.domain.budget import WHOLE_MACHINE, Budget
from hpcpower.domain.curve import Curve
from hpcpower.domain.errors import NotFoundError, UnavailableError
from hpcpower.domain.job import Job, JobState, RunKey, Scope
from hpcpower.domain.reading import Reading
from hpcpower.engine.forecasts import Area, Forecasts, JobForecasts, track_of
from hpcpower.forecast.running.tracks import Track
from hpcpower.forecast.settings import DEFAULT
from hpcpower.forecast.system.forecaster import SystemForecast
from hpcpower.learning import archive
from hpcpower.learning.neural import INSTALL_HINT, torch_installed
from hpcpower.replay.running import train
from hpcpower_proto.v1 import forecast_pb2 as pb

if TYPE_CHECKING:
    from hpcpower.app.live import Live

MODEL_FILE, CALIBRATION_FILE = "running.model", "system.model"
SUMS_PER_STEP = 10
SAVE_S = 3600

log = structlog.get_logger()


class _Sum(NamedTuple):
    origin_s: float
    domains: Mapping[str, SystemForecast]
    running: Sequence[Job]
    jobs: JobForecasts


def _stored_tracks(core: Core) -> list[Track]:
    """Of runs with a label, which leaves out those mostly capped or half heard; all of the newest one's scope."""
    settings = core.config.forecast
    stored = [(job, curve) for job, curve in core.store.curves.recent(settings.max_curves) if job.label]
    return [track_of(job, curve, settings.step_s) for job, curve in stored if curve.scope is stored[-1][1].scope]


def fit(core: Core) -> bytes | None:
    """For the trainer's process."""
    return train(_stored_tracks(core), core.config.forecast, core.clock())


class Forecasting:
    def __init__(self, core: Core, live: "Live") -> None:
        self._core, self._live, self._settings = core, live, core.config.forecast
        self._forecasts = Forecasts(core.engine, self._settings)
        self._sum: _Sum | None = None
        self._saved_s = core.clock()
        if self._settings.raise_reservations:
            core.engine.forecast = self._forecasts.level_node_w
        for job in sorted(stored_history(core), key=lambda job: job.end_s or 0):
            self._forecasts.finished(job, None)
        for track in _stored_tracks(core):
            self._forecasts.jobs.remember(track)
        with core.attempt("forecast model"):
            path = core.folder.path / MODEL_FILE
            if path.exists() and (trained_s := self._forecasts.jobs.install(path.read_bytes())) is not None:
                self._forecasts.jobs.refit_started(trained_s)
        self._restore_calibration()

    def _restore_calibration(self) -> None:
        header, arrays = restored(self._core.folder.path / CALIBRATION_FILE, archive.unpack) or ({}, {})
        if header.get("step_s") == self._settings.step_s:
            for name in self._domain_names():
                self._forecasts.systems[name].restore(arrays, f"{name}.")

    def _domain_names(self) -> list[str]:
        return [WHOLE_MACHINE, *self._core.config.budget.domains]

    def on_readings(self, readings: Mapping[RunKey, Reading], now_s: float) -> None:
        """With the lock held, before the readings go to the engine. A failure here never stops the budget."""
        with self._core.attempt("forecast"):
            self._forecasts.forget_departed()
            self._forecasts.hear(readings, now_s)
            if (
                not 0
                <= now_s - (self._sum.origin_s if self._sum else -math.inf)
                < self._settings.step_s / SUMS_PER_STEP
            ):
                self._sum = self._add_up(now_s)

    def _add_up(self, now_s: float) -> _Sum:
        core, forecasts = self._core, self._forecasts
        started, waiting = in_order(core)
        started, waiting = [each for each in started if each.job.state is JobState.RUNNING], head_of(core, waiting)
        # Every domain is forecast, whether or not it has a budget.
        domains = domains_of(core, Budget(watts=dict.fromkeys(self._domain_names(), 0.0)), now_s)
        areas = {
            domain.name: Area(
                domain.fixed_w,
                np.array([domain.share(each, core.site) for each in started]),
                np.array([domain.share(each, core.site) * each.tasks for each in waiting]),
            )
            for domain in domains
        }
        running, queue = ([core.engine.active[each.job.key] for each in jobs] for jobs in (started, waiting))
        forecasts.observe(running, areas, now_s)
        of_jobs = forecasts.of_jobs(running, now_s)
        of_system = forecasts.of_system(running, of_jobs, queue, areas, now_s)
        return _Sum(now_s, of_system, [each.job for each in running], of_jobs)

    def on_finished(self, job: Job, curve: Curve | None) -> None:
        """With the lock held."""
        sound = (
            curve if curve and job.label and curve.scope is (self._core.engine.learner.scope or curve.scope) else None
        )
        self._forecasts.left(job.key)
        self._forecasts.finished(job, sound and track_of(job, sound, self._settings.step_s))

    def train_if_due(self) -> None:
        core, forecaster = self._core, self._forecasts.jobs
        if abs(core.clock() - self._saved_s) >= SAVE_S:
            self.save()
        with core.lock:
            if not forecaster.refit_due(core.clock()):
                return
            forecaster.refit_started(core.clock())
        with core.attempt("forecast model"):
            if model := self._live.apart(fit):
                forecaster.install(model)  # without the lock, since importing torch takes seconds
                core.folder.write(core.folder.path / MODEL_FILE, model)
                log.info("forecast refit", members=forecaster.method.members())

    def save(self) -> None:
        core = self._core
        with core.lock:
            self._saved_s = core.clock()
            arrays = {
                k: v for name, each in self._forecasts.systems.items() for k, v in each.arrays(f"{name}.").items()
            }
        with core.attempt("forecast calibration"):
            data = archive.pack({"step_s": self._settings.step_s}, arrays)
            core.folder.write(core.folder.path / CALIBRATION_FILE, data)

    def describe(self) -> str:
        settings = self._settings
        text = f"{settings.model} ({', '.join(self._forecasts.jobs.method.members())})"
        if settings.model == DEFAULT and settings.network and not torch_installed():
            text += f"; no network, since torch is not installed: {INSTALL_HINT}"
        return text

    def _current(self) -> _Sum | None:
        """An old forecast is worse than none to whatever acts on it."""
        newest, config = self._sum, self._core.config
        oldest_s = max(self._settings.step_s, config.control.stale_s, 3 * config.scheduler.poll_interval_s)
        return newest if newest and self._core.clock() - newest.origin_s <= oldest_s else None

    def gauges(self) -> list[tuple[str, dict[str, str], float]]:
        """The mean over the horizon."""
        current = self._current()
        return [
            (f"hpcpower_forecast_{kind}_watts", {"domain": name}, float(figures[-1]))
            for name, each in (current.domains.items() if current else ())
            for kind, figures in (("power", each.power_w), ("lower", each.lower_w), ("upper", each.upper_w))
        ]

    def answer(self, job_id: str, caller: Caller) -> pb.PowerForecast:
        current, settings = self._current(), self._settings
        if current is None:
            raise UnavailableError("the daemon has no recent forecast; see hpcpowerctl status")
        return pb.PowerForecast(
            model=settings.model,
            members=self._forecasts.jobs.method.members(),
            origin_s=current.origin_s,
            step_s=settings.step_s,
            horizon_s=settings.horizon_s,
            domains=[] if job_id else [_domain_message(name, each) for name, each in current.domains.items()],
            jobs=self._job_messages(current, job_id, caller) if job_id else [],
            components_only=self._core.engine.learner.scope is Scope.COMPONENTS,
        )

    def _job_messages(self, current: _Sum, job_id: str, caller: Caller) -> list[pb.JobForecast]:
        messages = []
        for row, job in enumerate(current.running):
            named = job_id in (job.key.job_id, job.key.job_id.replace("+", "_").partition("_")[0])
            if named and (caller.admin or job.request.user == caller.name):
                reading = self._live.readings.get(job.key)
                fresh = reading and reading.time_s >= self._core.clock() - self._core.config.control.stale_s
                messages.append(
                    pb.JobForecast(
                        job_id=job.key.job_id,
                        nodes=job.request.nodes,
                        now_node_w=reading.node_w if reading and fresh else None,
                        steps=_bands(*(figures[row].tolist() for figures in current.jobs[:3])),
                        end_chance=current.jobs.ends[row, -1],
                    )
                )
        if not messages:
            # The same words whether it is absent or another user's.
            owner = "" if caller.admin else f" of {caller.name}"
            raise NotFoundError(f"no running job {job_id!r}{owner} has a forecast; a new one has within a minute")
        return messages


def _bands(*figures: Sequence[float]) -> list[pb.PowerBand]:
    return [pb.PowerBand(power_w=mid, lower_w=low, upper_w=high) for mid, low, high in zip(*figures, strict=True)]


def _domain_message(name: str, forecast: SystemForecast) -> pb.DomainForecast:
    *steps, mean = _bands(forecast.power_w.tolist(), forecast.lower_w.tolist(), forecast.upper_w.tolist())
    return pb.DomainForecast(
        name=name,
        now_w=forecast.now_w,
        mean=mean,
        idle_w=forecast.idle_w,
        running_w=forecast.running_w[-1],
        starting_w=forecast.starting_w[-1],
        steps=steps,
        calibrated=forecast.calibrated,
    )


def forecast_power(core: Core, request: pb.PowerQuery, caller: Caller) -> pb.PowerForecast:
    if core.live is None:
        raise UnavailableError("forecasts come from the daemon, and none is running; start hpcpowerd")
    return core.live.forecasting.answer(request.job_id, caller)
