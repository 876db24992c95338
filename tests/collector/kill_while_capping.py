"""Caps, changes the cap and restores it in a child, killed before its nth line of limit handling, for every n.

It is a program of its own because forking is not safe once gRPC has started threads.
"""

import ctypes
import itertools
import json
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpcpower_collector.agent import open_ledger
from hpcpower_collector.caps.capper import Capper
from hpcpower_collector.caps.plan import Holding
from hpcpower_collector.config import Config
from hpcpower_proto.v1 import telemetry_pb2 as pb
from support.nvml import FakeGpus
from support.sysfs import FakeSysfs

folder, library = map(Path, sys.argv[1:])
ctypes.CDLL(str(library))
gpus, sysfs = FakeGpus(folder, library, 1), FakeSysfs(folder / "sys", sockets=1)
os.environ.update(gpus.env)
config = Config(sysfs_root=sysfs.root, state_dir=folder / "state", allow_caps=True)


def new_capper():
    return Capper(config, open_ledger(config), lambda: 0)


def cap_until_line(last):
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_name in ("lower", "restore", "_save", "_set", "_sync", "set_w") else None

    capper = new_capper()
    capper.set_holdings({"1": Holding(600, {gpus.uuids[0]: 390}, {"package-0": 200})})
    sys.settrace(trace)
    for targets_w in ([400], [250], []):
        capper.set_leases([pb.CapLease(job_id="1", target_w=watts, lease_s=60) for watts in targets_w])
        capper.step()


def lowered():
    return (gpus.limits_w()[0], sysfs.packages[0].limit_w()) != (400, 250)


outcome = {"kills": 0, "kills_with_a_lowered_limit": 0, "not_restored": []}
for line in itertools.count():
    if (child := os.fork()) == 0:
        cap_until_line(line)
        os._exit(0)
    if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
        break
    outcome["kills"] += 1
    outcome["kills_with_a_lowered_limit"] += lowered()
    new_capper().step()
    if lowered():
        outcome["not_restored"].append(line)
print(json.dumps(outcome))
