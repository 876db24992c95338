"""Keeps the daemon's own work out of the way of submissions, for which the scheduler waits with its locks held."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor

CORE_NICENESS = 5


def give_way() -> Executor:
    """From now on this thread, and all that it starts, is nicer and stays off one CPU.

    Niceness alone is not enough: a task that wakes on a busy CPU can wait a whole tick.
    Linux keeps both settings by thread, so what the returned executor starts is free of them.
    """
    unhindered = ThreadPoolExecutor(1, "unhindered")
    cpus = sorted(unhindered.submit(os.sched_getaffinity, 0).result())
    if len(cpus) > 1:
        del cpus[os.getpid() % len(cpus)]  # so that several daemons on a host do not all choose alike
        os.sched_setaffinity(0, cpus)
    os.nice(CORE_NICENESS)
    return unhindered
