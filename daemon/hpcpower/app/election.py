"""This daemon's candidacy, where several share one store."""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Iterator

from hpcpower.app.config import Config
from hpcpower.app.core import Core
from hpcpower.domain.errors import HpcpowerError, UnavailableError
from hpcpower.store import election
from hpcpower.store.database import Database

TERM_S = 9.0
RENEW_S = 1.0
# We stop acting this long before another may start, which covers a command that is already on its way.
MARGIN_S = 2.0


def seat_of(config: Config) -> str:
    """Names a daemon across its restarts."""
    return f"{socket.gethostname()}:{config.state_dir}"


class Election:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._name = f"{seat_of(core.config)} {secrets.token_hex(4)}"
        self._until_s = 0.0 if core.store.database.shared else float("inf")
        # Rises whenever a term does not follow on from the last: another may have acted in between.
        self.tenure = 0

    @property
    def won(self) -> bool:
        return _now_s() < self._until_s

    def require(self) -> None:
        if not self.won:
            raise UnavailableError("this daemon is standing by; the acting one takes changes and samples")

    @contextlib.contextmanager
    def standing(self) -> Iterator[None]:
        database = self._core.store.database
        if not database.shared:
            yield
            return
        database.fence = lambda connection: election.fence(connection, self._name)
        stop = threading.Event()

        def campaign() -> None:
            while not stop.wait(RENEW_S):
                self._claim()

        self._claim()
        thread = threading.Thread(target=campaign, name="election", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self._until_s = 0.0
            with contextlib.suppress(HpcpowerError):
                election.resign(database, self._name)

    def _claim(self) -> None:
        asked_s = _now_s()
        with self._core.attempt("election"):
            if election.claim(self._core.store.database, self._name, TERM_S):
                self.tenure += not self.won
                self._until_s = asked_s + TERM_S - MARGIN_S
            else:
                self._until_s = 0.0


def _now_s() -> float:
    """Counts on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def another_acts(config: Config) -> bool:
    """For the watchdog. With the database down, nobody can."""
    if config.store_url is None:
        return False
    try:
        with contextlib.closing(Database(config.store_url.get_secret_value())) as database:
            holder = election.elected(database)
    except UnavailableError:
        return False
    return holder is not None and holder.rpartition(" ")[0] != seat_of(config)
