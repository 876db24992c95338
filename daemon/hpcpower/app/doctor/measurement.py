"""Checks of what the nodes report, and of what has been learnt from it."""

from collections import defaultdict
from collections.abc import Iterator

from hpcpower.app.doctor.findings import Facts, Finding, Reply, fault, named, ok, skipped, warning

NOTABLE_OFFSET_S = 30
METER_TOLERANCE = 0.05
SHOWN_PROBLEMS = 5
FEWEST_SCORED_JOBS = 100
WORST_MAPE_PCT = 30
LEAST_COVERAGE = 0.85  # of a bound that should cover 0.95
ENOUGH_TO_TRAIN = 1000
DAY_S = 86_400


def _compute_nodes(facts: Facts) -> list[Reply]:
    """A node that serves only the holder is outside the budget."""
    partitions, holder = facts.site.partitions if facts.site else {}, facts.config.budget.holder_partition
    apart = set(partitions[holder].nodes if holder in partitions else ())
    apart.difference_update(*(each.nodes for name, each in partitions.items() if name != holder))
    return [node for node in facts.nodes if node["name"] not in apart]


def _fresh(facts: Facts) -> list[Reply]:
    return [node for node in _compute_nodes(facts) if not node["stale"]]


def reporting(facts: Facts) -> Iterator[Finding]:
    nodes = _compute_nodes(facts)
    if facts.status is None or facts.status["standing_by"]:
        yield skipped("only the acting daemon hears the nodes")
        return
    if all(node["heard_s"] is None for node in nodes):
        yield skipped("no collector has reported")
        return
    found = []
    if stale := [node["name"] for node in nodes if node["stale"] and node["heard_s"] is not None]:
        found.append(warning(f"{named(stale)}: stale", "if they are up, see journalctl -u hpcpower-collector there"))
    if silent := [node["name"] for node in nodes if node["heard_s"] is None]:
        found.append(warning(f"{named(silent)}: never heard", "systemctl enable --now hpcpower-collector there"))
    known = {name for each in facts.site.partitions.values() for name in each.nodes} if facts.site else None
    if known and (strangers := [node["name"] for node in _fresh(facts) if node["name"] not in known]):
        fix = "set `node` in their collector.toml to the scheduler's name"
        found.append(warning(f"{named(strangers)}: in no partition, so no job gets their readings", fix))
    yield from found or [ok(f"all {len(nodes):,} are reporting")]


def sensors(facts: Facts) -> Iterator[Finding]:
    if not (nodes := _fresh(facts)):
        yield skipped("no node is reporting")
        return
    probe, found = "run `hpcpower-collector probe` there", []
    if blind := [node["name"] for node in nodes if node["power_w"] is None]:
        found.append(fault(f"{named(blind)}: no power reading", probe))
    if partial := [node["name"] for node in nodes if node["power_w"] is not None and node["scope"] != "node"]:
        fix = "give them a whole-node meter, or set rest_of_node_w in their collector.toml"
        found.append(warning(f"{named(partial)}: only components are measured, so no watts are given back", fix))
    by_problem = defaultdict(list)
    for node in nodes:
        for problem in node["problems"]:
            by_problem[problem].append(node["name"])
    commonest = sorted(by_problem.items(), key=lambda entry: -len(entry[1]))
    found += [warning(f"{named(names)}: {problem}", probe) for problem, names in commonest[:SHOWN_PROBLEMS]]
    if len(commonest) > SHOWN_PROBLEMS:
        found.append(warning(f"{len(commonest) - SHOWN_PROBLEMS:,} more problems", "hpcpowerctl nodes"))
    yield from found or [ok(f"whole-node power on {len(nodes):,} nodes")]


def clocks(facts: Facts) -> Iterator[Finding]:
    offsets_s = {node["name"]: abs(node["clock_offset_s"] or 0) for node in _fresh(facts)}
    if not offsets_s:
        yield skipped("no node is reporting")
    elif off := [name for name, offset_s in offsets_s.items() if offset_s > NOTABLE_OFFSET_S]:
        message = f"{named(off)}: up to {max(offsets_s.values()):,.0f} s off; MUNGE refuses a clock that is minutes off"
        yield warning(message, "run chrony or another NTP client there")
    else:
        yield ok(f"within {NOTABLE_OFFSET_S} s of this host's")


def meter(facts: Facts, meter_w: float | None) -> Iterator[Finding]:
    if meter_w is None:
        yield skipped("give --meter with the facility meter's reading to compare")
        return
    nodes, outside_w = _compute_nodes(facts), facts.config.budget.outside_w
    unread = [node["name"] for node in nodes if node["power_w"] is None or node["scope"] != "node"]
    if len(unread) == len(nodes):
        yield warning("no node has a whole-node reading to compare with the meter", "see the nodes and sensors checks")
        return
    nodes_w = sum(node["power_w"] or 0 for node in nodes if node["scope"] == "node")
    ours_w = nodes_w + outside_w
    said = f"the meter reads {meter_w:,.0f} W; the nodes and budget.outside_w make {ours_w:,.0f} W"
    if abs(meter_w - ours_w) <= METER_TOLERANCE * meter_w:
        yield ok(said)
    elif unread and meter_w > ours_w:
        yield warning(f"{said}, without {named(unread)}", "compare again when every node that is on has a reading")
    elif meter_w < nodes_w:
        yield warning(said, "the nodes alone read more: check their sensors, and that the meter covers them all")
    else:
        # Too little counted lets the real draw pass the budget; too much only wastes some.
        level = fault if meter_w > ours_w else warning
        yield level(said, f"if that lasts, set budget.outside_w = {meter_w - nodes_w:.0f}")


def model(facts: Facts) -> Iterator[Finding]:
    if (status := facts.status) is None:
        yield skipped("the daemon does not answer")
        return
    found, fitted, accuracy = [], status["model"], status["accuracy"]
    if not status["labelled_jobs"]:
        fix = "wait for measured jobs to end, or `hpcpowerctl import` a history with energy"
        found.append(warning("no job with measured power is known, so predictions are guesses", fix))
    elif not fitted and status["labelled_jobs"] >= ENOUGH_TO_TRAIN:
        found.append(warning(f"there are {status['labelled_jobs']:,} measured jobs but no model", "hpcpowerctl train"))
    if fitted and (age_days := (facts.now_s - fitted["trained_s"]) / DAY_S) > facts.config.model.window_days:
        fix = "check that new jobs are measured; `hpcpowerctl train` says why a fit is not taken"
        found.append(warning(f"the model's newest job ended {age_days:,.0f} days ago", fix))
    if accuracy and accuracy["jobs"] >= FEWEST_SCORED_JOBS:
        if (accuracy["mape_pct"] or 0) > WORST_MAPE_PCT:
            message = f"predictions were {accuracy['mape_pct']:.0f}% off on the last {accuracy['jobs']:,} jobs"
            found.append(warning(message, "hpcpowerctl train; `hpcpowerctl explain JOB` shows what one rests on"))
        if accuracy["bound_coverage"] is not None and accuracy["bound_coverage"] < LEAST_COVERAGE:
            message = f"the 95% bound held for only {accuracy['bound_coverage']:.0%} of recent jobs"
            found.append(warning(message, "hpcpowerctl train; until it recovers, leave a margin in the budget"))
    basis = f"{fitted['name']}, from {fitted['trained_jobs']:,} jobs" if fitted else "none yet; recent jobs answer"
    yield from found or [ok(basis)]
