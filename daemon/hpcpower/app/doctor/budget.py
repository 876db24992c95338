"""Checks of the budget that hold for any scheduler."""

from collections.abc import Iterator

from hpcpower.app.doctor.findings import Facts, Finding, fault, ok, skipped, warning


def licences(facts: Facts) -> Iterator[Finding]:
    config, found = facts.config, []
    for domain in facts.budget["domains"] if facts.budget else ():
        name, for_jobs_w = domain["licence"], int(domain["budget_w"] - domain["fixed_w"])
        if config.scheduler.kind == "pbs":
            fix = "hpcpowerctl setup pbs --apply"
        elif domain["name"]:
            fix = f"put {name}:{for_jobs_w} in slurm.conf's Licenses, and run `scontrol reconfigure`"
        else:
            fix = f"hpcpowerctl setup slurm --watts {for_jobs_w} --apply, or change a total that you wrote yourself"
        if not (total := facts.totals.get(name)):
            level = fault if facts.enforcing else warning
            found.append(level(f"the scheduler has no {name}, so the budget cannot be enforced", fix))
        elif total < for_jobs_w:
            found.append(warning(f"the total of {name} is {total:,}, under the {for_jobs_w:,} W left to jobs", fix))
    if facts.budget and (large := facts.budget["never_fit"]):
        fix = f"hpcpowerctl budget override {large[0]['job_id']}"
        found.append(warning(f"{len(large)} waiting jobs need more watts than there can ever be", fix))
    if found:
        yield from found
    elif total := facts.totals.get(config.budget.licence):
        state = "is counted" if config.scheduler.kind == "pbs" else f"has a total of {total:,}"
        yield ok(f"{config.budget.licence} {state}")
    else:
        yield skipped(f"there is no {config.budget.licence}, so jobs can only be annotated")
