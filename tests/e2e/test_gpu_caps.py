"""From a stand-in NVML through the collector and the daemon's forecast to the limits on the cards."""

import math

import pytest

from hpcpower.domain.errors import NotFoundError
from hpcpower_proto.v1.node_forecast_pb2 import GpuForecastRequest
from support.cluster import running_cluster
from support.nvml import FakeGpus, build_library
from support.services import require

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("cgroups")]
SETTINGS = {
    "budget": {"caps": True},
    "hardware": {"rated_node_w": 1000},
    "gpu_forecast": {"step_s": 0.25, "context": 48, "horizon": 16, "members": ["naive", "analogue", "trees"]},
    "load_forecast": {"step_s": 2, "members": ["persistence"]},
}


def test_samples_lead_to_a_forecast_and_the_cap_spares_the_gpu_that_needs_its_watts(tmp_path):
    require("cc")
    gpus = FakeGpus(tmp_path, build_library(tmp_path), 2)
    for card, power_w in zip(gpus.cards, (150, 350), strict=True):
        card.power_mw, card.util_pct, card.no_counter = 1000 * power_w, power_w // 5, 1
    with running_cluster(collectors=["n2"], **SETTINGS) as cluster:
        cluster.start_collector("n1", gpus.env, sensors=["acpi", "nvml"], allow_caps=True)
        cluster.set_power("n1", 700)
        pid = cluster.folder / "job.pid"
        pid.touch()
        pid.chmod(0o666)
        job = cluster.node_job("--nodelist=n1", "--gres=gpu:2", script=f"#!/bin/sh\necho $$ >{pid}\nexec sleep 600\n")
        cluster.wait_running(job)
        for card in gpus.cards:
            card.pid = int(cluster.wait(pid.read_text))

        def bounded():
            try:
                found = cluster.call("ForecastGpu", GpuForecastRequest(job_id=str(job)))["gpus"]
            except NotFoundError:
                return False
            return len(found) == 2 and not any(math.isnan(gpu["peak_w"]) for gpu in found)

        cluster.wait(bounded, timeout_s=120)
        forecast = {gpu["gpu"]: gpu for gpu in cluster.daemon.ctl("forecast", "gpu", job)["gpus"]}
        light, heavy = (forecast[uuid] for uuid in gpus.uuids)
        assert (light["power_w"], heavy["util_pct"]) == (pytest.approx([150] * 16), pytest.approx([70] * 16))
        assert gpus.limits_w() == [400, 400]

        # About 60 W must go. An even cap would hold both at 220 W, and take 130 W from the heavy one alone.
        cluster.set_budget(540, mode="enforce")
        cluster.wait(lambda: max(gpus.limits_w()) < 400)
        assert sum(gpus.limits_w()) == pytest.approx(440, abs=15)
        share = (sum(gpus.limits_w()) - 200) / (light["peak_w"] + heavy["peak_w"] - 200)
        assert gpus.limits_w() == pytest.approx([100 + share * (gpu["peak_w"] - 100) for gpu in (light, heavy)], abs=3)

        (node,) = cluster.daemon.ctl("forecast", "load", "n1")["nodes"]
        assert node["power_w"] == pytest.approx([700] * 13)
        cluster.change(clear=True)
        cluster.wait(lambda: gpus.limits_w() == [400, 400])
