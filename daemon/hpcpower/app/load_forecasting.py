"""The daemon's load forecasts: collectors' samples in, and each partition's and node's next steps out."""

import functools
import math
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpcpower.app.caller import Caller
from hpcpower.app.core import Core
from hpcpower.app.forecast_models import Refits, restored
from hpcpower.domain.errors import InputError, NotFoundError, UnavailableError
from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W, RunKey
from hpcpower.forecast.load.forecaster import LoadForecaster, fewest_steps, fit
from hpcpower.forecast.load.graph import Stint, in_rack_order
from hpcpower.forecast.load.history import MEASURED, LoadHistory, Record
from hpcpower.forecast.load.settings import METRICS
from hpcpower.formats.slurm_fields import expand_nodes
from hpcpower.learning.forest import Array
from hpcpower_proto.v1 import node_forecast_pb2 as pb
from hpcpower_proto.v1 import telemetry_pb2

if TYPE_CHECKING:
    from hpcpower.app.live import Live

# Nodes are forecast in blocks of neighbours, which bounds the memory needed. One such block is trained on.
BLOCK_NODES = 500
MAX_NODES_PER_REPLY = 10_000
SILENT_STEPS = 3
FOLLOW_S = 30
SAVE_S = 3600
SUMMED = ("io_kbs", "power_w")


class _Outlook(NamedTuple):
    origin_s: int
    forecaster: LoadForecaster
    nodes: Mapping[str, Array]  # (1 + leads, metrics), for those that report


class LoadForecasting:
    def __init__(self, core: Core, live: "Live") -> None:
        self._core, self._live = core, live
        self._settings = settings = core.config.load_forecast
        self._lock, self._forecasting = threading.Lock(), threading.Lock()
        self._model_path, self._series_path = core.folder.path / "load.model", core.folder.path / "load.series"
        self._history = LoadHistory(
            settings, restored(self._series_path, Record.from_bytes) if settings.enabled else None
        )
        self._refits = Refits(settings.refit_s, 2 * fewest_steps(settings))
        self._saved_s, self._followed_s = core.clock(), -math.inf
        self._after: dict[RunKey, tuple[str, ...]] = {}
        self._outlook: _Outlook | None = None
        self._forecaster = LoadForecaster.untrained(settings)
        saved = restored(self._model_path, LoadForecaster.from_bytes) if settings.enabled else None
        if saved and saved.settings == settings:
            self._forecaster = saved
            self._refits.started(self._model_path.stat().st_mtime, self._history.steps)

    def on_sample(self, node: str, sample: telemetry_pb2.NodeSample, end_s: float) -> None:
        if not self._settings.enabled or not 0 < sample.interval_s < math.inf:
            return
        use, has = sample.use, sample.use.HasField
        whole = sample.scope == telemetry_pb2.POWER_SCOPE_NODE and 0 < sample.node_w <= MAX_PLAUSIBLE_NODE_W
        readings = (
            use.cpu_pct if has("cpu_pct") else None,
            use.memory_pct if has("memory_pct") else None,
            (use.read_bytes_per_s + use.write_bytes_per_s) / 1000 if has("read_bytes_per_s") else None,
            sample.node_w if whole else None,
        )
        with self._lock:
            self._history.add(node, end_s, sample.interval_s, readings)

    def follow(self, now_s: float) -> None:
        """Notes which jobs are where. Call with the core's lock."""
        if not self._settings.enabled or abs(now_s - self._followed_s) < min(FOLLOW_S, self._settings.step_s / 2):
            return
        self._followed_s = now_s
        queue = [watched.queued for watched in self._core.watched.values()]
        # Slurm drops a dependency once it is met.
        after = ((each.job.key, self._after.get(each.job.key) or each.after) for each in queue)
        self._after = {key: ids for key, ids in after if ids}
        running = [
            Stint(job.key.job_id, each.nodes, job.start_s, job.end_s or math.inf, self._after.get(job.key, ()))
            for each in queue
            if each.nodes and (job := each.job).start_s is not None
        ]
        with self._lock:
            self._history.follow(running, now_s)

    def train_if_due(self) -> None:
        core = self._core
        if self._refits.due(core.clock(), self._history.steps):
            self._refits.started(core.clock(), self._history.steps)
            with core.attempt("load forecast"):
                record = self._record()
                model = self._live.apart(functools.partial(_fitted, record, _spread_over(in_rack_order(record.nodes))))
                self._forecaster = LoadForecaster.from_bytes(model)
                core.folder.write(self._model_path, model)
        if abs(core.clock() - self._saved_s) > SAVE_S:
            self.save()

    def save(self) -> None:
        self._saved_s = self._core.clock()
        if (record := self._record()).frames:
            with self._core.attempt("load series"):
                self._core.folder.write(self._series_path, record.to_bytes())

    def describe(self) -> str:
        if not self._settings.enabled:
            return "off"
        history = f"{self._history.steps * self._settings.step_s / 3600:,.1f} hours of history"
        chosen = ", ".join(f"{metric} by {name}" for metric, name in _members(self._forecaster).items())
        return f"{history}; {chosen if self._refits.begun else 'persistence until there is enough to learn from'}"

    def outlook(self) -> _Outlook:
        """Worked out on request, at most once a step."""
        with self._forecasting:
            record, forecaster = self._record(), self._forecaster
            if not record.frames or record.end_s < self._core.clock() - (SILENT_STEPS + 1) * record.step_s:
                raise UnavailableError(f"no collector has lately reported for a whole step of {record.step_s} s")
            if self._outlook is None or self._outlook[:2] != (record.end_s, forecaster):
                self._outlook = _Outlook(record.end_s, forecaster, _ahead(record, forecaster, self._core.site.switches))
            return self._outlook

    def _record(self) -> Record:
        with self._lock:
            self._history.close(self._core.clock())
            return self._history.record()


def _spread_over(nodes: list[str], run: int = 20) -> list[str]:
    """A block's worth, in runs of neighbours from all over the cluster."""
    stride = run * math.ceil(len(nodes) / BLOCK_NODES)
    return [node for place, node in enumerate(nodes) if place % stride < run]


def _fitted(record: Record, nodes: list[str], core: Core) -> bytes:
    return fit(record.cluster(nodes, core.site.switches), core.config.load_forecast).forecaster.to_bytes()


def _ahead(record: Record, forecaster: LoadForecaster, switches: Mapping[str, str]) -> dict[str, Array]:
    ordered = in_rack_order(record.nodes)
    found: dict[str, Array] = {}
    for block in np.array_split(ordered, math.ceil(len(ordered) / BLOCK_NODES)):
        cluster = record.cluster(block.tolist(), switches)
        origins = np.arange(1, len(block) + 1) * cluster.steps - 1
        now = cluster.carried.values[origins, None, : len(METRICS)]
        series = np.concatenate([now, forecaster.forecast(cluster, origins)], axis=1)
        silent = np.asarray(np.isnan(cluster.values[:, -SILENT_STEPS:, : len(METRICS)]).all(axis=1))
        series = np.where(silent[:, None], np.nan, series)
        found |= {node: series[n] for n, node in enumerate(cluster.nodes) if not silent[n, :MEASURED].all()}
    return found


def _members(forecaster: LoadForecaster) -> dict[str, str]:
    return {metric: choice.member for metric, choice in zip(METRICS, forecaster.choices, strict=True)}


def _message(name: str, nodes: Iterable[str], outlook: _Outlook) -> pb.LoadForecast:
    members = [outlook.nodes.get(node) for node in nodes]
    series = [each for each in members if each is not None]
    message = pb.LoadForecast(name=name, nodes=len(members), reporting=len(series))
    for metric, values in zip(METRICS, np.transpose(series, (2, 0, 1)) if series else (), strict=False):
        if len(known := values[~np.isnan(values[:, 0])]):
            known = np.minimum(known, 100) if metric in ("cpu", "mem") else known
            getattr(message, metric).extend(known.sum(axis=0) / (1 if metric in SUMMED else len(known)))
            message.metered += len(known) * (metric == "power_w")
    return message


def forecast_load(core: Core, request: pb.LoadForecastRequest, caller: Caller) -> pb.LoadForecastReply:
    """Anyone may see the partitions. A single node's load tells of someone's job, so that is for administrators."""
    if request.partition or request.nodes:
        caller.require_admin()
    if core.live is None:
        raise UnavailableError("only a running daemon knows what the nodes report; start hpcpowerd")
    if not core.config.load_forecast.enabled:
        raise InputError("load forecasts are off; set enabled = true under [load_forecast]")
    partitions = core.site.partitions
    if request.partition and request.partition not in partitions:
        raise NotFoundError(f"there is no partition {request.partition!r}")
    try:
        nodes = {node for text in request.nodes for node in expand_nodes(text)}
    except ValueError as error:
        raise InputError(str(error)) from error
    outlook = core.live.load.outlook()
    everyone = {*core.node_states, *outlook.nodes}
    if unknown := nodes - everyone:
        raise NotFoundError(f"there is no node {min(unknown)!r}")
    listed = in_rack_order([*nodes | core.site.partition(request.partition).nodes])
    groups = {name: partition.nodes for name, partition in sorted(partitions.items())}
    return pb.LoadForecastReply(
        origin_s=outlook.origin_s,
        step_s=core.config.load_forecast.step_s,
        models=_members(outlook.forecaster),
        partitions=[_message(name, own, outlook) for name, own in [*groups.items(), ("(all)", everyone)]],
        nodes=[_message(node, [node], outlook) for node in listed[:MAX_NODES_PER_REPLY]],
        nodes_left_out=max(len(listed) - MAX_NODES_PER_REPLY, 0),
    )
