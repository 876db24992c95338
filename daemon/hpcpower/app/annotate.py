"""Answers a submission. This is the hot path: no database, no I/O, nothing that waits."""

from collections.abc import Callable, Mapping
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from hpcpower.budget.placement import preferred_feature
from hpcpower.budget.reservation import bound_w
from hpcpower.domain.budget import MAX_BUDGET_W
from hpcpower.domain.hardware import Hardware, Machine
from hpcpower.domain.job import Request
from hpcpower.domain.note import new_token, write_note
from hpcpower.domain.prediction import Prediction
from hpcpower.domain.site import Site
from hpcpower.domain.submission import MAX_SCRIPT_BYTES, Ask, Submitted, resolve
from hpcpower.predict.predictor import Predictor
from hpcpower.predict.tokens import script_tokens
from hpcpower_proto.v1.submit_pb2 import Annotation, Submission

Predict = Callable[[Request, float, Hardware], Prediction]

_texts = attrgetter(*Ask._fields[:5])
_numbers = attrgetter(*Ask._fields[5:])


class Surroundings(NamedTuple):
    site: Site
    machine: Machine
    classes: Mapping[str, float]
    # False while the model has learnt from components alone: its figures lack the rest of the node.
    whole_node_labels: bool = True


class Answer(NamedTuple):
    reserve_w: float
    request: Request
    prediction: Prediction


def requests_of(submission: Submission, site: Site) -> list[Request]:
    ask = Ask._make((*(text.decode(errors="replace") for text in _texts(submission)), *_numbers(submission)))
    return resolve(ask, site, script_tokens(submission.script[:MAX_SCRIPT_BYTES]))


def starting_w(request: Request, prediction: Prediction, around: Surroundings) -> float:
    hardware = around.machine.hardware(request.partition)
    if around.whole_node_labels:
        return bound_w(request, prediction, hardware)
    return hardware.above_idle_w(request, hardware.peak_node_w(request) * hardware.share(request))


def answer(requests: list[Request], predict: Predict, around: Surroundings, now_s: float) -> Answer:
    """Of several partitions, for the one where the job would draw most."""
    answers = []
    for request in requests:
        prediction = predict(request, now_s, around.machine.hardware(request.partition))
        answers.append(Answer(starting_w(request, prediction, around), request, prediction))
    return max(answers, key=attrgetter("reserve_w"))


def annotate(
    submission: Submission, predictor: Predictor, around: Surroundings, now_s: float
) -> tuple[Annotation, Submitted]:
    requests = requests_of(submission, around.site)
    reserve_w, request, prediction = answer(requests, predictor.predict, around, now_s)
    token = new_token()
    annotation = Annotation(
        note=write_note(prediction, token),
        reserve_w=min(max(ceil(reserve_w), 1), MAX_BUDGET_W),
        min_node_w=prediction.min_node_w,
        avg_node_w=prediction.avg_node_w,
        max_node_w=prediction.max_node_w,
        upper_node_w=prediction.upper_node_w,
    )
    if around.classes and len(requests) == 1:
        partition = around.site.partition(request.partition)
        annotation.prefer = preferred_feature(around.classes, request, prediction.avg_node_w, partition)
    return annotation, Submitted(token, now_s, request)
