"""hpcpowerctl status"""

import click

from hpcpower.cli.common import print_fields, print_json, watts, when
from hpcpower.cli.daemon import call, store_options


@click.command()
@store_options
def command(as_json: bool) -> None:
    """Show the daemon, the store, the model and the budget."""
    from hpcpower_proto.v1.admin_pb2 import StatusRequest

    status = call("Status", StatusRequest())
    if as_json:
        print_json(status)
        return
    running, model, accuracy = status["daemon_running"], status["model"], status["accuracy"]
    untrained = (
        "none yet; answers come from recent jobs" if status["labelled_jobs"] else "none yet; answers are guesses"
    )
    print_fields(
        [
            ("Daemon", f"{status['version']}, running since {when(status['started_s'])}" if running else "not running"),
            ("Role", "standing by; another daemon acts" if status["standing_by"] else None),
            ("Cluster", status["cluster"] and f"{status['cluster']} ({status['scheduler']})"),
            ("Last poll", when(status["polled_s"])),
            ("Queue", status["polled_s"] and f"{status['running_jobs']:,} running, {status['pending_jobs']:,} pending"),
            ("History", f"{status['stored_jobs']:,} jobs, {status['labelled_jobs']:,} with measured power"),
            (
                "Model",
                f"{model['name']}, from {model['trained_jobs']:,} jobs up to {when(model['trained_s'])}"
                if model
                else untrained,
            ),
            ("Error", accuracy and f"{accuracy['mape_pct']:.1f}% on the last {accuracy['jobs']:,} jobs"),
            *(("Forecast", line) for line in status["forecasts"]),
            ("Budget", watts(status["budget_w"]) or "none"),
            ("Mode", status["mode"]),
            ("Collectors", f"{status['reporting_nodes']:,} nodes" if status["reporting_nodes"] else None),
            ("Measured", watts(status["measured_w"])),
            *(("Problem", problem) for problem in status["problems"]),
        ]
    )
