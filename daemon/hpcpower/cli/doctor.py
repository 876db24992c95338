"""hpcpowerctl doctor"""

from collections import Counter

import click

from hpcpower.cli.budget import Watts
from hpcpower.cli.common import print_json, setting
from hpcpower.cli.daemon import store_options

COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command(epilog="Exit codes: 0 no fault, 1 a fault (with --strict, also a warning), 2 bad usage, 5 not allowed.")
@click.option("--meter", "meter_w", type=Watts(), help="What the facility's meter reads now, such as 812kW.")
@click.option("--test-job/--no-test-job", default=True, help="Submit a held job, and cancel it. On by default.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@store_options
def command(meter_w: float | None, test_job: bool, strict: bool, as_json: bool) -> None:
    """Check the chain from submission to measurement, and print each fix. Run it as root on the daemon's host."""
    from hpcpower.app.doctor.examine import examine

    findings = []
    for check, finding in examine(setting("--config"), setting("--state-dir"), meter_w=meter_w, test_job=test_job):
        findings.append({"check": check, **finding._asdict()})
        if not as_json:
            level = click.style(f"{finding.level:<8}", fg=COLOURS.get(finding.level))
            click.echo(f"{level} {check:<17} {finding.message}")
            if finding.fix:
                click.echo(f"{'':<26} Fix: {finding.fix}")
    counts = Counter(finding["level"] for finding in findings)
    if as_json:
        print_json({"faults": counts["fault"], "warnings": counts["warning"], "findings": findings})
    else:
        click.echo(f"\nFaults: {counts['fault']}. Warnings: {counts['warning']}.")
    if counts["fault"] or (strict and counts["warning"]):
        raise SystemExit(1)
