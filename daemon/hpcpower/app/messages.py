"""Domain values as the API's messages, and back."""

from typing import Any

from google.protobuf.message import Message

from hpcpower.domain.errors import InputError
from hpcpower.domain.job import (
    MAX_PLAUSIBLE_NODE_W,
    Job,
    JobState,
    Label,
    LabelSource,
    Request,
    RunKey,
    Scope,
    clean_text,
    normalise_request,
)
from hpcpower.domain.prediction import Prediction
from hpcpower_proto.v1 import admin_pb2 as pb


def request_message(request: Request) -> pb.JobRequest:
    return pb.JobRequest(**request._asdict())


def prediction_message(prediction: Prediction) -> pb.Prediction:
    return pb.Prediction(**prediction._asdict())


def job_message(job: Job) -> pb.Job:
    return pb.Job(
        **job.key._asdict(),
        request=request_message(job.request),
        state=job.state,
        start_s=job.start_s,
        end_s=job.end_s,
        measured=pb.Label(**job.label._asdict()) if job.label else None,
        node_list=job.node_list,
    )


def finished_job(message: pb.Job) -> Job:
    if not (message.job_id and message.HasField("start_s") and message.start_s <= message.end_s):
        raise InputError(f"job {message.job_id!r} needs an id, a start, and an end that is not before it")
    label = None
    if message.HasField("measured"):
        fields = as_dict(message.measured)
        if not 0 < fields["avg_node_w"] <= MAX_PLAUSIBLE_NODE_W:
            raise InputError(f"job {message.job_id!r} has implausible watts")
        try:
            fields.update(source=LabelSource(fields["source"]), scope=Scope(fields["scope"]))
            label = Label(**fields)
        except ValueError as error:
            raise InputError(f"job {message.job_id!r}: {error}") from error
    asked = as_dict(message.request)
    asked["script_tokens"] = tuple(map(clean_text, asked["script_tokens"]))
    return Job(
        RunKey(message.cluster, message.job_id, message.submit_s, message.attempt),
        normalise_request(**asked),
        JobState.ENDED,
        message.start_s,
        message.end_s,
        label,
        message.node_list,
    )


def as_dict(message: Message) -> dict[str, Any]:
    """Unlike protobuf's JSON form, keeps 64-bit numbers as numbers and shows what is absent as None."""
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value = dict(value)
        elif field.is_repeated:
            value = [as_dict(each) for each in value] if field.message_type else list(value)
        elif field.message_type:
            value = as_dict(value)
        fields[field.name] = value
    return fields
