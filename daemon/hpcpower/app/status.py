"""The daemon at a glance, and its nodes. This loads no model."""

import contextlib
from collections import Counter
from importlib.metadata import version

from google.protobuf.json_format import Parse, ParseError

from hpcpower.app.caller import Caller
from hpcpower.app.core import Core
from hpcpower.domain.budget import WHOLE_MACHINE, Mode
from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.job import JobState
from hpcpower.store.jobs import Counts
from hpcpower_proto.v1 import admin_pb2 as pb
from hpcpower_proto.v1.telemetry_pb2 import POWER_SCOPE_NODE


def model_info(core: Core) -> pb.ModelInfo | None:
    if core.folder.model.exists() and "model" not in core.problems:
        with contextlib.suppress(FileNotFoundError, ParseError, UnicodeDecodeError):
            return Parse(core.folder.model_info.read_bytes(), pb.ModelInfo())
    return None


def status(core: Core, _request: pb.StatusRequest, caller: Caller) -> pb.StatusReply:
    counts, problems, disabled = Counts(0, 0), core.problems.copy(), core.disabled
    try:
        counts = core.store.jobs.counts()
    except UnavailableError as error:
        problems["store"] = str(error)
    modes = {
        core.budget.mode_of(name)
        for name in core.site.partitions or [""]
        if name != core.config.budget.holder_partition
    }
    reply = pb.StatusReply(
        version=version("hpcpower"),
        daemon_running=core.live is not None,
        cluster=core.site.cluster,
        scheduler=f"{core.config.scheduler.kind} {core.site.version}".strip(),
        stored_jobs=counts.jobs,
        labelled_jobs=counts.labelled,
        model=model_info(core),
        budget_w=core.budget.watts.get(WHOLE_MACHINE),
        mode="disabled" if disabled else ", ".join(mode for mode in Mode if mode in modes),
        problems=sorted(problems.values()) if caller.admin else [],
    )
    if live := core.live:
        states: Counter[JobState] = Counter()
        for watched in list(core.watched.values()):
            states[watched.queued.job.state] += watched.queued.tasks
        jobs, mape_pct, coverage = live.accuracy
        since_s = core.clock() - core.config.control.stale_s
        fresh = [
            report.sample
            for report in live.ingest.nodes.copy().values()
            if report.sample and report.sample_s >= since_s
        ]
        whole_w = [sample.node_w for sample in fresh if sample.scope == POWER_SCOPE_NODE]
        reply.MergeFrom(
            pb.StatusReply(
                forecasts=[f"{name}: {each.describe()}" for name, each in live.forecasters.items()],
                standing_by=not live.acting,
                started_s=live.started_s,
                polled_s=live.tracker.polled_s,
                pending_jobs=states[JobState.PENDING],
                running_jobs=states[JobState.RUNNING],
                accuracy=pb.Accuracy(jobs=jobs, mape_pct=mape_pct, bound_coverage=coverage) if jobs else None,
                reporting_nodes=len(fresh),
                measured_w=sum(whole_w) if whole_w else None,
            )
        )
    return reply


def list_nodes(core: Core, _query: pb.NodeQuery, caller: Caller) -> pb.NodeList:
    caller.require_admin()
    if core.live is None:
        raise UnavailableError("only a running daemon knows what the nodes report; start hpcpowerd")
    from hpcpower.app.ingest import SCOPES

    reports, since_s = core.live.ingest.nodes.copy(), core.clock() - core.config.control.stale_s
    started = [watched.queued for watched in list(core.watched.values()) if watched.queued.nodes]
    job_ids = {queued.node_job_id: queued.job.key.job_id for queued in started}
    nodes = []
    for name in sorted({*core.node_states, *reports}):
        node = pb.Node(name=name, stale=True)
        if report := reports.get(name):
            node = pb.Node(
                name=name,
                heard_s=report.heard_s,
                stale=report.sample_s < since_s,
                sensors=report.sensors,
                problems=report.problems,
                clock_offset_s=report.clock_offset_s,
            )
            if (sample := report.sample) and not node.stale:
                node.scope, node.gpus = SCOPES.get(sample.scope, ""), len(sample.gpus)
                node.jobs.extend(job_ids[job.job_id] for job in sample.jobs if job.job_id in job_ids)
                if sample.HasField("node_w"):
                    node.power_w = sample.node_w
        nodes.append(node)
    return pb.NodeList(nodes=nodes)
