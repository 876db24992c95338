"""The daemon gives the figures that a replay of the same events gives."""

import dataclasses
from collections import Counter

from hpcpower.app.annotate import annotate
from hpcpower.app.models import stored_history
from hpcpower.domain.job import JobState
from hpcpower.domain.prediction import Basis
from hpcpower.domain.queue import Accounted
from hpcpower.engine.engine import Engine
from hpcpower.replay.history import Step, events, restore
from hpcpower.sandbox.history import synthetic_history
from hpcpower_proto.v1 import admin_pb2
from hpcpower_proto.v1.submit_pb2 import Submission
from support.virtual import NODES, START_S, Virtual


def on_this_cluster(job, number):
    request = job.request._replace(mem_mb=1000 * job.request.nodes, exclusive=True)
    return job._replace(key=job.key._replace(cluster="test", job_id=str(number)), request=request)


def submission(request):
    texts = {name: getattr(request, name).encode() for name in ("user", "name", "partition")}
    sizes = {
        "min_nodes": request.nodes,
        "tasks": request.cpus,
        "mem_per_node_mb": 1000,
        "time_limit_s": request.time_limit_s,
    }
    return Submission(**texts, **sizes, exclusive=True)


def test_the_submit_replica_and_the_stored_predictions_match_the_replay(tmp_path):
    site = Virtual(tmp_path, scheduler={"accounting_interval_s": 0.001})
    site.scheduler.site = dataclasses.replace(site.scheduler.site, accounting=True)
    past = [on_this_cluster(job, n) for n, job in enumerate(synthetic_history(400, START_S))]
    coming = [on_this_cluster(job, n) for n, job in enumerate(synthetic_history(120, START_S + 110_000, seed=1), 1000)]
    site.core.store.jobs.add_finished(past)
    site.round(0)
    assert site.call("Train", admin_pb2.TrainRequest())["installed"]

    model, machine = site.core.engine.learner.predictor.model, site.core.machine
    replay = Engine(restore(stored_history(site.core), site.config.model, model, machine), machine)
    basis = set()
    # A poll cannot tell the order of two events in one second.
    moments = Counter(time_s for time_s, _, _ in events(coming))
    apart = [job for job in coming if {moments[each] for each in (job.key.submit_s, job.start_s, job.end_s)} == {1}]
    assert len(apart) > 100
    for time_s, step, job in events(apart):
        site.now_s, job_id = time_s, job.key.job_id
        tracked = replay.observe(job, time_s)
        if step is Step.SUBMIT:
            replica = site.replica.servicer
            annotation, _ = annotate(submission(job.request), replica.predictor, replica.around, time_s)
            answered = (annotation.min_node_w, annotation.avg_node_w, annotation.max_node_w, annotation.upper_node_w)
            assert answered == tracked.prediction[:4]
            basis.add(tracked.prediction.basis)
            site.submit(job_id, {"eligible": False}, **job.request._asdict())
        elif step is Step.START:
            site.run(job_id, NODES[: job.request.nodes])
        else:
            site.end(job_id)
            site.scheduler.accounted.append(Accounted(job))
        site.round(0)
        if job.state is JobState.RUNNING:
            assert site.job(job_id)["predicted"] == tracked.prediction._asdict()
    assert basis == {Basis.MODEL}
