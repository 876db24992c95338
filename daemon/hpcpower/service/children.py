"""The daemon's other processes. Each is a fresh interpreter at the end of a private pipe, and ends when it closes."""

import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection


class Child:
    def __init__(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-P", "-c", f"from {module} import main; main()", str(theirs.fileno())]
            self.process = subprocess.Popen(argv, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        self.pipe = Connection(ours.detach())

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def pipe_to_core() -> Connection:
    # Ctrl-C and systemd signal the whole group, but core decides when we end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    return Connection(int(sys.argv[1]))
