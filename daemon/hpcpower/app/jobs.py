"""Looking up jobs. An ordinary user finds only their own."""

from hpcpower.app.caller import Caller
from hpcpower.app.core import Core
from hpcpower.app.messages import job_message, prediction_message
from hpcpower.app.outcomes import window_span
from hpcpower.domain.errors import DeniedError, InputError, NotFoundError
from hpcpower.domain.job import JobState
from hpcpower.engine.curves import coarsened, measure
from hpcpower.store.jobs import Record
from hpcpower_proto.v1 import admin_pb2 as pb

DEFAULT_LIMIT = 50
MAX_LIMIT = 50_000
MAX_CURVES = 20
MAX_CURVE_POINTS = 20_000


def find(core: Core, query: pb.JobQuery, caller: Caller) -> list[Record]:
    if query.user not in ("", caller.name) and not caller.admin:
        raise DeniedError(f"{caller.name} may see only their own jobs")
    if query.limit > MAX_LIMIT:
        raise InputError(f"at most {MAX_LIMIT:,} jobs can be listed at once")
    user = query.user if caller.admin else caller.name
    records = core.store.jobs.search(
        user=user, job_id=query.job_id, state=query.state, limit=query.limit or DEFAULT_LIMIT
    )
    if query.job_id and not records:
        # The same words whether it is absent or another user's.
        raise NotFoundError(f"no job {query.job_id!r} is known" + ("" if caller.admin else f" of {caller.name}"))
    return records


def described(core: Core, record: Record) -> pb.Job:
    job, message = record.job, job_message(record.job)
    message.flags.extend(sorted(record.flags))
    if record.prediction:
        message.predicted.CopyFrom(prediction_message(record.prediction))
    if record.energy_j is not None:
        message.energy_j = record.energy_j
    elif job.label and job.runtime_s:
        message.energy_j = job.label.avg_node_w * job.request.nodes * job.runtime_s
    if core.live and job.state is not JobState.ENDED:
        if (watched := core.watched.get(job.key)) and (tracked := core.engine.active.get(job.key)):
            message.reason, message.reserve_w = watched.queued.reason, tracked.reserve_w
        reading = core.live.readings.get(job.key)
        if reading and reading.time_s >= core.clock() - core.config.control.stale_s:
            message.now_node_w = reading.node_w
    return message


def list_jobs(core: Core, query: pb.JobQuery, caller: Caller) -> pb.JobList:
    return pb.JobList(jobs=[described(core, record) for record in find(core, query, caller)])


def get_job(core: Core, query: pb.JobQuery, caller: Caller) -> pb.JobList:
    if not query.job_id:
        raise InputError("give a job id")
    records = find(core, query, caller)
    reply = pb.JobList(jobs=[described(core, record) for record in records])
    window_s = core.config.telemetry.window_s
    for record, message in zip(records[:MAX_CURVES], reply.jobs, strict=False):
        curve = core.store.curves.get(record.job.key)
        if curve is None and record.job.start_s and record.node_job_id:
            so_far = measure(
                record.job, core.store.curves.windows(*window_span(record, window_s, core.clock())), window_s
            )
            if (curve := so_far.curve) and so_far.energy_j:
                message.energy_j = so_far.energy_j
        if curve:
            curve = coarsened(curve, curve.step_s * (len(curve.node_w) // MAX_CURVE_POINTS + 1))
            message.curve.CopyFrom(pb.Curve(**curve._asdict()))
    return reply
