"""The daemon's GPU forecasts: collectors' traces in, and bounds out to the caps and to `forecast gpu`."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpcpower.app import jobs
from hpcpower.app.caller import Caller
from hpcpower.app.claims import mode_of
from hpcpower.app.core import Core
from hpcpower.app.forecast_models import Refits, restored
from hpcpower.budget.gpu_caps import GpuJob, Place, spare_first
from hpcpower.domain.budget import Mode
from hpcpower.domain.errors import InputError, NotFoundError, UnavailableError
from hpcpower.domain.job import JobState, clean_text
from hpcpower.forecast.gpu.fitting import fewest_steps, fit, most_readings, warm_steps
from hpcpower.forecast.gpu.forecaster import Forecast, GpuForecaster
from hpcpower.forecast.gpu.history import MISSING, GpuHistory, LiveTrace, as_floats
from hpcpower.learning.archive import pack, unpack
from hpcpower.learning.forest import Array
from hpcpower_proto.v1 import admin_pb2, telemetry_pb2
from hpcpower_proto.v1 import node_forecast_pb2 as pb

if TYPE_CHECKING:
    from hpcpower.app.live import Live

Caps = Mapping[str, Mapping[str, tuple[float, float]]]

MAX_GPUS_PER_NODE = 64
MAX_INTERVAL_S = 600
# A round holds the core's lock, so it forecasts no more than this; capped jobs come first.
MAX_GPUS_PER_ROUND = 4000
MAX_GPUS_PER_REPLY = 512
SAVE_S = 3600


class _Held(NamedTuple):
    node: str
    gpu: str
    trace: LiveTrace


class GpuForecasting:
    def __init__(self, core: Core, live: "Live") -> None:
        self._core, self._live = core, live
        self._settings = settings = core.config.gpu_forecast
        self._lock = threading.Lock()
        self._model_path, self._traces_path = core.folder.path / "gpu.model", core.folder.path / "gpu.traces"
        self._history = GpuHistory(settings)
        self._refits = Refits(settings.refit_s, 2 * fewest_steps(settings))
        self._saved_s = core.clock()
        self._needs_w: dict[Place, dict[str, float]] = {}
        self._forecaster = GpuForecaster.untrained(settings)
        if not settings.enabled:
            return
        header, pieces = restored(self._traces_path, unpack) or ({}, {})
        if header.get("step_s") == settings.step_s:
            self._history.pool.extend(pieces.values())
            self._history.steps_heard = sum(map(len, self._history.pool))
        if (saved := restored(self._model_path, GpuForecaster.from_bytes)) and saved.settings == settings:
            self._forecaster = saved
            self._refits.started(self._model_path.stat().st_mtime, self._history.steps_heard)

    def on_sample(self, node: str, sample: telemetry_pb2.NodeSample, end_s: float) -> None:
        if not sample.gpus or not self._settings.enabled or not 0 < sample.interval_s <= MAX_INTERVAL_S:
            return
        with self._lock:
            known = self._history.nodes.setdefault(node, {})
            for gpu in sample.gpus:
                if not gpu.job_id:
                    self._history.end(node, gpu.uuid)
                elif gpu.uuid in known or len(known) < MAX_GPUS_PER_NODE:
                    readings = (
                        gpu.trace_power_w or _mean_alone(gpu.HasField("power_w"), gpu.power_w),
                        gpu.trace_util_pct or _mean_alone(gpu.HasField("util_pct"), gpu.util_pct),
                    )
                    trace = self._history.add(node, gpu.uuid, gpu.job_id, end_s, sample.interval_s, readings)
                    trace.limits_w = (gpu.min_limit_w, gpu.max_limit_w) if gpu.max_limit_w > 0 else None
                    if gpu.throttled:
                        trace.throttled_s = end_s

    def train_if_due(self) -> None:
        core, history = self._core, self._history
        with self._lock:
            history.end_before(core.clock() - core.config.control.stale_s - self._settings.step_s)
            due = self._refits.due(core.clock(), history.steps_heard)
            pieces = history.pieces() if due else []
        if most_readings(map(as_floats, pieces)) >= fewest_steps(self._settings):
            self._refits.started(core.clock(), history.steps_heard)
            with core.attempt("GPU forecast"):
                model = self._live.apart(functools.partial(_fitted, pieces))
                self._forecaster = GpuForecaster.from_bytes(model)
                core.folder.write(self._model_path, model)
            self.save()
        elif abs(core.clock() - self._saved_s) > SAVE_S:
            self.save()

    def save(self) -> None:
        with self._lock:
            pieces = {str(number): piece for number, piece in enumerate(self._history.pieces())}
        self._saved_s = self._core.clock()
        if pieces:
            with self._core.attempt("GPU traces"):
                self._core.folder.write(self._traces_path, pack({"step_s": self._settings.step_s}, pieces))

    def describe(self) -> str:
        if not self._settings.enabled:
            return "off"
        with self._lock:
            count = sum(map(len, self._history.nodes.values()))
        if not self._forecaster.validation:
            return f"{count:,} GPUs in use; no bounds until there are traces to learn from"
        power, util = self._forecaster.chosen.values()
        return f"{count:,} GPUs in use; power by {power}, utilisation by {util}"

    def needs_w(self, node: str, job_id: str) -> Mapping[str, float]:
        """For the job's lease on this node: by GPU, the bound above which a cap should do no harm."""
        return self._needs_w.get((node, job_id), {})

    def refine(self, caps: Caps, now_s: float) -> Caps:
        """Call with the core's lock. If the forecast fails, the caps stand as they were."""
        if caps and self._forecaster.validation:
            with self._core.attempt("GPU caps"):
                return self._refined(caps, now_s)
        self._needs_w = {}
        return caps

    def _refined(self, caps: Caps, now_s: float) -> Caps:
        targets_w = {(node, job_id): cap[0] for node, own in caps.items() for job_id, cap in own.items()}
        settings, places = self._settings, self._cappable(now_s)
        with self._lock:
            held = [
                _Held(node, gpu, trace)
                for node, own in self._history.nodes.items()
                for gpu, trace in own.items()
                if (node, trace.job_id) in places
                and trace.end_s >= now_s - settings.horizon * settings.step_s
                and len(trace.channels[0]) >= warm_steps(settings)
            ]
        held = sorted(held, key=lambda each: (each.node, each.trace.job_id) not in targets_w)[:MAX_GPUS_PER_ROUND]
        needs_w: dict[Place, dict[str, float]] = {}
        for (node, gpu, trace), need_w in zip(
            held, self._forecast(held)[1].peak_w.tolist() if held else (), strict=True
        ):
            if self._throttled(trace):  # its readings show the limit, so only a bound from before that counts
                need_w = max(self.needs_w(node, trace.job_id).get(gpu, math.inf), need_w)
            if trace.limits_w and math.isfinite(need_w):
                low_w, high_w = trace.limits_w
                needs_w.setdefault((node, trace.job_id), {})[gpu] = min(max(need_w, low_w), high_w)
        drawn_w, gpu_jobs = {}, {}
        for (node, job_id), sample in places.items():
            drawn_w[node, job_id] = job_w = next(job.power_w for job in sample.jobs if job.job_id == job_id)
            gpus, own_w = [gpu for gpu in sample.gpus if gpu.job_id == job_id], needs_w.get((node, job_id), {})
            if gpus and all(gpu.uuid in own_w and not gpu.throttled for gpu in gpus):
                gpu_jobs[node, job_id] = GpuJob(job_w, sum(gpu.power_w for gpu in gpus), sum(own_w.values()))
        soonest_s = min(until_s for own in caps.values() for _, until_s in own.values())
        # A cap that rests on a forecast lapses with it.
        brief_s = min(soonest_s, now_s + settings.horizon * settings.step_s)
        refined: dict[str, dict[str, tuple[float, float]]] = {}
        for (node, job_id), target_w in spare_first(targets_w, drawn_w, gpu_jobs).items():
            until_s = caps[node][job_id][1] if (node, job_id) in targets_w else brief_s
            refined.setdefault(node, {})[job_id] = (target_w, until_s)
        self._needs_w = needs_w
        return refined

    def _cappable(self, now_s: float) -> dict[Place, telemetry_pb2.NodeSample]:
        """The enforced jobs that are measured on nodes that take caps, with the node's last sample."""
        core, places = self._core, {}
        enforced = {
            w.queued.node_job_id
            for w in core.watched.values()
            if w.queued.job.state is JobState.RUNNING and mode_of(core.budget, w.queued) is Mode.ENFORCE
        }
        for node, report in self._live.ingest.nodes.copy().items():
            if report.caps_allowed and report.sample and report.sample_s >= now_s - core.config.control.stale_s:
                for job in report.sample.jobs:
                    if job.job_id in enforced and job.HasField("power_w") and math.isfinite(job.power_w):
                        places[node, job.job_id] = report.sample
        return places

    def of_jobs(self, node_job_ids: set[str]) -> pb.GpuForecastReply:
        with self._lock:
            nodes = self._history.nodes.items()
            held = [_Held(n, gpu, t) for n, own in nodes for gpu, t in own.items() if t.job_id in node_job_ids]
        held = sorted((each for each in held if each.trace.channels[0]), key=lambda each: each.node)
        reply = pb.GpuForecastReply(step_s=self._settings.step_s, models=self._forecaster.chosen)
        if held:
            reply.gpus_left_out = max(len(held) - MAX_GPUS_PER_REPLY, 0)
            windows, forecast = self._forecast(held[:MAX_GPUS_PER_REPLY])
            for row, (node, gpu, trace) in enumerate(held[:MAX_GPUS_PER_REPLY]):
                past = windows[row, -len(trace.channels[0]) :]
                reply.gpus.append(gpu_message(node, clean_text(gpu), trace.end_s, past, forecast, row))
                reply.gpus[-1].throttled = self._throttled(trace)
        return reply

    def _throttled(self, trace: LiveTrace) -> bool:
        return trace.throttled_s > trace.end_s - self._settings.context * self._settings.step_s

    def _forecast(self, held: Sequence[_Held]) -> tuple[Array, Forecast]:
        context = self._settings.context
        readings = np.full((len(held), context, 2), MISSING, np.int16)
        with self._lock:
            for row, each in enumerate(held):
                for number, channel in enumerate(each.trace.channels):
                    readings[row, -len(channel) :, number] = channel[-context:]
        windows = as_floats(readings)
        return windows, self._forecaster.forecast(windows)


def _mean_alone(present: bool, value: float) -> list[int]:
    return [round(value)] if present and math.isfinite(value) else []


def _fitted(pieces: list[Array], core: Core) -> bytes:
    return fit([as_floats(piece) for piece in pieces], core.config.gpu_forecast).best.to_bytes()


def gpu_message(node: str, gpu: str, origin_s: float, past: Array, forecast: Forecast, row: int) -> pb.GpuForecast:
    point, lower, upper = (each[row].T.tolist() for each in forecast[:3])
    return pb.GpuForecast(
        node=node,
        gpu=gpu,
        origin_s=origin_s,
        past_power_w=past[-2 * len(point[0]) :, 0].tolist(),
        power_w=point[0],
        lower_power_w=lower[0],
        upper_power_w=upper[0],
        util_pct=point[1],
        lower_util_pct=lower[1],
        upper_util_pct=upper[1],
        peak_w=forecast.peak_w[row],
    )


def forecast_gpu(core: Core, request: pb.GpuForecastRequest, caller: Caller) -> pb.GpuForecastReply:
    if core.live is None:
        raise UnavailableError("only a running daemon follows a job's GPUs; start hpcpowerd, or give a trace file")
    if not core.config.gpu_forecast.enabled:
        raise InputError("GPU forecasts are off; set enabled = true under [gpu_forecast]")
    if not request.job_id:
        raise InputError("give a job id")
    records = jobs.find(core, admin_pb2.JobQuery(job_id=request.job_id, limit=jobs.MAX_LIMIT), caller)
    running = {record.node_job_id for record in records if record.job.start_s and record.job.end_s is None}
    if not running:
        raise NotFoundError(f"job {request.job_id} is not running")
    reply = core.live.gpu.of_jobs(running)
    if not reply.gpus:
        raise NotFoundError(f"no collector reports a GPU that job {request.job_id} has to itself")
    return reply
