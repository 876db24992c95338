"""The daemon's metrics. No label names a job, a user or a node, so their number does not grow with the cluster."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hpcpower.app.core import Core
from hpcpower.app.live import Live
from hpcpower.app.messages import as_dict
from hpcpower.app.metrics_overview import glance

PREFIX = "hpcpower_"
WHOLE_MACHINE_LABEL = "(machine)"  # no domain can have this name

# By field of the overview: the name, the factor to base units, and the meaning.
_PLAIN = {
    "polled_s": ("last_poll_timestamp_seconds", 1, "When the scheduler's queue was last read."),
    "waiting_jobs": ("jobs_waiting_for_power", 1, "Pending jobs that the free watts do not admit."),
    "never_fit_jobs": ("jobs_over_budget", 1, "Pending jobs that need more than the whole budget."),
    "capped_jobs": ("jobs_capped", 1, "Running jobs under a power cap."),
    "power_w": ("power_watts", 1, "At the metering point; a job without a reading counts at its reservation."),
    "guard_w": ("guard_watts", 1, "The guard band."),
    "scored_jobs": ("prediction_scored_jobs", 1, "Recently finished jobs that the next two figures rest on."),
    "mape_pct": ("prediction_error_ratio", 0.01, "Mean absolute error of predicted watts, over the measured."),
    "bound_coverage": ("prediction_bound_coverage_ratio", 1, "The share of jobs within their 95% bound."),
}
_BY_DOMAIN = {
    "budget": "The standing budget.",
    "allowed": "The budget now: lower in a window, and on the way back from one.",
    "fixed": "Idle nodes and the load outside them.",
    "reserved": "Held by running jobs, above idle.",
    "free": "Left for jobs to start with.",
}
_FORECASTS = {
    "power": "The forecast mean over the horizon.",
    "lower": "The lower end of its 90% band.",
    "upper": "The upper end of its 90% band.",
}
_COUNTS = {
    "submissions": "Submissions answered.",
    "samples": "Node samples received.",
    "job_updates": "Changes to jobs asked of the scheduler.",
    "refused_updates": "Changes to jobs that the scheduler refused.",
}

Samples = Iterable[tuple[Mapping[str, str], float | None]]


def _gauge(name: str, meaning: str, samples: Samples) -> Metric:
    """What is not known is left out, never 0."""
    family = GaugeMetricFamily(PREFIX + name, meaning)
    for labels, value in samples:
        if value is not None:
            family.add_sample(family.name, dict(labels), value)
    return family


def _by(label: str, values: Mapping[str, float | None]) -> Samples:
    return (({label: name}, value) for name, value in values.items())


class DaemonMetrics(Collector):
    """Asks neither the store nor the scheduler, so it answers when they do not."""

    def __init__(self, core: Core, live: Live) -> None:
        self._core, self._live = core, live
        self._version = version("hpcpower")

    def collect(self) -> Iterator[Metric]:
        core, live = self._core, self._live
        now = as_dict(glance(core, live))
        about = {"version": self._version, "scheduler": core.config.scheduler.kind, "cluster_name": now["cluster"]}
        yield _gauge("info", "Always 1.", [(about, 1)])
        yield _gauge("acting", "1 on the daemon that acts, 0 on a standby.", [({}, now["acting"])])
        yield _gauge("problem", "1 for each problem in `status`.", _by("subject", dict.fromkeys(now["problems"], 1)))
        yield _gauge("problems", "How many problems `status` shows.", [({}, len(now["problems"]))])
        for name, meaning in _COUNTS.items():
            yield CounterMetricFamily(PREFIX + name, meaning, core.counts[name])
        # A standby's view of the machine is stale, and sums over both daemons would count it twice.
        if not now["acting"]:
            return
        modes = {mode: mode in now["mode"] for mode in ("annotate", "shadow", "enforce", "disabled")}
        yield _gauge("mode", "1 for each mode that a partition is in.", _by("mode", modes))
        yield _gauge("round_duration_seconds", "How long the last round took.", [({}, live.round_s)])
        for field, (name, factor, meaning) in _PLAIN.items():
            yield _gauge(name, meaning, [({}, None if now[field] is None else now[field] * factor)])
        jobs = {state: now[f"{state}_jobs"] for state in ("pending", "running")}
        yield _gauge("jobs", "Jobs in the queue, with each task of an array.", _by("state", jobs))
        nodes = {state: now[f"{state}_nodes"] for state in ("reporting", "silent")}
        yield _gauge("nodes", "Nodes that report, and powered ones that have ceased to.", _by("state", nodes))
        yield _gauge("nodes_troubled", "Reporting nodes with a failed sensor or cap.", [({}, now["troubled_nodes"])])
        measured = {"node": now["measured_w"], "components": now["components_w"]}
        yield _gauge("measured_watts", "The sum over reporting nodes, for each scope.", _by("scope", measured))
        for name, meaning in _BY_DOMAIN.items():
            watts = {domain["name"] or WHOLE_MACHINE_LABEL: domain[f"{name}_w"] for domain in now["domains"]}
            yield _gauge(f"{name}_watts", meaning, _by("domain", watts))
        forecasts = live.forecasting.gauges()
        for kind, meaning in _FORECASTS.items():
            name = f"forecast_{kind}_watts"
            watts = {labels["domain"] or WHOLE_MACHINE_LABEL: w for of, labels, w in forecasts if of == PREFIX + name}
            yield _gauge(name, meaning, _by("domain", watts))
