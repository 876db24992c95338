"""Submit-time accuracy on a job file, as ratios to the better of the published INT+RF and INT+XG models."""

import argparse
import json
import time
from pathlib import Path

from hpcpower.app.evaluate_jobs import evaluate_files
from hpcpower.predict.settings import ModelSettings
from hpcpower.replay.jobs_evaluation import OURS, Plan

BASELINES = ("int+rf", "int+xg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path)
    parser.add_argument("--warmup-days", type=float, default=3)
    parser.add_argument("--at", choices=("submit", "start"), default="submit")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    began_s = time.process_time()
    plan = Plan(ModelSettings(), args.warmup_days, at_start=args.at == "start", baselines=BASELINES)
    summary = evaluate_files([args.jobs], {}, plan)
    result = {}
    for target, models in summary["power"].items():
        for measure in ("mape", "weighted_mape"):
            if published := [models[name][measure] for name in BASELINES if name in models]:
                result[f"{target[:3]}_{measure}_ratio"] = models[OURS][measure] / min(published)
    for name, figure in summary["bounds"].get("upper_node_w", {}).items():
        result[f"upper_{name}"] = figure
    minutes = summary["runtime_mae_min"]
    if last_two := minutes.get("user's last two jobs"):
        result["runtime_ratio"] = minutes[OURS] / last_two
    result["cpu_s"] = time.process_time() - began_s
    print(json.dumps(result) if args.json else "\n".join(f"{key:24} {value:.3f}" for key, value in result.items()))


if __name__ == "__main__":
    main()
