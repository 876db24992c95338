"""The whole product at once: a private Slurm, the daemon, and real collectors on stand-in meters."""

import contextlib
import os
import pathlib
import re
from dataclasses import dataclass, field

from hpcpower.app.client import AdminClient
from hpcpower.app.config import Network
from hpcpower.app.messages import as_dict
from hpcpower.sandbox.daemon import PrivateDaemon
from hpcpower.sandbox.slurm import ACCOUNTING_PROGRAMS, PROGRAMS, PrivateSlurm
from hpcpower_proto.v1 import admin_pb2
from support.collector import running_collector, scratch_settings, write_config
from support.services import cgroups_alone, open_folder, require, require_root
from support.sysfs import acpi_meter

IDLE_W = 100
RATED_W = 500
NODES = ("n1", "n2", "n3", "n4")
# The defaults, with minutes turned into seconds.
QUICK = {
    "hardware": {"idle_node_w": IDLE_W, "rated_node_w": RATED_W},
    "budget": {"ramp_pct_per_min": 1e6, "lease_s": 5},
    "control": {"settle_s": 1, "fall_half_life_s": 0.5, "stale_s": 8, "surprise": 1, "swing_cover": 0, "risk": 0.5},
    "telemetry": {"window_s": 1},
    "scheduler": {"reader": os.environ.get("HPCPOWER_TEST_READER", "auto")},
}


@dataclass
class Cluster:
    folder: pathlib.Path
    slurm: PrivateSlurm
    daemon: PrivateDaemon
    stack: contextlib.ExitStack
    collectors: dict = field(default_factory=dict)

    def call(self, method, request):
        """Much quicker than `daemon.ctl`, which starts a process."""
        with contextlib.closing(AdminClient(Network(), self.daemon.state_dir / "admin.sock")) as client:
            return as_dict(client.call(method, request))

    def set_budget(self, jobs_w, **fields):
        """So that `jobs_w` above idle can be reserved."""
        return self.change(watts=jobs_w + 1 + len(NODES) * IDLE_W, **fields)

    def change(self, **fields):
        return self.call("ChangeBudget", admin_pb2.BudgetChange(**fields))

    def budget(self):
        return self.call("GetBudget", admin_pb2.BudgetQuery())

    def job(self, job_id):
        """The newest run, or None."""
        jobs = self.call("ListJobs", admin_pb2.JobQuery(limit=1000))["jobs"]
        return next((job for job in jobs if job["job_id"] == str(job_id)), None)

    def node_job(self, *options, nodes=1, **keywords):
        """Whole nodes; unmeasured, each reserves RATED_W - IDLE_W."""
        return self.slurm.sbatch("--exclusive", f"--nodes={nodes}", *options, **keywords)

    def held_w(self, job_id, licence="watts"):
        found = re.search(rf"(?:^|,){licence}:(\d+)", self.slurm.show(job_id).get("Licenses", ""))
        return int(found[1]) if found else None

    def noted(self, job_id, field="AdminComment"):
        return {key: int(watts) for key, watts in re.findall(r"(\w+)=(\d+)W", self.slurm.show(job_id).get(field, ""))}

    def wait(self, predicate, timeout_s=45):
        return self.slurm.wait_for(predicate, timeout_s)

    def wait_running(self, *job_ids):
        self.wait(lambda: all(self.slurm.show(job_id)["JobState"] == "RUNNING" for job_id in job_ids))

    def wait_blocked(self, job_id, reason="Licenses"):
        def blocked():
            shown = self.slurm.show(job_id)
            assert shown["JobState"] == "PENDING", f"job {job_id} has started"
            return shown["Reason"] == reason

        self.wait(blocked)

    def wait_polls(self, count=2):
        for _ in range(count):
            before = self.polled_s()
            self.wait(lambda before=before: self.polled_s() != before)

    def polled_s(self):
        return self.call("Status", admin_pb2.StatusRequest())["polled_s"]

    def holder_w(self):
        rows = self.slurm.run("squeue", "-ah", "--name=hpcpower-holder", "--states=R", "--Format=Licenses:80").stdout
        return int(found[1]) if (found := re.search(r"watts:(\d+)", rows)) else None

    def set_power(self, node, watts):
        acpi_meter(self.folder / node / "sys", watts)

    def start_collector(self, node, env=None, **settings):
        self.set_power(node, IDLE_W)
        quick = {"sample_s": 0.25, "interval_s": 0.5, "report_s": 0.5, "cpus": 8, "cgroup_root": "/sys/fs/cgroup"}
        address = f"unix:{self.daemon.state_dir}/admin.sock"
        chosen = {"node": node, "daemons": [address], "sensors": ["acpi"], **quick, **settings}
        path = write_config(self.folder / f"{node}.toml", scratch_settings(self.folder / node, **chosen))
        self.collectors[node] = self.stack.enter_context(running_collector(path, env))

    def wait_collectors(self):
        def fresh():
            return {
                node["name"] for node in self.call("ListNodes", admin_pb2.NodeQuery())["nodes"] if not node["stale"]
            }

        self.wait(lambda: fresh() >= set(self.collectors))

    def reset(self):
        """No jobs and no budget, for the next test on this cluster."""
        self.change(clear=True, clear_windows=True, mode="enforce")
        self.slurm.cancel_all()
        for node in self.collectors:
            self.set_power(node, IDLE_W)
        self.wait_polls()


@contextlib.contextmanager
def running_cluster(*, collectors=(), watchdog=False, slurm=None, history=None, **settings):
    """`settings` are sections of the daemon's configuration, laid over QUICK; `slurm` goes to PrivateSlurm."""
    # A busy test machine would miss the real deadline now and then.
    options = {"watts": 5000, "cgroups": bool(collectors), "settings": {"deadline_ms": 1000}, **(slurm or {})}
    require(*PROGRAMS, *(ACCOUNTING_PROGRAMS if options.get("accounting") else ()))
    sections = {name: QUICK.get(name, {}) | settings.get(name, {}) for name in {*QUICK, *settings}}
    with contextlib.ExitStack() as stack:
        if options["cgroups"] or options.get("energy"):
            require_root()
        if options["cgroups"]:
            stack.enter_context(cgroups_alone())
        folder = stack.enter_context(open_folder())
        private = stack.enter_context(PrivateSlurm(folder / "slurm", **options))
        daemon = PrivateDaemon(folder, private, **sections)
        if history:
            daemon.ctl("import", history)
            daemon.ctl("train")
        cluster = Cluster(folder, private, stack.enter_context(daemon), stack)
        if watchdog:
            daemon.start_watchdog()
        for node in collectors:
            cluster.start_collector(node)
        cluster.wait(cluster.polled_s)
        cluster.wait_collectors()
        if watchdog:
            cluster.wait((daemon.state_dir / "watchdog.lock").exists)
        yield cluster
        assert "unexpected error" not in (log := daemon.log_path.read_text()), log
