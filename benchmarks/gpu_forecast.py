"""What it costs to forecast 4,000 GPUs, and to take in their samples. CPU time, on one thread."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from hpcpower.app.config import Config
from hpcpower.app.core import Core
from hpcpower.app.gpu_forecasting import GpuForecasting
from hpcpower.app.load_forecasting import LoadForecasting
from hpcpower.forecast.gpu.fitting import fit
from hpcpower.forecast.gpu.settings import MEMBERS, GpuSettings
from hpcpower.formats.gpu_traces import read_traces
from hpcpower.learning.windows import Series, thinned
from hpcpower_proto.v1 import telemetry_pb2 as pb

GPUS_PER_NODE = 4


def synthetic_traces(count=40, steps=1500):
    random = np.random.default_rng(0)
    for _ in range(count):
        period = random.integers(20, 80)
        busy = np.arange(steps) % period < 0.7 * period
        yield np.where(busy[:, None], [random.uniform(180, 340), 90], [130, 20]) + random.normal(0, 3, (steps, 2))


def cpu_s(work):
    """The best of three."""
    times_s = []
    for _ in range(3):
        began_s = time.process_time()
        work()
        times_s.append(time.process_time() - began_s)
    return min(times_s)


def sample_us(gpus):
    """For one node's sample, in both live forecasts."""
    sample = pb.NodeSample(interval_s=10, scope=pb.POWER_SCOPE_NODE, node_w=1500, use={"cpu_pct": 50})
    for number in range(GPUS_PER_NODE):
        sample.gpus.add(uuid=f"GPU-{number}", job_id="1", trace_power_w=[300] * 10, trace_util_pct=[90] * 10)
    nodes, times_s = [f"n{number}" for number in range(gpus // GPUS_PER_NODE or 1)], iter(range(10**9, 2 * 10**9, 10))
    with tempfile.TemporaryDirectory() as folder:
        core = Core(Config(state_dir=Path(folder)))
        listeners = [kind(core, SimpleNamespace()).on_sample for kind in (GpuForecasting, LoadForecasting)]

        def report():
            end_s = next(times_s)
            for node in nodes:
                for listener in listeners:
                    listener(node, sample, end_s)

        return 1e6 * cpu_s(report) / len(nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="?", type=Path, help="a trace file; without one, synthetic traces")
    parser.add_argument("--gpus", type=int, default=4000)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    traces = [each.values for each in read_traces(args.traces).traces] if args.traces else list(synthetic_traces())
    # A network's speed does not depend on how well it is trained; that of trees does.
    settings = GpuSettings(members=MEMBERS, train_s=0.1)
    series = Series(traces)
    origins = np.resize(thinned(series.origins(settings.context), args.gpus), args.gpus)
    windows, members = series.past(origins, settings.context), fit(traces, settings).members
    seconds = {name: cpu_s(lambda member=member: member.forecast(windows)) for name, member in members.items()}
    result = {
        "gpus": args.gpus,
        "seconds": seconds,
        "over_ridge": {name: each / seconds["ridge"] for name, each in seconds.items()},
        "sample_us": sample_us(args.gpus),
    }
    if args.json:
        print(json.dumps(result))
        return
    for name, each in seconds.items():
        print(f"{name:14} {each:.2f} s for {args.gpus:,} GPUs with bounds; {result['over_ridge'][name]:.1f} x ridge")
    print(f"A sample of {GPUS_PER_NODE} GPUs is taken in within {result['sample_us']:.0f} µs.")


if __name__ == "__main__":
    main()
