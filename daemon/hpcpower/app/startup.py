"""Takes ownership of the store for the daemon."""

import contextlib
import time
from collections.abc import Iterator

from hpcpower.app.config import Config
from hpcpower.app.core import Core
from hpcpower.app.live import Apart, Live, Replica
from hpcpower.app.scheduler import open_scheduler
from hpcpower.domain.errors import UnavailableError
from hpcpower.store.folder import StateFolder, make_folder

# A command that works on the store directly may be just finishing.
OWNER_WAIT_S = 3


@contextlib.contextmanager
def open_live(config: Config, replica: Replica, apart: Apart) -> Iterator[tuple[Core, Live]]:
    folder = StateFolder(config.state_dir)
    for path in (folder.path, config.submit_socket.parent, config.admin_socket.parent):
        make_folder(path)
    deadline_s = time.monotonic() + OWNER_WAIT_S
    # The note in the lock tells hpcpowerctl where to find us.
    while not (lock := folder.lock(folder.owner_lock, str(config.admin_socket.absolute()))):
        if time.monotonic() > deadline_s:
            raise UnavailableError(f"another hpcpowerd or hpcpowerctl is using {folder.path}")
        time.sleep(0.1)
    with lock:
        core = Core(config)
        with contextlib.closing(core.store.database):
            live = Live(core, open_scheduler(config), replica, apart)
            with live.election.standing():
                yield core, live
                live.stop()
