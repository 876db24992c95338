"""Predictions on request, and the reasons for them."""

from hpcpower.app import annotate, jobs
from hpcpower.app.caller import Caller
from hpcpower.app.core import Core
from hpcpower.app.messages import prediction_message, request_message
from hpcpower.app.models import surroundings
from hpcpower.domain.errors import DeniedError, InputError
from hpcpower_proto.v1 import admin_pb2 as pb
from hpcpower_proto.v1.submit_pb2 import Submission


def predict(core: Core, submission: Submission, caller: Caller) -> pb.PredictReply:
    requests, partitions = annotate.requests_of(submission, core.site), core.site.partitions
    # A prediction for someone else would tell what their jobs draw.
    if not caller.admin and requests[0].user != caller.name:
        raise DeniedError(f"{caller.name} may ask only for their own predictions")
    if submission.partition and partitions and requests[0].partition not in partitions:
        raise InputError(f"there is no partition {requests[0].partition!r}; there are {', '.join(partitions)}")
    with core.lock:
        reserve_w, request, prediction = annotate.answer(
            requests, core.engine.learner.predict, surroundings(core), core.clock()
        )
    return pb.PredictReply(
        prediction=prediction_message(prediction),
        request=request_message(request),
        reserve_w=reserve_w,
        energy_j=prediction.energy_j(request.nodes),
    )


def explain(core: Core, query: pb.JobQuery, caller: Caller) -> pb.ExplainReply:
    if not query.job_id:
        raise InputError("give a job id")
    record = jobs.find(core, query, caller)[0]
    job = record.job
    with core.lock:
        hardware, learner = core.machine.hardware(job.request.partition), core.engine.learner
        learner.predict(job.request, core.clock(), hardware)  # embeds the request, for the models that need it
        found = learner.predictor.explain(job.request, core.clock(), hardware, job.key.submit_s)
    return pb.ExplainReply(
        job=jobs.described(core, record),
        now=prediction_message(found.prediction),
        similar=[
            pb.SimilarJob(
                job_id=each.key.job_id,
                name=each.name,
                user=each.user,
                nodes=each.nodes,
                avg_node_w=each.avg_node_w,
                similarity=each.similarity,
            )
            for each in found.similar
            if each.key != job.key and (caller.admin or each.user == caller.name)
        ],
        sources=[pb.Influence(name=name, weight=weight) for name, weight in found.sources],
        fields=[pb.Influence(name=name, weight=weight) for name, weight in found.fields],
    )
