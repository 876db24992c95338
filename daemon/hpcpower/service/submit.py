"""The submit process: answers the plugin from a copy of the predictor, and touches no database."""

import gc
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import grpc

from hpcpower.app.annotate import Surroundings, annotate
from hpcpower.domain.errors import HpcpowerError
from hpcpower.domain.submission import Submitted
from hpcpower.predict.predictor import Predictor
from hpcpower.predict.updates import Update
from hpcpower.service.children import pipe_to_core
from hpcpower.service.sockets import add_health, listen
from hpcpower_proto.v1 import submit_pb2, submit_pb2_grpc

MAX_REQUEST_BYTES = 2**20
MAX_OPEN_CALLS = 64  # each holds a thread; a controller keeps one open
# Far past the plugin's deadline, yet short: an idle stream uses all of it, while core waits.
RETIRE_GRACE_S = 0.25
MAX_UNCOLLECTED = 200_000
# Submissions go to core in small parts, since pickling one holds the interpreter.
SUBMISSIONS_PER_PART = 50
COLLECT = "collect"
RETIRE = "retire"


class Start(NamedTuple):
    predictor: Predictor
    around: Surroundings
    socket: Path
    gid: int | None


class Submit(submit_pb2_grpc.SubmitServicer):
    def __init__(self, predictor: Predictor, around: Surroundings) -> None:
        self.predictor, self.around = predictor, around
        self.lock = threading.Lock()
        self.submitted: deque[Submitted] = deque(maxlen=MAX_UNCOLLECTED)

    def Annotate(self, request: submit_pb2.Submission, context: grpc.ServicerContext) -> submit_pb2.Annotation:
        with self.lock:
            annotation, submitted = annotate(request, self.predictor, self.around, time.time())
        self.submitted.append(submitted)
        return annotation

    def AnnotateEach(
        self, request_iterator: Iterator[submit_pb2.Submission], context: grpc.ServicerContext
    ) -> Iterator[submit_pb2.Annotation]:
        return (self.Annotate(request, context) for request in request_iterator)

    def take(self, update: Update | Surroundings) -> None:
        with self.lock:
            if isinstance(update, Surroundings):
                self.around = update
            else:
                self.predictor.apply(update)


def new_server(servicer: submit_pb2_grpc.SubmitServicer) -> grpc.Server:
    options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
    server = grpc.server(ThreadPoolExecutor(MAX_OPEN_CALLS), options=options)
    submit_pb2_grpc.add_SubmitServicer_to_server(servicer, server)
    add_health(server, "Submit")
    return server


def _follow(pipe: Connection, servicer: Submit, server: grpc.Server) -> None:
    while True:
        message = pipe.recv()
        if isinstance(message, str):
            if message == RETIRE:
                server.stop(RETIRE_GRACE_S).wait()
            left = len(servicer.submitted)
            for at in range(0, left, SUBMISSIONS_PER_PART):
                pipe.send([servicer.submitted.popleft() for _ in range(min(SUBMISSIONS_PER_PART, left - at))])
            pipe.send([])
        else:
            servicer.take(message)


def main() -> None:
    pipe = pipe_to_core()
    sys.setswitchinterval(0.0002)
    try:
        start: Start = pipe.recv()
        servicer = Submit(start.predictor, start.around)
        annotate(submit_pb2.Submission(), start.predictor, start.around, time.time())  # warms every cache
        # A full collection over the history would stall a submission past its deadline.
        gc.freeze()
        gc.set_threshold(700, 10, 10**9)
        server = new_server(servicer)
        try:
            listen(server, start.socket, start.gid)
            pipe.send(None)
            _follow(pipe, servicer, server)
        except HpcpowerError as error:
            pipe.send(error)
        finally:
            server.stop(None)  # an open stream's thread would keep this process alive after core has gone
    except (EOFError, ConnectionError):
        return
