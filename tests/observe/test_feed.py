"""The feed with its default queries, on a virtual clock, against a real Prometheus that holds a written history."""

import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from hpcpower.app.config import Config
from hpcpower.app.prometheus_feed import Feed, node_of
from hpcpower.app.prometheus_feed_samples import Figures, Stay, node_samples
from hpcpower.app.prometheus_feed_settings import FeedSettings
from hpcpower.domain.errors import InputError, UnavailableError
from hpcpower_proto.v1.admin_pb2 import NodeQuery
from support.monitoring import free_address, monitoring
from support.virtual import START_S, Virtual

IDLE_W = 100
# The jobs run from BEGIN to END, both in the middle of an interval.
BEGIN, END = 100, 440


def scraped(value_at):
    """Every 15 s; None is a failed scrape."""
    return [(START_S + at, value) for at in range(-295, 1200, 15) if (value := value_at(at)) is not None]


def busy(power_w, idle_w=IDLE_W):
    return lambda at: power_w if BEGIN <= at < END else idle_w


def ipmi(node, extra=""):
    return f'ipmi_dcmi_power_consumption_watts{{instance="{node}.example.org:9290"{extra}}}'


def rapl(node, index, path="intel-rapl"):
    return f'node_rapl_package_joules_total{{instance="{node}:9100",index="{index}",path="/sys/{path}:{index}"}}'


def dcgm(node, gpu, name="POWER_USAGE", extra=""):
    return f'DCGM_FI_DEV_{name}{{instance="{node}:9400",UUID="GPU-{node}-{gpu}"{extra}}}'


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    series = {
        ipmi("n1"): busy(400),
        ipmi("n2"): busy(600),
        ipmi("n3"): busy(500),
        # Its BMC answers 0 W for a while, and then nothing.
        ipmi("n4"): lambda at: 0 if 200 <= at < 215 else None if 240 <= at < 360 else busy(500)(at),
        ipmi("n5", ',psu="1"'): busy(300),
        ipmi("n5", ',psu="2"'): busy(300),
        ipmi("login"): busy(900),
    }
    for node in ("n6", "n7"):
        series |= {rapl(node, index): lambda at: 50 * (at + 300) for index in (0, 1)}
        series[rapl(node, 0, "intel-rapl-mmio")] = lambda at: 50 * (at + 300)
        series[dcgm(node, 0, "GPU_UTIL")] = busy(80, 0)
    series |= {dcgm("n6", 0, extra=f',GPU_I_ID="{part}"'): busy(250, 30) for part in (1, 2)}
    series[dcgm("n7", 0)] = lambda at: None if 180 <= at < 360 else busy(250, 30)(at)
    with monitoring(tmp_path_factory.mktemp("prometheus")) as made:
        made.backfill({name: scraped(value_at) for name, value_at in series.items()})
        made.start()
        yield made


class Fed(Virtual):
    def __init__(self, folder, url, **feed):
        super().__init__(
            folder, prometheus={"url": url, **feed}, hardware={"idle_node_w": IDLE_W, "rated_node_w": 1000}
        )

    def start(self):
        super().start()
        self.feed = Feed(self.core, self.live)

    def until(self, at, feeding=True):
        while self.now_s < START_S + at:
            self.round(20)
            if feeding:
                self.feed.catch_up(threading.Event())

    def run_jobs(self, jobs, feeding=True):
        self.until(BEGIN)
        for job_id, (nodes, asked) in jobs.items():
            self.run(job_id, nodes, **asked)
        self.until(END, feeding)
        for job_id in jobs:
            self.end(job_id)
        self.until(END + 120, feeding)

    def nodes(self):
        return {node["name"]: node for node in self.call("ListNodes", NodeQuery())["nodes"]}


@pytest.fixture
def site(prometheus, tmp_path):
    return Fed(tmp_path, prometheus.url)


def test_only_a_job_with_whole_nodes_and_whole_readings_is_learnt_from(site):
    part = {"exclusive": False, "cpus": 4}
    site.run_jobs(
        {
            "wide": (("n1", "n2"), {}),
            "sharer": (("n3",), part),
            "other-sharer": (("n3",), part),
            "gaps": (("n4",), {}),
            "two-series": (("n5",), {}),
            "gpu": (("n6",), {"gpus": 1}),
            "gpu-exporter-down": (("n7",), {"gpus": 1}),
        }
    )
    wide = site.job("wide")
    assert wide["measured"] == {
        **dict.fromkeys(("avg_node_w", "min_node_w", "max_node_w"), 500),
        "source": "sensors",
        "scope": "node",
    }
    assert wide["energy_j"] == 1000 * (END - BEGIN)
    assert [site.job("gpu")["measured"][field] for field in ("avg_node_w", "scope")] == [350, "components"]
    for job_id in ("sharer", "other-sharer", "two-series"):
        assert [site.job(job_id)[field] for field in ("measured", "energy_j", "flags")] == [None, None, ["unmeasured"]]
    for job_id, power_w in (("gaps", 500), ("gpu-exporter-down", 350)):
        job = site.job(job_id)
        assert (job["measured"], job["flags"]) == (None, ["partial"])
        assert {watts for watts in job["curve"]["node_w"] if watts == watts} == {power_w}
    nodes = site.nodes()
    assert (nodes["n3"]["power_w"], nodes["n5"]["power_w"], nodes["n8"]["heard_s"]) == (IDLE_W, None, None)
    assert "several series" in nodes["n5"]["problems"][0]
    assert "login" not in nodes


def test_feeding_again_after_a_crash_or_late_after_an_outage_changes_nothing(site):
    site.until(BEGIN)
    site.run("1")
    site.until(260)
    assert site.job("1")["now_node_w"] == 400
    site.start()
    for at in (120, 180, 240):
        site.feed.feed(START_S + at)
    site.until(END, feeding=False)
    site.end("1")
    site.until(900, feeding=False)
    assert site.job("1")["flags"] == ["awaiting-label"]
    site.until(940)
    assert site.job("1")["energy_j"] == 400 * (END - BEGIN)


def test_a_node_with_a_collector_is_left_to_it(site):
    site.report("n1", site.sample("n1", "0", 777))
    site.until(80)
    assert [site.nodes()[node]["power_w"] for node in ("n1", "n2")] == [777, IDLE_W]


@pytest.mark.parametrize(
    ("feed", "kind", "cause"),
    [
        ({"node_w": "sum("}, InputError, "node_w: .* refused the query"),
        ({"cpu_w": "up[5m]"}, InputError, "instant vector"),
        ({"gpu_label": "serial"}, InputError, "without the label serial"),
        ({"token_file": "/nonexistent/token"}, InputError, "cannot read prometheus.token_file"),
        ({"path": "/elsewhere"}, UnavailableError, r"HTTP 404\); check prometheus.url"),
    ],
)
def test_a_mistake_in_the_settings_is_named(prometheus, tmp_path, feed, kind, cause):
    feed = dict(feed)
    with pytest.raises(kind, match=cause):
        Fed(tmp_path, prometheus.url + feed.pop("path", ""), **feed).until(20)


def test_series_that_name_no_node_are_a_problem_that_shows_one(prometheus, tmp_path):
    site = Fed(tmp_path, prometheus.url, node_pattern="(.*)-bmc", cpu_w="", gpu_w="", gpu_util_pct="")
    site.until(20)
    assert ".example.org:9290'); check node_label" in site.core.problems["prometheus series"]


def test_a_prometheus_that_is_down_gives_no_sample(tmp_path):
    site = Fed(tmp_path, f"http://{free_address()}")
    with pytest.raises(UnavailableError, match="cannot reach"):
        site.until(20)
    assert not site.live.ingest.nodes


@pytest.mark.parametrize(
    "feed",
    [
        {"url": "localhost:9090"},
        {"url": "http://a:b@localhost"},
        {"url": "http://localhost:x"},
        {"node_pattern": "n.*"},
    ],
)
def test_bad_settings_stop_the_start(feed):
    with pytest.raises(ValidationError):
        Config.model_validate({"prometheus": feed})


def test_a_label_is_matched_to_the_schedulers_name():
    default, nodes = FeedSettings().node_pattern, {"n1", "n2.example.org"}
    found = [node_of(default, nodes, label) for label in ("n1.example.org:9100", "n2.example.org:9100", "n10", "")]
    assert found == ["n1", "n2.example.org", None, None]
    assert node_of("(.*)-bmc.*", nodes, "n1-bmc:623") == "n1"


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 400), st.integers(1, 300), st.sampled_from([0.5, 1])), max_size=4))
def test_no_second_is_given_twice_or_while_shared_and_each_job_leaves_once(runs):
    stays = [Stay(str(n), start_s, start_s + length_s, share) for n, (start_s, length_s, share) in enumerate(runs)]
    figures, given_s, left, sequences = Figures(node_w=300), [], [], []
    for to_s in range(60, 800, 60):
        near = [stay for stay in stays if stay.within_s(to_s - 120, to_s) > 0]
        for sample in node_samples(figures, figures, near, to_s, 60):
            sequences.append(sample.sequence)
            left += [job.job_id for job in sample.jobs if job.last]
            for job in (job for job in sample.jobs if job.HasField("power_w")):
                for second in range(int(sample.end_time - job.present_s), int(sample.end_time)):
                    assert [(s.job_id, s.share) for s in stays if s.start_s <= second < s.end_s] == [(job.job_id, 1)]
                    given_s.append(second)
    assert (len(set(given_s)), sequences) == (len(given_s), sorted(set(sequences)))
    assert sorted(left) == [stay.job_id for stay in stays]
    if len(stays) == 1 and stays[0].share == 1 and runs[0][1] >= 120:
        assert len(given_s) == runs[0][1]
