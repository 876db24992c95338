"""Energy, cost and carbon, checked against sums worked out by hand or second by second."""

import contextlib
import csv
import io
import json
import math

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.app import usage
from hpcpower.app.caller import Caller
from hpcpower.app.config import Config
from hpcpower.app.core import Core
from hpcpower.app.messages import as_dict
from hpcpower.app.tariffs_file import read_rates
from hpcpower.cli.main import main
from hpcpower.domain.curve import Curve
from hpcpower.domain.errors import DeniedError, InputError
from hpcpower.domain.job import JobState, Label, Scope
from hpcpower.domain.tariff import Rate, TariffSettings
from hpcpower.reports.spreadsheet import write_csv
from hpcpower.store import usage as usage_store
from hpcpower.store.jobs import Record
from hpcpower.store.tables import jobs as jobs_table
from hpcpower_proto.v1.usage_pb2 import TariffChoice, UsageQuery
from support.histories import finished
from support.postgres import running_postgres

MARCH_S = 1_772_323_200  # 2026-03-01 00:00 UTC
HOUR_S = 3600
ADMIN = Caller("root", admin=True)


def job(job_id, start_h, hours, node_w, **request):
    return finished(job_id, MARCH_S + int(start_h * HOUR_S), node_w, run_s=int(hours * HOUR_S), **request)


@pytest.fixture
def core(tmp_path, request):
    with contextlib.ExitStack() as stack:
        shared = getattr(request, "param", None) == "postgresql"
        url = stack.enter_context(running_postgres()).new_url() if shared else None
        core = Core(Config(state_dir=tmp_path, store_url=url))
        stack.callback(core.store.database.close)
        yield core


def report(core, caller=ADMIN, *, by="user", from_s=MARCH_S, to_s=MARCH_S + 24 * HOUR_S, **query):
    return as_dict(usage.report(core, UsageQuery(from_s=from_s, to_s=to_s, by=by, **query), caller))


def table(found, *fields):
    return [tuple(row[field] for field in fields) for row in found["rows"]]


def rates(*rows):
    return [Rate(MARCH_S + hour * HOUR_S, *rest)._asdict() for hour, *rest in rows]


def ctl(core, *arguments, code=0):
    result = CliRunner().invoke(main, ["--state-dir", str(core.config.state_dir), *map(str, arguments)])
    assert result.exit_code == code, (result.output, result.exception)
    return result


def test_a_job_is_divided_at_the_periods_edges_and_at_a_change_of_rate(core):
    before, after = job(1, -2, 2, 9000, user="c"), job(2, 24, 1, 9000, user="c")
    core.store.jobs.add_finished([before, after, job(3, -1, 4, 500, nodes=2, user="a"), job(4, 22, 5, 250, user="b")])
    found = report(core, tariff=TariffChoice(rates=rates((0, 0.1, 200), (1, -0.4, 100), (23, 1.0, 0)), pue=1.5))
    assert table(found, "name", "node_hours", "energy_kwh", "cost", "carbon_kg") == [
        ("a", 6, 3, pytest.approx(1.5 * (0.1 - 0.8)), pytest.approx(1.5 * 0.4)),
        ("b", 2, 0.5, pytest.approx(1.5 * 0.25 * 0.6), pytest.approx(1.5 * 0.025)),
    ]
    power_w = found["scopes"][0]["power_w"]
    assert (found["step_s"], power_w[:37], power_w[-25:]) == (300, [1000] * 36 + [0], [0] + [250] * 24)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    runs=st.lists(st.tuples(st.integers(-50, 250), st.integers(0, 120), st.sampled_from("abc")), max_size=12),
    prices=st.dictionaries(st.integers(-50, 250), st.none() | st.integers(-5, 9), max_size=5),
    cut=st.integers(1, 199),
)
def test_sums_agree_with_counting_each_second(tmp_path_factory, runs, prices, cut):
    folder = tmp_path_factory.getbasetemp() / "seconds"
    folder.mkdir(exist_ok=True)
    core = Core(Config(state_dir=folder))
    with contextlib.closing(core.store.database), pytest.MonkeyPatch.context() as patch:
        patch.setattr(usage_store, "ROWS_PER_PART", 3)
        with core.store.database.write() as connection:
            connection.execute(jobs_table.delete())
        core.store.jobs.add_finished(
            [finished(n, MARCH_S + at, 3600, run_s=length, user=user) for n, (at, length, user) in enumerate(runs)]
        )
        steps = [Rate(MARCH_S + at, prices[at], None)._asdict() for at in sorted(prices)]
        tariff = TariffChoice(price_per_kwh=2, rates=steps)

        def price(second):
            latest = prices[max(at for at in prices if at <= second)] if prices and min(prices) <= second else None
            return 2 if latest is None else latest

        for begin, end in ((0, cut), (cut, 200)):
            period = {"from_s": MARCH_S + begin, "to_s": MARCH_S + end, "tariff": tariff}
            costs = {}
            for at, length, user in runs:
                if (seconds := range(max(at, begin), min(at + length, end))) or begin <= at < end:
                    costs[user] = costs.get(user, 0) + sum(map(price, seconds)) / 1000
            assert dict(table(report(core, **period), "name", "cost")) == pytest.approx(costs, abs=1e-9)
            every, most = (table(report(core, by="job", limit=n, **period), "energy_kwh") for n in (0, 2))
            assert most == every[:2] == sorted(every, reverse=True)[:2]


@pytest.mark.parametrize("core", ["sqlite", "postgresql"], indirect=True)
def test_scopes_stay_apart_and_what_is_missing_is_counted(core):
    parts = job(2, 0, 1, None, user="a")._replace(label=Label(300, scope=Scope.COMPONENTS))
    half_heard, capped = job(4, 0, 1, None, user="b"), job(5, 0, 1, None, user="b")
    core.store.jobs.save(
        [
            Record(job(1, 0, 1, 1000, user="a"), energy_j=3.6e6 * 0.9),  # it was capped for a while
            Record(parts),
            Record(job(3, 0, 2, None, user="a")),
            Record(half_heard, energy_j=3.6e6 * 0.25, flags=frozenset({"partial"})),
            Record(capped, energy_j=3.6e6 * 0.5, flags=frozenset({"mostly-held"})),
            Record(job(6, 0, 1, None, user="a")._replace(state=JobState.RUNNING, end_s=None)),
            Record(job(7, 0, 1, None, user="a")._replace(start_s=None), flags=frozenset({"end-unseen"})),
            Record(job(8, 0, 1, None, user="a")._replace(start_s=None)),  # cancelled while it waited
        ]
    )
    curve = Curve(MARCH_S, 60, Scope.NODE, [250.0])
    core.store.curves.close([(each.key, curve, ("", 0, 0)) for each in (half_heard, capped)])
    found = report(core, tariff=TariffChoice(price_per_kwh=1))
    assert table(found, "scope", "name", "jobs", "partial_jobs", "cost", "carbon_kg") == [
        ("node", "a", 1, 0, pytest.approx(0.9), None),
        ("node", "b", 2, 1, pytest.approx(0.75), None),
        ("components", "a", 1, 0, pytest.approx(0.3), None),
        ("unmeasured", "a", 1, 0, None, None),
    ]
    assert [scope["total"]["energy_kwh"] for scope in found["scopes"]] == pytest.approx([1.65, 0.3, None])
    assert (found["unmeasured_jobs"], found["running_jobs"]) == (1, 1)
    assert [note[-3:] for note in found["notes"][:4]] == [" 1."] * 4
    assert "not added" in found["notes"][4]
    assert table(report(core, by="job", user="b", limit=1), "name", "start_s") == [("5", MARCH_S)]
    assert "stored ones ended" in report(core, from_s=0, to_s=1000)["notes"][0]
    core.store.jobs.add_finished([job(9, 0, 1, None, nodes=2)._replace(node_list="n[1-2]")])
    store = usage_store.UsageStore(core.store.database)
    assert [(run.node_list, run.nodes) for run in store.on_nodes(MARCH_S, MARCH_S + 60)] == [("n[1-2]", 2)]


def test_energy_outside_the_table_of_rates_has_no_cost_rather_than_a_low_one(core):
    core.store.jobs.add_finished([job(1, 0, 2, 1000, user="early"), job(2, 5, 1, 1000, user="late")])
    found = report(core, tariff=TariffChoice(rates=rates((1, 0.5, None))))
    assert table(found, "name", "cost") == [("early", None), ("late", 0.5)]
    assert found["scopes"][0]["total"]["cost"] is None
    assert "has no price for some" in found["notes"][0]
    assert found["notes"][1] == "Your table of rates has no column carbon_g_per_kwh."


def test_the_sites_table_is_read_again_when_it_changes_and_the_callers_figure_outranks_it(core, tmp_path):
    path = tmp_path / "rates.csv"
    core.config = core.config.model_copy(update={"tariff": TariffSettings(rates_file=path, currency="EUR")})
    core.store.jobs.add_finished([job(1, 0, 1, 1000)])
    for price in (0.25, 0.125):
        path.write_text(f"start,price_per_kwh,carbon_g_per_kwh\n2026-01-01,{price},400\n")
        assert table(report(core), "cost", "carbon_kg") == [pytest.approx((price, 0.4))]
    assert "taken to hold from then on" in report(core)["notes"][0]
    assert table(report(core, tariff=TariffChoice(price_per_kwh=3)), "cost", "carbon_kg") == [pytest.approx((3, 0.4))]


def test_an_ordinary_user_learns_nothing_of_others_jobs(core):
    running = job(3, 0, 1, None, user="other")._replace(state=JobState.RUNNING, end_s=None)
    ended = [job(n, 0, 1, 1000 * n, user=user, account="shared") for n, user in ((1, "me"), (2, "other"))]
    core.store.jobs.save(map(Record, [*ended, running]))
    me = Caller("me", admin=False)
    found = report(core, me, by="account")
    assert table(found, "name", "energy_kwh") == [("shared", 1)]
    assert (max(found["scopes"][0]["power_w"]), found["running_jobs"]) == (1000, 0)
    assert report(core, Caller("idle", admin=False))["notes"] == [
        "No finished job ran in this period.",
        "Only the jobs of the user idle are counted.",
    ]
    with pytest.raises(DeniedError):
        report(core, me, user="other")


@pytest.mark.parametrize(
    "query",
    [
        {"by": "name; drop table jobs"},
        {"to_s": MARCH_S},
        {"to_s": 2**62},
        {"tariff": TariffChoice(price_per_kwh=math.nan)},
        {"tariff": TariffChoice(pue=0.5)},
        {"tariff": TariffChoice(rates=rates((2, 1, 1), (1, 1, 1)))},
    ],
)
def test_a_senseless_question_is_refused(core, query):
    with pytest.raises(InputError):
        report(core, **query)


def test_rates_are_read_as_people_save_them(tmp_path):
    path = tmp_path / "rates.csv"
    path.write_text(
        "Day-ahead prices\n\nFrom;To;Price per MWh;Carbon intensity\n"
        "01.03.2026 03:00;01.03.2026 04:00;-5,5;\n\n01.03.2026 01:00;01.03.2026 02:00;120,5;310\n"
    )
    assert [each._asdict() for each in read_rates(path, "Europe/Berlin")] == rates(
        (0, 0.1205, 310), (1, None, None), (2, -0.0055, None), (3, None, None)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start,price\n2026-10-25 02:00,1\n2026-10-25 02:00,2\n", "line 3: line 2 has the same time"),
        ("start,tariff\n2026-03-01,1\n", "has no rate"),
        ("start,carbon\n2026-03-01,-4\n", "line 2: carbon_g_per_kwh"),
        ("start,end,price\n2026-03-01,2026-03-05,1\n2026-03-02,,1\n", "line 2: a rate must end"),
        ("start,price,price_per_mwh\n2026-03-01,1,1000\n", "either per kWh or per MWh"),
    ],
)
def test_a_doubtful_table_of_rates_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "rates.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_rates(path)


def test_the_command_gives_the_same_figures_in_each_form(core, tmp_path):
    core.store.jobs.add_finished([job(n, -2, 10, 100 * n, user=f"u{n}") for n in range(1, 61)])
    asked = ("report", "--month=2026-03", "--timezone=Europe/Rome", "--price=0.5", "--currency=EUR")
    rows = json.loads(ctl(core, *asked, "--json").stdout)["rows"]
    assert (len(rows), rows[0]["name"], rows[0]["cost"]) == (
        60,
        "u60",
        pytest.approx(27),
    )  # Rome's March began at 23:00
    sheet = list(csv.DictReader(io.StringIO(ctl(core, *asked, "--csv", "-").stdout)))
    assert [float(row["cost"]) for row in sheet] == pytest.approx([row["cost"] for row in rows])
    shown = ctl(core, *asked, "--html", tmp_path / "page.html").stdout
    for text in (shown, (tmp_path / "page.html").read_text()):
        assert all(part in text for part in ("2026-03-01 00:00 CET", "Cost EUR", "27.00", "Total of all 60", "823.50"))
    assert "The stored ones ended from 2026-0" in ctl(core, "report", "--from=1 May 2026", "--to=2026-06-01").stdout
    assert "day or month first" in ctl(core, "report", "--from=01/02/2026", code=2).stderr
    assert "not a date" in ctl(core, "report", "--from=2026", code=2).stderr


def test_predict_shows_cost_and_carbon(core):
    asked = ("predict", "--nodes=2", "--time=60")
    found = json.loads(ctl(core, *asked, "--price=0.25", "--carbon=300", "--json").stdout)
    energy_kwh = found["energy_j"] / 3.6e6
    assert (found["cost"], found["carbon_kg"]) == pytest.approx((0.25 * energy_kwh, 0.3 * energy_kwh))
    assert f"{found['cost']:.2f} EUR" in ctl(core, *asked, "--price=0.25", "--currency=EUR").stdout
    assert "Cost" not in ctl(core, *asked).stdout


@settings(derandomize=True, max_examples=150)
@given(st.text('=+-@ "\t\n\r;a1', max_size=8))
def test_no_cell_starts_a_formula_whichever_separator_a_spreadsheet_takes(text):
    write_csv(out := io.StringIO(), ["id", "name", "cost"], [["x", text, 1.5]])
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(out.getvalue(), newline=""), delimiter=separator)
        assert not any(cell.lstrip(" ").startswith(tuple("=+-@")) for row in rows for cell in row)
