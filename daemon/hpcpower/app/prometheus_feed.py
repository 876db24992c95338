"""Feeds the daemon from a site's Prometheus, for the nodes that have no collector."""

import functools
import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from hpcpower.app.core import Core
from hpcpower.app.ingest import MAX_NAME_CHARS
from hpcpower.app.live import Live
from hpcpower.app.outcomes import COLLECTOR_MEMORY_S
from hpcpower.app.prometheus_feed_samples import Figures, Stay, node_samples, sensor_state
from hpcpower.app.prometheus_feed_settings import INTERVAL
from hpcpower.domain.errors import HpcpowerError, InputError
from hpcpower.domain.job import JobState, Request, clean_text
from hpcpower.formats.slurm_fields import expand_nodes
from hpcpower.meters.prometheus import Prometheus, Series
from hpcpower.store.usage import NodeRun, UsageStore
from hpcpower_proto.v1 import telemetry_pb2 as pb

STREAM = "prometheus"
NODE_QUERIES = ("node_w", "cpu_w", "cpu_pct", "memory_pct")
GPU_QUERIES = ("gpu_w", "gpu_util_pct")
NODES_PER_WRITE = 500
# After this long without one of its sensors, a node is taken to have lost that part for good.
PARTS_MEMORY_S = 86400


@dataclass(frozen=True)
class _Cursor:
    fed_until_s: int


class Feed:
    def __init__(self, core: Core, live: Live) -> None:
        self._core, self._live = core, live
        self._settings = settings = core.config.prometheus
        self._source = Prometheus(settings.url or "", settings.timeout_s, settings.token_file, settings.ca_file)
        self._store = UsageStore(core.store.database)
        self._last: tuple[int, Mapping[str, Figures]] = (0, {})
        self._most_parts: dict[str, tuple[int, int]] = {}  # by node: how many, and when

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(min(self._settings.interval_s / 4, 5)):
            with self._core.attempt("prometheus"):
                self.catch_up(stop)

    def catch_up(self, stop: threading.Event) -> None:
        """After an outage it goes back as far as ended jobs still wait for their samples."""
        core, length_s = self._core, self._settings.interval_s
        if not self._live.acting:
            return
        # Who ran where is known only up to the last look at the queue.
        known_s = math.inf if core.config.scheduler.kind == "none" else self._live.tracker.polled_s or 0
        newest_s = int(min(core.clock() - self._settings.delay_s, known_s)) // length_s * length_s
        cursor = core.store.documents.get("prometheus", _Cursor) or _Cursor(newest_s - length_s)
        # Never an interval that overlaps one already fed, also when interval_s has been changed.
        oldest_s = max(cursor.fed_until_s, newest_s - length_s - int(core.config.telemetry.label_wait_s), 0)
        for to_s in range(math.ceil(oldest_s / length_s + 1) * length_s, newest_s + 1, length_s):
            if stop.is_set() or not self._live.acting:
                return
            self.feed(to_s, behind=to_s < newest_s)
            core.store.documents.put("prometheus", _Cursor(to_s))

    def feed(self, to_s: int, *, behind: bool = False) -> None:
        """The interval that ends at `to_s`."""
        core, length_s = self._core, self._settings.interval_s
        before = self._last[1] if self._last[0] == to_s - length_s else self._figures(to_s - length_s)
        now, stays = self._figures(to_s), self._stays(to_s - 2 * length_s, to_s)
        self._last = to_s, now
        # A collector's samples would be added to ours, also those that it sends late.
        collected = self._store.nodes_heard(core.clock() - COLLECTOR_MEMORY_S, except_stream=STREAM)
        fed = {node for node in stays if node in self._live.ingest.nodes and node in core.node_states}
        requests, now_s = [], core.clock()
        for node in {*now, *fed} - collected:
            figures = now.get(node, Figures())
            samples = node_samples(figures, before.get(node, Figures()), stays.get(node, ()), to_s, length_s)
            # Of a node with no series, all that there is to tell is that a job has left it.
            if node in now or any(job.last for sample in samples for job in sample.jobs):
                request = pb.ReportRequest(node=node, stream_id=STREAM, sent_at=now_s, samples=samples)
                request.backlog_samples = int(behind or node not in now)
                request.sensors.append(sensor_state(figures))
                requests.append(request)
        for at in range(0, len(requests), NODES_PER_WRITE):
            self._live.ingest.take(requests[at : at + NODES_PER_WRITE], now_s)

    def _stays(self, from_s: int, to_s: int) -> Mapping[str, list[Stay]]:
        # Between rounds, when the store has all that the last look at the queue showed.
        with self._live.turn:
            runs = self._store.on_nodes(from_s, to_s)
        stays = defaultdict(list)
        for run in runs:
            end_s = math.inf if run.end_s is None else run.end_s
            suspended = run.state == JobState.SUSPENDED
            stay = Stay(run.node_job_id or "", run.start_s, end_s, self._share(run), run.gpus > 0, suspended)
            for node in expand_nodes(run.node_list):
                stays[node].append(stay)
        return stays

    def _share(self, run: NodeRun) -> float:
        hardware = self._core.machine.hardware(run.partition)
        if "end-unseen" in (run.flags or ""):
            return 0.0
        return hardware.share(Request(nodes=run.nodes, cpus=run.cpus, gpus=run.gpus, exclusive=run.exclusive))

    def _figures(self, to_s: int) -> dict[str, Figures]:
        figures: dict[str, Figures] = defaultdict(Figures)
        named = functools.cache(functools.partial(node_of, self._settings.node_pattern, self._core.node_states))
        stranger = None
        for name, series in self._results(to_s):
            label = series.labels.get(self._settings.node_label, "")
            if (node := named(label)) is None:
                stranger = label
            elif name in GPU_QUERIES:
                # DCGM repeats a GPU's whole power for each of its MIG slices.
                values, gpu = getattr(figures[node], name), clean_text(series.labels.get(self._settings.gpu_label, ""))
                values[gpu] = max(values.get(gpu, 0.0), series.value)
                if not gpu:
                    raise InputError(f"{name} gives a series without the label {self._settings.gpu_label}")
            elif getattr(figures[node], name) is None and name not in figures[node].doubled:
                setattr(figures[node], name, series.value)
            else:
                setattr(figures[node], name, None)
                figures[node].doubled.append(name)
        self._check_parts(figures, to_s)
        measured = any(each.node_w is not None or each.parts or each.doubled for each in figures.values())
        self._core.set_problem("prometheus series", None if measured else self._nothing_found(stranger))
        return dict(figures)

    def _results(self, to_s: int) -> Iterator[tuple[str, Series]]:
        for name in (*NODE_QUERIES, *GPU_QUERIES):
            promql = getattr(self._settings, name).replace(INTERVAL, f"{self._settings.interval_s}s")
            try:
                found = self._source.query(promql, to_s) if promql.strip() else []
            except HpcpowerError as error:
                raise type(error)(f"{name}: {error}") from error
            yield from ((name, series) for series in found if series.value >= 0)

    def _check_parts(self, figures: Mapping[str, Figures], to_s: int) -> None:
        """With one of its exporters down, the sum of a node's components would be too low."""
        for node, each in figures.items():
            most, seen_s = self._most_parts.get(node, (0, 0))
            each.parts_missing = "cpu_w" in each.doubled or (each.parts < most and to_s - seen_s < PARTS_MEMORY_S)
            if not each.parts_missing:
                self._most_parts[node] = each.parts, to_s

    def _nothing_found(self, stranger: str | None) -> str:
        if stranger is None:
            return "prometheus: no query gives power; check the queries, and that interval_s spans two scrapes"
        return (
            f"prometheus: no power series names a node of the scheduler (one has {self._settings.node_label}="
            f"{clean_text(stranger)!r}); check node_label and node_pattern"
        )


def node_of(pattern: str, nodes: Collection[str], label: str) -> str | None:
    """The scheduler's name for the node that a label means; any name, where there is no scheduler."""
    found = re.fullmatch(pattern, label[: 4 * MAX_NAME_CHARS])
    name = found[1] if found else None
    if not nodes:
        return name if name and len(name) <= MAX_NAME_CHARS and name.isprintable() else None
    return next((each for each in (label.partition(":")[0], name) if each in nodes), None)


def start_feed(core: Core, live: Live) -> Callable[[], None]:
    """Returns what stops it. It has a thread of its own, so that a slow Prometheus never delays the round."""
    if core.config.prometheus.url is None:
        return lambda: None
    stop = threading.Event()
    thread = threading.Thread(target=Feed(core, live).run, args=(stop,), name="prometheus", daemon=True)
    thread.start()

    def end() -> None:
        stop.set()
        thread.join(2)

    return end
