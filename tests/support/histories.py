"""A small synthetic job history in which the name decides the power."""

import random

from hpcpower.domain.job import Job, JobState, Label, RunKey, normalise_request

EPOCH_S = 1_700_000_000
PROGRAMS = {"relax": 200.0, "render": 350.0, "solve": 600.0}


def finished(job_id, submit_s, node_w=None, *, wait_s=0, run_s=600, **request):
    label = None if node_w is None else Label(node_w, 0.6 * node_w, 1.2 * node_w)
    start_s = submit_s + wait_s
    key = RunKey("", str(job_id), submit_s)
    return Job(key, normalise_request(**request), JobState.ENDED, start_s, start_s + run_s, label)


def history(count=400, *, seed=0, gap_s=600, start_s=EPOCH_S):
    """All times are multiples of five minutes, so that many events tie."""
    draw = random.Random(seed)
    jobs = []
    for index in range(count):
        program = draw.choice(list(PROGRAMS))
        jobs.append(
            finished(
                index,
                start_s + index * gap_s,
                PROGRAMS[program] * draw.lognormvariate(0, 0.04),
                wait_s=draw.choice([0, 300, 1200]),
                run_s=int(PROGRAMS[program] // 100) * 300 + draw.choice([0, 300]),
                user=draw.choice(["u1", "u2"]),
                name=f"{program}_{draw.randrange(1000)}",
                partition="cpu",
                nodes=draw.choice([1, 2]),
                time_limit_s=7200,
            )
        )
    return jobs


def write_csv(path, jobs):
    lines = ["job_id,user,name,nodes,submit_time,start_time,end_time,avg_node_w,max_node_w"]
    for job in jobs:
        watts = (job.label.avg_node_w, job.label.max_node_w) if job.label else ("", "")
        who = (job.key.job_id, job.request.user, job.request.name, job.request.nodes)
        lines.append(",".join(map(str, (*who, job.key.submit_s, job.start_s, job.end_s, *watts))))
    path.write_text("\n".join(lines) + "\n")
    return path
