"""hpcpower's hook for PBS nodes: tells hpcpower-collector about jobs, and copies their energy into accounting.

An error in execjob_begin would get the job held, so every error is caught. Python 3.6, standard library only.
"""

import json
import re
import time
from pathlib import Path

import pbs

STALE_S = 600
J_PER_KWH = 3.6e6


def notice_folder():
    settings = {"notice_dir": "/run/hpcpower-collector", "node": pbs.get_local_nodename().partition(".")[0]}
    if pbs.hook_config_filename:
        settings.update(json.loads(Path(pbs.hook_config_filename).read_bytes()))
    folder = Path(settings["notice_dir"], settings["node"])
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def run_name(job_id, job):
    """As the daemon spells it: 12_3-1 for the first run of 12[3].server."""
    number = job_id.partition(".")[0].replace("[", "_").rstrip("]")
    return f"{number}-{int(job.run_count or 1)}"


def uptime_s():
    return Path("/proc/uptime").read_text().split()[0]


def cpus_here(job):
    """A vnode is named for its host, with a suffix such as [0] where the host has several."""
    host = pbs.get_local_nodename().partition(".")[0]
    vnodes = re.findall(r"([^(+:.\[]+)[^(+:]*:([^+)]*)", str(job.exec_vnode))
    return sum(int(cpus) for name, held in vnodes if name == host for cpus in re.findall(r"\bncpus=(\d+)", held))


def begin(folder, job):
    draft = folder / f"{run_name(job.id, job)}.draft"
    draft.write_text(f"started={uptime_s()}\ncpus={cpus_here(job)}\ncgroup={job.id}\n")
    draft.replace(draft.with_suffix(".start"))


def end(notice):
    with notice.open("a") as file:
        file.write(f"ended={uptime_s()}\n")
    notice.replace(notice.with_suffix(".end"))


def account(folder, job_id, job):
    """PBS adds up the figures of a job's nodes."""
    try:
        joules, seconds = map(float, (folder / f"{run_name(job_id, job)}.energy").read_text().split())
    except FileNotFoundError:
        return
    job.resources_used["hpcpower_joules"] = round(joules)
    job.resources_used["hpcpower_seconds"] = round(seconds)
    job.resources_used["energy"] = joules / J_PER_KWH


def tidy(folder, jobs):
    """Closes the notices of jobs whose end hook never ran, and removes what no collector has taken."""
    here = {run_name(job_id, job) for job_id, job in jobs.items()}
    for path in list(folder.glob("*-*")):
        if path.stem not in here and time.time() - path.stat().st_mtime > STALE_S:
            if path.suffix == ".start":
                end(path)
            else:
                path.unlink()


def main():
    event = pbs.event()
    try:
        folder = notice_folder()
        if event.type == pbs.EXECJOB_BEGIN:
            begin(folder, event.job)
        elif event.type == pbs.EXECJOB_END:
            end(folder / f"{run_name(event.job.id, event.job)}.start")
        elif event.type == pbs.EXECJOB_EPILOGUE:
            account(folder, event.job.id, event.job)
        else:
            for job_id, job in event.job_list.items():
                account(folder, job_id, job)
            tidy(folder, event.job_list)
    except (Exception, KeyboardInterrupt) as error:  # the hook's alarm arrives as the second
        pbs.logmsg(pbs.LOG_WARNING, f"hpcpower: {error!a}"[:400])


main()
