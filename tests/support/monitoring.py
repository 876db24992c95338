"""A real Prometheus, and real node exporters on scratch trees, all on loopback."""

import contextlib
import json
import os
import subprocess
import time

from hpcpower.domain.errors import UnavailableError
from hpcpower.meters.prometheus import Prometheus
from hpcpower.sandbox.processes import Children, free_ports, listens
from support.collector import eventually
from support.services import require

LOOPBACK = "127.0.0.1"


def free_address():
    return f"{LOOPBACK}:{free_ports(LOOPBACK, 1)[0]}"


class Monitoring:
    def __init__(self, folder):
        self._folder = folder
        self._children = Children(folder, folder, os.environ)
        self.url = f"http://{free_address()}"

    def backfill(self, series):
        """`series` maps a name with its labels to (time, value) pairs. Call it before `start`."""
        lines = [f"{name} {value} {time_s}\n" for name in sorted(series) for time_s, value in series[name]]
        (path := self._folder / "history.txt").write_text("".join(lines) + "# EOF\n")
        argv = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "--quiet", path, self._folder / "data"]
        subprocess.run(argv, check=True)

    def start(self, targets=None, rules=()):
        """`targets` maps a scrape job to its addresses, each with its `instance` label."""
        jobs = [
            {"job_name": job, "static_configs": [{"targets": [a], "labels": {"instance": i}} for a, i in found.items()]}
            for job, found in (targets or {}).items()
        ]
        every = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
        config = {"global": every, "scrape_configs": jobs, "rule_files": list(map(str, rules))}
        (self._folder / "prometheus.yml").write_text(json.dumps(config))
        listen = f"--web.listen-address={self.url.removeprefix('http://')}"
        self._children.start(
            "prometheus", ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", listen]
        )
        eventually(self._ready)

    def stop(self):
        self._children.stop("prometheus")

    def _ready(self):
        self._children.check()
        with contextlib.suppress(UnavailableError):
            return self.query("vector(1)")

    def query(self, promql):
        return Prometheus(self.url, 10).query(promql, time.time())

    def start_node_exporter(self, name, *options):
        address = free_address()
        argv = ["prometheus-node-exporter", f"--web.listen-address={address}", "--collector.disable-defaults", *options]
        self._children.start(name, argv)
        eventually(lambda: self._children.check() or listens(LOOPBACK, int(address.partition(":")[2])))
        return address

    def close(self):
        self._children.kill_all()


@contextlib.contextmanager
def monitoring(folder):
    require("prometheus", "promtool", "setpriv")
    with contextlib.closing(Monitoring(folder)) as made:
        yield made
