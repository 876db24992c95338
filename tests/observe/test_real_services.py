"""Slurm, the daemon, Prometheus and node exporters together, all real; only the meters are files.

Prometheus scrapes the daemon, and the daemon is fed from Prometheus. Its jobs have names that mean something to a
browser, a terminal, rich or a spreadsheet.
"""

import contextlib
import csv
import html
import io
import json
import pathlib
import re
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from hpcpower.cli.main import main
from support.cluster import running_cluster
from support.collector import eventually
from support.monitoring import free_address, monitoring
from support.services import require
from support.sysfs import FakeSysfs, counting, write

pytestmark = pytest.mark.slurm
MONITORING = pathlib.Path(__file__).parents[2] / "monitoring"
NODE_W = 320
FORMULA = "=1+cmd|'/C calc'!A0"
TAG = "<script>document.title='ran'</script>"
MARKUP = "[red]x[/nothing]:cat:$\\frac$"
ESCAPE = "\x1b]0;ran\x07\x1b[2J\x9b31m"
NAMES = (FORMULA, TAG, MARKUP, ESCAPE)
SHOWN = (FORMULA, TAG, MARKUP, "]0;ran")


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with monitoring(tmp_path_factory.mktemp("prometheus")) as made:
        yield made


@pytest.fixture(scope="module")
def cluster(prometheus, tmp_path_factory):
    """Four jobs have run, one on each node. Two more run, and two wait for watts."""
    require("prometheus-node-exporter")
    folder, address = tmp_path_factory.mktemp("nodes"), free_address()
    bmc = write(folder / "bmc", {"ipmi.prom": f"ipmi_dcmi_power_consumption_watts {NODE_W}"})
    metered = (
        "--collector.textfile",
        f"--collector.textfile.directory={bmc}",
        "--collector.meminfo",
        "--collector.cpu",
    )
    unmetered = FakeSysfs(folder / "sys")
    options = {**dict.fromkeys(("n1", "n2", "n3"), metered), "n4": ("--collector.rapl", f"--path.sysfs={folder}/sys")}
    nodes = {prometheus.start_node_exporter(node, *given): f"{node}:9100" for node, given in options.items()}
    prometheus.start({"hpcpower": {address: "controller"}, "node": nodes}, [MONITORING / "alerts.yml"])
    feed = {"url": prometheus.url, "interval_s": 2, "delay_s": 0.5}
    with (
        counting(unmetered),
        running_cluster(metrics={"listen": address}, prometheus=feed, tariff={"price_per_kwh": 0.3}) as cluster,
    ):
        cluster.wait(
            lambda: prometheus.query(
                'sum(hpcpower_nodes{state="reporting"}) == 4 and count(hpcpower_measured_watts) == 2'
            )
        )
        script = "#!/bin/sh\nsleep 6\n"
        cluster.ended = [
            cluster.node_job(f"--job-name={name}", f"--nodelist=n{n}", f"--account=a{name}"[:60], script=script)
            for n, name in enumerate(NAMES, 1)
        ]
        for job in cluster.ended:
            cluster.wait(lambda job=job: settled(cluster.job(job)))
        cluster.wait_running(*(cluster.node_job(f"--job-name={name}") for name in (TAG, ESCAPE)))
        cluster.set_budget(1000, mode="enforce")
        for name in (FORMULA, MARKUP):
            cluster.node_job(f"--job-name={name}", nodes=4)
        cluster.wait(lambda: cluster.budget()["blocked_count"] == 2)
        cluster.wait_polls()
        yield cluster


def settled(job):
    return job and job["state"] == "ended" and "awaiting-label" not in job["flags"]


def ctl(cluster, *arguments):
    """With `color`, click passes escape sequences on, as it does to a terminal."""
    result = CliRunner().invoke(main, list(map(str, arguments)), env=cluster.daemon.env, color=True)
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


def test_jobs_are_measured_through_prometheus(cluster):
    labels = [cluster.job(job)["measured"] for job in cluster.ended]
    assert [(label["avg_node_w"], label["scope"]) for label in labels] == [
        *[(pytest.approx(NODE_W), "node")] * 3,
        (pytest.approx(100, rel=0.3), "components"),
    ]
    row = json.loads(ctl(cluster, "report", "--json"))["rows"][0]
    assert row["cost"] == pytest.approx(0.3 * row["node_hours"] * NODE_W / 1000)


def test_every_dashboard_query_returns_data(cluster, prometheus):
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", dashboard["templating"]["list"][1]["query"]).groups()
    (job,) = {series.labels[label] for series in prometheus.query(metric)}
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [query.replace("$job", job).replace("$__rate_interval", "1m") for query in queries]
    cluster.wait(lambda: prometheus.query("hpcpower_jobs_waiting_for_power == 2"))
    assert len(queries) > 30
    assert [query for query in queries if not prometheus.query(query)] == []
    assert prometheus.query("hpcpower_submissions_total == 8")
    assert not prometheus.query('ALERTS{alertstate="firing"}')


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (("top",), SHOWN),
        (("report", "--by=job"), SHOWN),
        (("report", "--by=account"), [name.lower() for name in SHOWN]),
        (("jobs",), SHOWN),
        (("budget", "show"), (FORMULA, MARKUP)),
        (("status",), ()),
        (("nodes",), ()),
    ],
)
def test_names_stay_text_in_a_terminal_and_in_json(cluster, arguments, names):
    for printed in (
        ctl(cluster, *arguments),
        str(json.loads(ctl(cluster, *arguments, "--json"))).replace("\\\\", "\\"),
    ):
        assert printed.replace("\n", "").isprintable()
        assert [name for name in names if name not in printed.replace("\\'", "'")] == []


def test_names_stay_text_in_one_jobs_details(cluster):
    for job, name in zip(cluster.ended, SHOWN, strict=True):
        printed = ctl(cluster, "job", job) + ctl(cluster, "explain", job)
        assert (name in printed, printed.replace("\n", "").isprintable()) == (True, True)


def test_names_stay_text_in_a_spreadsheet(cluster, tmp_path):
    ctl(cluster, "report", "--by=job", "--csv", tmp_path / "report.csv")
    ctl(cluster, "export", tmp_path / "export.csv")
    for path in tmp_path.iterdir():
        cells = [cell for row in csv.reader(io.StringIO(path.read_text())) for cell in row]
        assert {f"'{FORMULA}", TAG, MARKUP} <= set(cells)
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@")) or not cell.isprintable()]


def test_names_stay_text_in_a_browser(cluster, tmp_path):
    require("chromium")
    ctl(cluster, "report", "--by=job", "--html", page := tmp_path / "report.html")
    offline = ("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND")
    argv = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", *offline, f"--user-data-dir={tmp_path}/profile"]
    built = subprocess.run([*argv, "--dump-dom", page.as_uri()], capture_output=True, text=True, check=True).stdout
    assert ("<script" in built, "<title>Energy by job" in built, built.count("<img")) == (False, True, 4)
    assert {FORMULA, TAG, MARKUP} <= set(map(html.unescape, re.findall("<td>([^<]*)</td>", built)))


def test_top_in_a_terminal_follows_its_size_outlives_the_daemon_and_quits(cluster, tmp_path):
    require("tmux")

    def tmux(*arguments):
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path / "tmux", *arguments]
        return subprocess.run(argv, env=cluster.daemon.env, capture_output=True, text=True, check=True).stdout

    def showing(*parts):
        with contextlib.suppress(AssertionError):
            return eventually(lambda: (text := tmux("capture-pane", "-p")) and all(p in text for p in parts) and text)
        pytest.fail(f"{parts} are not all in:\n{tmux('capture-pane', '-p')}")

    top = shlex.join(
        ["env", "-u", "COLUMNS", "-u", "LINES", sys.executable, "-m", "hpcpower.cli", "top", "--interval=0.3"]
    )
    tmux("new-session", "-d", "-x", "130", "-y", "40", f"{top}; echo exit $?; stty -a; sleep 60")
    with contextlib.ExitStack() as stack:
        stack.callback(tmux, "kill-server")
        showing(
            "2 running, 2 pending, 2 waiting for watts", "over the next 30 minutes", "a column for each refresh", *SHOWN
        )
        assert tmux("display-message", "-p", "#{pane_title}").strip() != "ran"
        tmux("resize-window", "-x", "80", "-y", "24")
        eventually(lambda: "each refresh" not in showing("Budget", "Needs"))
        cluster.daemon.stop()
        showing("these figures are old")
        tmux("send-keys", "q")
        showing("exit 0", " icanon")
        cluster.daemon.start()
