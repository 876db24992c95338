import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcpower.domain.errors import InputError
from hpcpower.domain.hardware import Hardware, Machine
from hpcpower.domain.job import MAX_COUNT, Job, JobState, Label, LabelSource, Request, RunKey, Scope, normalise_request
from hpcpower.domain.prediction import Basis
from hpcpower.domain.reading import Reading
from hpcpower.engine import learner as learner_module
from hpcpower.engine.engine import Engine
from hpcpower.engine.learner import Learner
from hpcpower.learning.archive import pack, unpack
from hpcpower.predict import recent
from hpcpower.predict.model import model_from_bytes
from hpcpower.predict.settings import DAY_S, MODELS, ModelSettings
from hpcpower.replay.history import Refitter, events, restore, train
from hpcpower.sandbox.history import synthetic_history
from support.histories import EPOCH_S, PROGRAMS, finished, history

SETTINGS = ModelSettings()
NODE = Hardware(cpus=64, rated_node_w=1000)
MACHINE = Machine(other=NODE)
JOBS = history(600)
NOW_S = EPOCH_S + 400 * DAY_S


def ask(name="solve_500", **fields):
    return normalise_request(**{"user": "u1", "name": name, "partition": "cpu", "time_limit_s": 7200} | fields)


def embed(texts):
    """A stand-in that knows only the program's name."""
    return np.array([[zlib.crc32(text.split(", ")[1].split("_")[0].encode()) % 97] for text in texts], np.float32)


@pytest.fixture(scope="module")
def model():
    return train(JOBS, SETTINGS, None, MACHINE).model


@pytest.fixture(scope="module")
def predictor(model):
    return restore(JOBS, SETTINGS, model_from_bytes(model.to_bytes()), MACHINE).predictor


@pytest.fixture
def learner(model):
    return restore(JOBS, SETTINGS, model, MACHINE)


def test_without_history_the_bound_is_the_peak_of_the_jobs_share():
    prediction = Learner(SETTINGS).predictor.predict(ask(cpus=16), NOW_S, NODE)
    assert (prediction.basis, prediction.upper_node_w, prediction.runtime_s) == (Basis.GUESS, 250, 7200)


def test_one_finished_job_counts_at_once_but_the_bound_stays_at_the_peak():
    learner = Learner(SETTINGS)
    learner.ended(finished(1, EPOCH_S, 300, name="solve")._replace(label=Label(300)), NOW_S)
    prediction = learner.predict(ask(), NOW_S, NODE)
    assert (prediction.basis, prediction.avg_node_w) == (Basis.HISTORY, pytest.approx(300))
    assert prediction.min_node_w < 300 < prediction.max_node_w < prediction.upper_node_w == pytest.approx(1000)


@pytest.mark.parametrize(("program", "node_w"), PROGRAMS.items())
def test_an_old_log_predicts_today_with_tight_bounds(predictor, program, node_w):
    prediction = predictor.predict(ask(f"{program}_500"), NOW_S, NODE)
    assert prediction.basis is Basis.MODEL
    assert prediction[:3] == pytest.approx((0.6 * node_w, node_w, 1.2 * node_w), rel=0.08)
    assert node_w < prediction.upper_node_w < 1.3 * node_w
    assert prediction.runtime_s == pytest.approx(node_w // 100 * 300 + 150, abs=350)


def test_restored_bounds_cover_new_jobs(predictor):
    later = history(400, seed=1, start_s=NOW_S)
    held = [job.label.avg_node_w <= predictor.predict(job.request, NOW_S, NODE).upper_node_w for job in later]
    assert 0.9 <= np.mean(held) < 1


def test_jobs_unlike_any_seen_get_cautious_bounds(predictor):
    assert predictor.predict(ask("relax_1", gpus=4), NOW_S, NODE).basis is Basis.GUESS
    assert predictor.predict(ask("relax_1", partition="other"), NOW_S, NODE).upper_node_w == pytest.approx(1000)
    assert predictor.predict(ask("unheard", user="u9"), NOW_S, NODE).upper_node_w >= PROGRAMS["solve"]
    assert predictor.predict(ask("unheard"), NOW_S, NODE).upper_node_w >= PROGRAMS["solve"]


counts = st.none() | st.integers(0, MAX_COUNT)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(name=st.text() | st.from_regex(r"solve_\d{1,300}"), nodes=counts, cpus=counts, gpus=counts, limit_s=counts)
def test_figures_are_finite_and_in_order(predictor, name, nodes, cpus, gpus, limit_s):
    request = ask(name, nodes=nodes, cpus=cpus, gpus=gpus, time_limit_s=limit_s)
    low, avg, high, upper, upper_max, runtime_s, _ = predictor.predict(request, NOW_S, NODE)
    assert 0 < low <= avg <= high <= upper_max < np.inf
    assert avg <= upper <= upper_max
    assert 0 < runtime_s <= (limit_s or np.inf)


def test_explain_names_similar_jobs_and_weighs_the_sources(predictor):
    explanation = predictor.explain(ask(), NOW_S, NODE)
    assert explanation.prediction == predictor.predict(ask(), NOW_S, NODE)
    assert [job.name[:5] for job in explanation.similar] == ["solve"] * 5
    assert sum(weight for _, weight in explanation.sources) == pytest.approx(1, abs=0.05)
    assert "name" in explanation.fields[0][0]


def test_a_replica_gives_the_same_answers_whatever_else_it_is_asked():
    learner = Learner(SETTINGS)
    replica = pickle.loads(pickle.dumps(learner.predictor))
    learner.on_update = lambda update: replica.apply(pickle.loads(pickle.dumps(update)))
    engine, refitter = Engine(learner, MACHINE), Refitter(learner)
    for time_s, _, job in events(JOBS[:120]):
        refitter.poll(time_s)
        engine.observe(job, time_s)
        engine.measure(job.key, Reading(time_s + 100, 400))
        replica.predict(ask("other"), time_s, NODE)
        assert replica.predict(job.request, time_s, NODE) == learner.predictor.predict(job.request, time_s, NODE)
    assert replica.model is not None


def test_the_submit_process_needs_no_training_library(predictor):
    code = "import pickle, sys; p, *a = pickle.load(sys.stdin.buffer); p.predict(*a); print(*sys.modules)"
    given = pickle.dumps((predictor, ask(), NOW_S, NODE))
    loaded = subprocess.run([sys.executable, "-c", code], input=given, capture_output=True, check=True).stdout.split()
    assert not {b"xgboost", b"sklearn", b"pandas", b"torch"} & set(loaded)


def array(learner, count=6):
    tasks = [Job(finished(f"9_{task}", NOW_S).key, ask("relax_500")) for task in range(count)]
    return tasks, [learner.submitted(task, NOW_S, NODE) for task in tasks][-1]


def test_a_waiting_task_follows_its_finished_siblings():
    # Arrays of one name, whose tasks run in turn; only the siblings tell how much an array draws.
    draws_w = np.random.default_rng(0).uniform(200, 600, 60)
    jobs = [
        finished(f"{index}_{task}", EPOCH_S + 7200 * index, node_w, wait_s=700 * task, **ask("relax_500")._asdict())
        for index, node_w in enumerate(draws_w)
        for task in range(8)
    ]
    learner = restore(jobs, SETTINGS, train(jobs, SETTINGS, None, MACHINE).model, MACHINE)
    (*early, late), first = array(learner)
    assert learner.reconsidered(late, first, NOW_S, NODE) is None
    for task in early:
        learner.ended(task._replace(start_s=NOW_S, end_s=NOW_S + 600, label=Label(520)), NOW_S + 600)
    fresh = learner.reconsidered(late, first, NOW_S + 3500, NODE)
    assert fresh.avg_node_w == pytest.approx(520, rel=0.1)
    assert fresh.upper_node_w >= 520


def test_a_waiting_task_follows_a_running_sibling_unless_that_is_capped(learner):
    (early, late), first = array(learner, 2)
    early = early._replace(state=JobState.RUNNING, start_s=NOW_S)
    learner.started(early, NOW_S, NODE)
    before = learner.predict(late.request, NOW_S + 120, NODE, NOW_S)
    learner.measured(early, Reading(NOW_S + 120, 100, lower_bound=True))
    assert learner.predict(late.request, NOW_S + 120, NODE, NOW_S) == before
    learner.measured(early, Reading(NOW_S + 120, 500))
    fresh = learner.reconsidered(late, first, NOW_S + 120, NODE)
    assert fresh.avg_node_w > 1.3 * first.avg_node_w
    assert fresh.upper_node_w >= 500


def test_run_time_is_learnt_without_power_and_a_cancelled_job_teaches_nothing():
    jobs = [job._replace(label=None) for job in JOBS]
    learner = restore(jobs, SETTINGS, train(jobs, SETTINGS, None, MACHINE).model, MACHINE)
    before = learner.predict(ask(), NOW_S, NODE)
    assert (before.basis, before.runtime_s) == (Basis.GUESS, pytest.approx(1950, abs=250))
    cancelled = Job(finished(9, NOW_S).key, ask())
    learner.submitted(cancelled, NOW_S, NODE)
    learner.ended(cancelled._replace(state=JobState.ENDED, end_s=NOW_S), NOW_S)
    assert learner.predict(ask(), NOW_S, NODE) == before


def test_labels_of_another_scope_are_ignored_until_they_take_over(learner):
    for count in range(60):
        job = finished(count, NOW_S, name="solve_500", user="u1", partition="cpu")
        learner.ended(job._replace(label=Label(100, scope=Scope.COMPONENTS)), NOW_S)
        if count == 10:
            assert learner.predict(ask(), NOW_S, NODE).avg_node_w > 400
    assert learner.predict(ask(), NOW_S, NODE).avg_node_w == pytest.approx(100)


def test_a_refit_is_due_by_the_clock_or_on_drift_but_only_with_new_jobs(learner):
    learner.refit_started(NOW_S)
    assert not learner.refit_due(NOW_S + 2 * DAY_S)
    for job in history(55, seed=2, gap_s=1, start_s=NOW_S):
        learner.ended(job, NOW_S)
    assert (learner.refit_due(NOW_S + DAY_S / 2), learner.refit_due(NOW_S + DAY_S)) == (False, True)
    for job in history(15, seed=3, gap_s=1, start_s=NOW_S + 100):
        learner.ended(job._replace(label=Label(job.label.avg_node_w / 2)), NOW_S)
    assert learner.refit_due(NOW_S + DAY_S / 2)


def test_a_model_that_is_worse_on_the_newest_jobs_is_not_kept(model):
    # A spell of faulty labels, and then right ones again.
    later = history(400, seed=4, start_s=EPOCH_S + 40 * DAY_S)
    faulty = [job._replace(label=Label(2000)) for job in later[:340]]
    training = train(JOBS + faulty + later[340:], SETTINGS, model, MACHINE)
    assert training.model is None
    assert training.incumbent_mape < training.holdout_mape
    assert train(JOBS + later, SETTINGS, model, MACHINE).model.trained_jobs == 400


def test_too_few_jobs_are_a_reason_not_an_error():
    assert "too few" in train(JOBS[:10], SETTINGS, None, MACHINE).reason
    assert train([], SETTINGS, None, MACHINE).model is None
    assert restore([], SETTINGS, None, MACHINE).accuracy().jobs == 0


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(recent, "MAX_ENTRIES", 200)
    monkeypatch.setattr(learner_module, "MAX_FOLLOWED_JOBS", 10)
    learner = Learner(SETTINGS)
    for job in JOBS:
        learner.submitted(Job(job.key._replace(cluster="never ends"), job.request), job.key.submit_s, NODE)
        learner.ended(job, job.end_s)
    known = learner.predictor.recent
    assert max(len(known.power), len(known.runtime), len(known.load)) <= 210


@pytest.mark.parametrize("name", MODELS)
def test_every_model_survives_its_file_and_predicts(name):
    chosen = ModelSettings(name)
    trained = train(JOBS[:150], chosen, None, MACHINE, embed).model
    both = [
        restore(JOBS[:150], chosen, each, MACHINE, embed) for each in (trained, model_from_bytes(trained.to_bytes()))
    ]
    first, second = (learner.predict(JOBS[3].request, NOW_S, NODE) for learner in both)
    assert first == second
    assert first.basis is Basis.MODEL
    assert 180 < first.avg_node_w < 650
    if name not in ("mean", "mfreq", "int+knn"):
        assert first.avg_node_w == pytest.approx(JOBS[3].label.avg_node_w, rel=0.3)


def test_a_replica_never_embeds_but_uses_the_learners_answer():
    chosen = ModelSettings("sb+knn")
    learner = restore(JOBS, chosen, train(JOBS, chosen, None, MACHINE, embed).model, MACHINE, embed)
    replica = pickle.loads(pickle.dumps(learner.predictor))
    learner.on_update = replica.apply
    assert replica.predict(ask("solve_x"), NOW_S, NODE).basis is Basis.HISTORY
    answer = learner.predict(ask("solve_x"), NOW_S, NODE)
    assert (answer.basis, replica.predict(ask("solve_x"), NOW_S, NODE)) == (Basis.MODEL, answer)


def test_a_damaged_model_file_is_refused(model):
    data = model.to_bytes()
    header, arrays = unpack(data)
    middle = len(data) // 3
    for damaged in (
        b"",
        data[:middle],
        data[:middle] + bytes(64) + data[middle + 64 :],
        pickle.dumps(model),
        pack(header | {"format": 0}, arrays),
        pack(header, arrays | {"left": arrays["left"] + 10**6}),
        pack(header, arrays | {"feature": arrays["feature"] + 10**6}),
    ):
        with pytest.raises(InputError, match="hpcpowerctl train"):
            model_from_bytes(damaged)


@pytest.mark.parametrize("bad", [{"name": "x"}, {"window_days": 0}, {"refit_days": float("nan")}, {"max_jobs": 1}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=r"model|must be"):
        ModelSettings(**bad)


def trained_on_synthetic_jobs():
    jobs = synthetic_history(500, 1_500_000_000)
    return restore(jobs, ModelSettings(), train(jobs, ModelSettings(), None, Machine()).model, Machine())


def test_a_lower_number_in_a_name_than_any_seen_is_still_that_name():
    request = Request(user="physics", partition="main", name="lattice_qcd_0", nodes=1, cpus=8, time_limit_s=14400)
    assert trained_on_synthetic_jobs().predict(request, 1.5e9, Hardware()).avg_node_w == pytest.approx(470, rel=0.04)


def test_a_new_job_that_has_been_measured_once_outweighs_the_trained_model():
    learner, start_s = trained_on_synthetic_jobs(), 1_500_000_000
    request = Request(user="genome", partition="main", name="fold", nodes=1, cpus=8, time_limit_s=600)
    label = Label(600, source=LabelSource.SENSORS)
    learner.ended(Job(RunKey("", "new", start_s), request, JobState.ENDED, start_s, start_s + 500, label), 1.5e9)
    assert learner.predict(request, 1.6e9, Hardware()).avg_node_w == pytest.approx(600, rel=0.2)


def test_small_jobs_set_no_bound_for_a_whole_node_and_do_not_hide_another_users_whole_node_job():
    learner, hardware = Learner(ModelSettings()), Hardware(idle_node_w=100, rated_node_w=900, cpus=8)

    def ran(number, request, node_w):
        label, start_s = Label(node_w, source=LabelSource.SENSORS), 3600 * number
        job = Job(RunKey("", str(number), start_s), request, JobState.ENDED, start_s, start_s + 60, label)
        learner.ended(job, job.end_s)

    whole = Request(user="ada", name="train", cpus=8, exclusive=True)
    for number in range(300):
        ran(number, Request(user="ada", name="post", cpus=1), 50)
    assert learner.predict(whole, 2e6, hardware).upper_node_w == pytest.approx(900)
    ran(300, whole._replace(user="bob"), 700)
    assert learner.predict(whole, 2e6, hardware).avg_node_w > 5 * 50
    quarter = Request(user="eve", name="new", cpus=2)
    assert learner.predict(quarter, 2e6, hardware, submit_s=1e6).upper_node_w <= 900 / 4 + 1
