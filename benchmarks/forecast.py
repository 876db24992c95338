"""The CPU time of forecasting many running jobs at once, and of training VRNN.

The running jobs are synthetic, each with eight finished kin. VRNN is trained only on files that you give.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from hpcpower.app.evaluate_jobs import read_finished
from hpcpower.domain.hardware import Machine
from hpcpower.domain.job import Job, JobState, Request, RunKey
from hpcpower.domain.reading import Reading
from hpcpower.engine.engine import Engine
from hpcpower.engine.forecasts import Area, Forecasts
from hpcpower.engine.learner import Learner
from hpcpower.forecast.running.tracks import Track
from hpcpower.forecast.running.vrnn import Vrnn
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.formats.curves import read_curves
from hpcpower.formats.options import ReadOptions
from hpcpower.predict.settings import ModelSettings
from hpcpower.replay.running import train
from hpcpower.replay.running_evaluation import matched

SETTINGS = ForecastSettings()
KINDS, KIN, STEPS, ROUNDS = 100, 8, 40, 8


def timed(work):
    began_s = time.process_time()
    work()
    return time.process_time() - began_s


def updates(count):
    random, step_s = np.random.default_rng(0), SETTINGS.step_s
    shapes_w = np.repeat(random.uniform(150, 600, (KINDS, STEPS // 5)), 5, axis=1)

    def job(number, start_s):
        request = Request(user=f"u{number % KINDS}", name="run")
        return Job(RunKey("", str(number), start_s), request, JobState.RUNNING, start_s)

    finished = []
    for number in range(KINDS * KIN):
        start_s = number // KINDS * (STEPS + 1) * step_s
        node_w = shapes_w[number % KINDS] + random.normal(0, 5, STEPS)
        finished.append(Track.of(job(number, start_s), start_s + step_s * np.arange(STEPS), node_w, step_s))
    start_s = KIN * (STEPS + 1) * step_s
    engine = Engine(Learner(ModelSettings()), Machine())
    forecasts = Forecasts(engine, SETTINGS)
    forecasts.jobs.install(train(finished, SETTINGS, start_s))
    for track in finished:
        forecasts.finished(track.job, track)
    running = [engine.observe(job(number, start_s), start_s) for number in range(count)]
    areas = {"all": Area(0.0)}

    def one_round(step):
        now_s = start_s + (step + 1) * step_s
        node_w = (shapes_w[np.arange(count) % KINDS, step] + random.normal(0, 5, count)).tolist()
        readings = {each.job.key: Reading(now_s, power_w) for each, power_w in zip(running, node_w, strict=True)}

        def add_up():
            forecasts.observe(running, areas, now_s)
            forecasts.of_system(running, forecasts.of_jobs(running, now_s), [], areas, now_s)

        update_s = timed(lambda: forecasts.hear(readings, now_s))
        return update_s, timed(add_up), timed(lambda: [engine.measure(*each) for each in readings.items()])

    times_s = np.array([one_round(step) for step in range(ROUNDS)])
    update_s, system_s, measure_s = np.median(times_s[1:], axis=0).round(3).tolist()
    return {
        "jobs": count,
        "members": forecasts.jobs.method.members(),
        "first_update_s": round(times_s[0, 0], 3),
        "update_s": update_s,
        "system_s": system_s,
        "update_over_readings": round(update_s / measure_s, 1),
    }


def vrnn_training(jobs_path, curves_path):
    jobs, curves, _ = matched(read_finished([jobs_path], ReadOptions())[0], read_curves(curves_path))
    network = Vrnn(SETTINGS.steps)
    for job in jobs:
        if job.key in curves:
            network.remember(Track.of(job, *curves[job.key], SETTINGS.step_s))
    return {"vrnn_curves": len(curves), "vrnn_training_s": round(timed(network.fit), 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--vrnn", nargs=2, type=Path, metavar=("JOBS", "CURVES"))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    result = updates(args.jobs) | (vrnn_training(*args.vrnn) if args.vrnn else {})
    print(json.dumps(result) if args.json else "\n".join(f"{name}: {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
