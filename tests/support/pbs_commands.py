"""A stand-in for PBS's commands and log, in the forms that OpenPBS 23.06 was seen to write, with a plain scheduler."""

import re
import time

from hpcpower.schedulers.commands import RefusedError

CPUS = 32


class StandInCommands:
    def __init__(self, home):
        self.home, self.jobs, self.calls, self._next_id = home, {}, [], 1
        self.server = {"scheduling": "True", "default_queue": "workq", "pbs_version": "23.06.06"}
        self.queues = {"workq": {"queue_type": "Execution"}}
        self.vnodes = {"pbs1": {"state": "free", "resources_available.host": "pbs1", "resources_available.ncpus": CPUS}}
        (home / "server_priv" / "accounting").mkdir(parents=True)

    def add(self, name="job", state="Q", array=False, **fields):
        address, self._next_id = f"{self._next_id}{'[]' if array else ''}.pbs1", self._next_id + 1
        resources = {
            f"Resource_List.{key}": fields.pop(key) for key in ("select", "watts", "walltime") if key in fields
        }
        common = {"Job_Name": name, "Job_Owner": "daemon@pbs1", "job_state": state, "queue": "workq"}
        self.jobs[address] = common | {"ctime": int(time.time())} | resources | fields
        self._schedule()
        return address

    def delete(self, address):
        job = self.jobs.pop(address)
        if job["job_state"] == "R":
            head = f"user=daemon group=daemon jobname={job['Job_Name']} queue=workq ctime={job['ctime']} qtime=1"
            tail = f"start={job['stime']} exec_host=pbs1/0 end={int(time.time())} Exit_status=271 run_count=1"
            with (self.home / "server_priv" / "accounting" / time.strftime("%Y%m%d")).open("a") as log:
                log.write(f"{time.strftime('%m/%d/%Y %H:%M:%S')};E;{address};{head} {tail}\n")
        self._schedule()

    def _assigned_w(self):
        return sum(int(job.get("Resource_List.watts", 0)) for job in self.jobs.values() if job["job_state"] == "R")

    def _schedule(self):
        for job in (job for job in self.jobs.values() if job["job_state"] == "Q"):
            free_w = int(self.server.get("resources_available.watts", 2**62)) - self._assigned_w()
            if int(job.get("Resource_List.watts", 0)) <= free_w:
                job |= {"job_state": "R", "stime": int(time.time()), "exec_host": "pbs1/0", "run_count": 1}
            else:
                job["comment"] = "Not Running: Insufficient amount of server resource: watts (R: 1 A: 0 T: 1)"

    def __call__(self, argv):
        self.calls.append(argv)
        if argv[0] in ("qmgr", "qalter"):
            return self._qmgr(argv[2]) if argv[0] == "qmgr" else self._qalter(argv[2], argv[3:])
        opening, records = {
            "-B": ("Server: ", {"pbs1": self.server | {"resources_assigned.watts": self._assigned_w()}}),
            "-Q": ("Queue: ", self.queues),
            "-f": ("Job Id: ", self.jobs),
            "-a": ("Name=", self.vnodes),
        }[argv[1]]
        cells = ([opening + name, *map(_cell, record.items())] for name, record in records.items())
        return "".join(argv[-1].removeprefix("-D").join(each) + "\n" for each in cells)

    def _qmgr(self, command):
        if command == "list resource":
            return "Resource watts\n    type = long\n    flag = qr\n\nResource plain\n    type = long\n\n"
        verb, _, setting = command.split()
        key, _, value = setting.partition("=")
        if key == "scheduling":
            self.server[key] = "True"
            self._schedule()
        elif verb == "set":
            self.server[key] = value
        else:
            del self.server[key]
        return ""

    def _qalter(self, settings, addresses):
        for address in addresses:
            if self.jobs.get(address, {}).get("job_state") not in ("Q", "H", "B"):
                raise RefusedError(f"qalter failed: qalter: Unknown Job Id {address}")
            for key, value in re.findall(r'(\w+)=("[^"]*"|[^,]*)', settings):
                self.jobs[address][f"Resource_List.{key}"] = value.strip('"')
        return ""


def _cell(pair):
    key, value = pair
    return f"{key}={time.asctime(time.gmtime(value)) if key in ('ctime', 'stime') else value}"
