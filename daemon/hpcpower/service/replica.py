"""Core's end of the submit process. Nothing that goes wrong over there may stall core."""

import contextlib
import pickle
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

from hpcpower.app.annotate import Surroundings
from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.submission import Submitted
from hpcpower.predict.predictor import Predictor
from hpcpower.predict.updates import Update
from hpcpower.service.children import Child
from hpcpower.service.submit import COLLECT, RETIRE, Start

START_TIMEOUT_S = 120
ANSWER_TIMEOUT_S = 15


class _Process:
    def __init__(self, child: Child, start: Start) -> None:
        self._child = child
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._asking = threading.Lock()
        self.send(start)
        threading.Thread(target=self._write, name="replica", daemon=True).start()

    def send(self, message: object) -> None:
        """Pickled now, while the caller's lock keeps it from changing."""
        if self.alive:
            self._outbox.put(pickle.dumps(message))

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while message := self._outbox.get():
                self._child.pipe.send_bytes(message)

    @property
    def alive(self) -> bool:
        return self._child.process.poll() is None

    def receive(self, timeout_s: float) -> object:
        with contextlib.suppress(EOFError, OSError):
            if self._child.pipe.poll(timeout_s):
                return self._child.pipe.recv()
        self.end()
        return UnavailableError("the submit process has died or hung")

    def collect(self, word: str) -> list[Submitted]:
        found: list[Submitted] = []
        with self._asking:
            self.send(word)
            while isinstance(part := self.receive(ANSWER_TIMEOUT_S), list) and part:
                found += part
        return found

    def end(self) -> None:
        self._child.kill()
        self._outbox.put(b"")


class SubmitReplica:
    def __init__(self, socket: Path, gid: int | None, starter: Executor) -> None:
        self._socket, self._gid, self._starter = socket, gid, starter
        self._process: _Process | None = None
        self._left_over: list[Submitted] = []

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.alive

    def replace(self, predictor: Predictor, around: Surroundings) -> None:
        """A new process loads the predictor and takes over the socket, while the old one goes on answering."""
        child = self._starter.submit(Child, "hpcpower.service.submit").result()
        process = _Process(child, Start(predictor, around, self._socket, self._gid))
        failure = process.receive(START_TIMEOUT_S)
        # Also after a failure: the old one's predictor is no longer the one that core updates.
        self.retire()
        if isinstance(failure, Exception):
            process.end()
            raise failure
        self._process = process

    def send(self, update: Update | Surroundings) -> None:
        if self._process:
            self._process.send(update)

    def submissions(self) -> Sequence[Submitted]:
        found, self._left_over = self._left_over, []
        return found + (self._process.collect(COLLECT) if self._process else [])

    def retire(self) -> None:
        process, self._process = self._process, None
        if process:
            self._left_over += process.collect(RETIRE)
            process.end()
