"""Keeps the node's limits in step with the daemon's leases."""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hpcpower_collector.caps.ledger import Ledger
from hpcpower_collector.caps.plan import Holding, Range, divide
from hpcpower_collector.config import Config
from hpcpower_collector.errors import CollectorError
from hpcpower_collector.system import Clock, Problem, log
from hpcpower_proto.v1 import telemetry_pb2 as pb

_RETRY_S = 10.0
_DEAD_BAND = 0.02  # a limit is not raised for less than this, which is only noise in the readings


class _Lease(NamedTuple):
    target_w: float
    until_s: float
    needs_w: Mapping[str, float]


class Capper:
    """Other threads hand it leases and holdings. Only step() touches a device, since that can block."""

    def __init__(self, config: Config, ledger: Ledger, clock: Clock) -> None:
        self.states: list[pb.CapState] = []
        self.capped_jobs: frozenset[str] = frozenset()
        self._config = config
        self._ledger = ledger
        self._clock = clock
        self._leases: dict[str, _Lease] = {}
        self._holdings: Mapping[str, Holding] = {}
        self._applied: dict[str, tuple[str, float]] = {}  # device: job, limit
        self._unrestored = True  # an earlier run may have left some
        self._problem = Problem("caps")
        self._wake = threading.Event()
        self._stopping = False

    def set_leases(self, leases: Iterable[pb.CapLease]) -> None:
        now_s, before = self._clock(), self._leases
        self._leases = {
            lease.job_id: _Lease(
                lease.target_w,
                now_s + min(lease.lease_s, self._config.max_lease_s),
                {uuid: math.ceil(need_w) for uuid, need_w in lease.gpu_need_w.items() if 0 <= need_w < math.inf},
            )
            for lease in leases
            if self._config.allow_caps and 0 < lease.target_w < math.inf and lease.lease_s > 0
        }
        if before or self._leases:
            self._wake.set()

    def set_holdings(self, holdings: Mapping[str, Holding]) -> None:
        self._holdings = holdings
        if self._leases:
            self._wake.set()

    def run(self) -> None:
        try:
            while not self._stopping:
                self._wake.wait(self.step())
                self._wake.clear()
        finally:
            self.restore(self._ledger.devices())

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def step(self) -> float | None:
        """Returns the seconds until it must run again even if nothing changes."""
        now_s = self._clock()
        leases = {job_id: lease for job_id, lease in self._leases.items() if lease.until_s > now_s}
        states = [self._apply(job_id, lease) for job_id, lease in leases.items()]
        kept = {limit.device for state in states for limit in state.limits}
        self._unrestored = bool(self.restore(self._ledger.devices() - kept))
        self.states = states
        self.capped_jobs = frozenset(job_id for job_id, _ in self._applied.values())
        waits_s = [lease.until_s - now_s for lease in leases.values()] + [_RETRY_S] * self._unrestored
        return min(waits_s, default=None)

    def restore(self, devices: Iterable[str]) -> list[str]:
        """Returns what went wrong."""
        problems = []
        for device in sorted(devices):
            try:
                self._ledger.restore(device)
                if self._applied.pop(device, None):
                    log.info("%s has its original limit again", device)
            except CollectorError as error:
                problems.append(str(error))
        self._problem.set("; ".join(problems))
        return problems

    def _apply(self, job_id: str, lease: _Lease) -> pb.CapState:
        state = pb.CapState(job_id=job_id, target_w=lease.target_w)
        if (holding := self._holdings.get(job_id)) is None:
            state.problem = "the job is not on this node"
            return state
        problems: list[str] = []
        originals, ranges = self._survey([*holding.gpu_w, *holding.package_w], problems)
        if holding.power_w is None:
            problems.append("the job's power is not measured, so its limits are not adjusted")
            limits = {d: watts for d, (job, watts) in self._applied.items() if job == job_id and d in ranges}
        else:
            limits, state.expected_w = divide(lease.target_w, holding.power_w, holding, ranges, lease.needs_w)
        for device, watts in limits.items():
            try:
                limit_w = self._lower(job_id, device, watts)
                state.limits.add(device=device, limit_w=limit_w, original_w=originals[device])
            except CollectorError as error:
                problems.append(str(error))
                state.ClearField("expected_w")
        if not ranges and not problems:
            problems.append("the job has no GPU or CPU package to itself")
        state.problem = "; ".join(problems)
        return state

    def _survey(self, devices: list[str], problems: list[str]) -> tuple[dict[str, float], dict[str, Range]]:
        originals, ranges = {}, {}
        for device in devices:
            try:
                originals[device] = self._ledger.original_w(device)
                ranges[device] = self._ledger.open_limit(device).range(originals[device])
            except CollectorError as error:
                problems.append(str(error))
        return originals, ranges

    def _lower(self, job_id: str, device: str, watts: float) -> float:
        limit_w = self._ledger.open_limit(device).get_w()
        if device not in self._applied or not limit_w <= watts <= limit_w * (1 + _DEAD_BAND):
            limit_w = self._ledger.lower(device, watts)
        if device not in self._applied:
            log.info("%s is capped at %g W for job %s", device, limit_w, job_id)
        self._applied[device] = job_id, limit_w
        return limit_w
