"""hpcpower's hook for PBS nodes: tells hpcpower-collector about jobs, and copies their energy into accounting.

An error in execjob_begin would get the job held, so every error is caught. Python 3.6, standard library only.
"""

import json
import os
import re
import time

import pbs

STALE_S = 600
J_PER_KWH = 3.6e6


def notice_folder():
    settings = {"notice_dir": "/run/hpcpower-collector", "node": pbs.get_local_nodename().partition(".")[0]}
    if pbs.hook_config_filename:
        with open(pbs.hook_config_filename, encoding="utf-8") as file:
            settings.update(json.load(file))
    folder = os.path.join(settings["notice_dir"], settings["node"])
    for path in (settings["notice_dir"], folder):
        os.makedirs(path, 0o700, exist_ok=True)
    return folder


def run_name(job_id, job):
    """As the daemon spells it: 12_3-1 for the first run of 12[3].server."""
    number = job_id.partition(".")[0].replace("[", "_").rstrip("]")
    return f"{number}-{int(job.run_count or 1)}"


def uptime_s():
    with open("/proc/uptime", encoding="ascii") as file:
        return file.read().split()[0]


def cpus_here(job):
    """A vnode is named for its host, with a suffix such as [0] where the host has several."""
    host = pbs.get_local_nodename().partition(".")[0]
    vnodes = re.findall(r"([^(+:.\[]+)[^(+:]*:([^+)]*)", str(job.exec_vnode))
    return sum(int(cpus) for name, held in vnodes if name == host for cpus in re.findall(r"\bncpus=(\d+)", held))


def begin(folder, job):
    notice = os.path.join(folder, run_name(job.id, job))
    with open(notice + ".draft", "w", encoding="utf-8") as file:
        file.write(f"started={uptime_s()}\ncpus={cpus_here(job)}\ncgroup={job.id}\n")
    os.rename(notice + ".draft", notice + ".start")


def end(folder, name):
    notice = os.path.join(folder, name)
    with open(notice + ".start", "a", encoding="utf-8") as file:
        file.write(f"ended={uptime_s()}\n")
    os.rename(notice + ".start", notice + ".end")


def account(folder, job_id, job):
    """PBS adds up the figures of a job's nodes."""
    try:
        with open(os.path.join(folder, run_name(job_id, job) + ".energy"), encoding="ascii") as file:
            joules, seconds = map(float, file.read().split())
    except FileNotFoundError:
        return
    job.resources_used["hpcpower_joules"] = round(joules)
    job.resources_used["hpcpower_seconds"] = round(seconds)
    job.resources_used["energy"] = joules / J_PER_KWH


def tidy(folder, jobs):
    """Closes the notices of jobs whose end hook never ran, and removes what no collector has taken."""
    here = {run_name(job_id, job) for job_id, job in jobs.items()}
    for entry in list(os.scandir(folder)):
        name, _, kind = entry.name.rpartition(".")
        if "-" in name and name not in here and time.time() - entry.stat().st_mtime > STALE_S:
            if kind == "start":
                end(folder, name)
            else:
                os.unlink(entry.path)


def main():
    event = pbs.event()
    try:
        folder = notice_folder()
        if event.type == pbs.EXECJOB_BEGIN:
            begin(folder, event.job)
        elif event.type == pbs.EXECJOB_END:
            end(folder, run_name(event.job.id, event.job))
        elif event.type == pbs.EXECJOB_EPILOGUE:
            account(folder, event.job.id, event.job)
        else:
            for job_id, job in event.job_list.items():
                account(folder, job_id, job)
            tidy(folder, event.job_list)
    except (Exception, KeyboardInterrupt) as error:  # the hook's alarm arrives as the second
        pbs.logmsg(pbs.LOG_WARNING, f"hpcpower: {error!a}"[:400])


main()
