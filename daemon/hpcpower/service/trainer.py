"""The trainer process: started for one refit, at the lowest priority."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from hpcpower.app.config import Config
from hpcpower.app.core import Core
from hpcpower.app.log import set_up_logging
from hpcpower.domain.errors import HpcpowerError, UnavailableError
from hpcpower.service.children import Child, pipe_to_core

Result = TypeVar("Result")


class Trainer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._child: Child | None = None

    def run(self, work: Callable[[Core], Result]) -> Result:
        child = self._child = Child("hpcpower.service.trainer")
        try:
            # Not SCHED_IDLE: the kernel wakes others on such a core, where they can wait a whole tick.
            os.setpriority(os.PRIO_PROCESS, child.process.pid, 19)
            child.pipe.send((self._config, work))
            result: Result | HpcpowerError = child.pipe.recv()
        except (EOFError, OSError) as error:
            raise UnavailableError("the trainer ended without a model; see the daemon's log") from error
        finally:
            child.kill()
            child.pipe.close()
        if isinstance(result, HpcpowerError):
            raise result
        return result

    def stop(self) -> None:
        if self._child:
            self._child.kill()


def main() -> None:
    pipe = pipe_to_core()
    config, work = pipe.recv()
    set_up_logging(config.log_level, "trainer")

    def end_with_core() -> None:
        pipe.poll(None)
        os._exit(1)

    threading.Thread(target=end_with_core, daemon=True).start()
    try:
        pipe.send(work(Core(config)))
    except HpcpowerError as error:
        pipe.send(error)
