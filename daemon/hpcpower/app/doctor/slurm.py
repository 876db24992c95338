"""Checks of Slurm's side."""

import functools
from collections.abc import Iterator, Mapping

from hpcpower.app.config import Config
from hpcpower.app.doctor import budget, daemon
from hpcpower.app.doctor.findings import Check, Facts, Finding, fault, named, ok, skipped, warning
from hpcpower.app.setup.job_submit import Places, chained_places
from hpcpower.app.setup.plan import read_text
from hpcpower.app.setup.slurm import Controller, install_hint
from hpcpower.domain.note import read_note
from hpcpower.domain.site import Site
from hpcpower.schedulers.commands import RefusedError
from hpcpower.store.folder import StateFolder

SETUP = "hpcpowerctl setup slurm --apply"
TEST_JOB = ("--hold", "--job-name=hpcpower-doctor", "--time=1", "--export=NIL", "--output=/dev/null", "--wrap=true")
# A busy host may miss the plugin's deadline once.
TEST_JOBS = 2


class SlurmChecks:
    def __init__(self, config: Config, site: Site, test_job: bool) -> None:
        self._config, self._site, self._test_job = config, site, test_job

    def by_name(self) -> Mapping[str, Check]:
        return {
            "plugin": self._plugin,
            "sockets": lambda facts: daemon.submit_socket(facts, self._controller.user),
            "test job": self._submission,
            "licence": budget.licences,
            "bf_licenses": self._backfill,
            "reclaim_licenses": self._preemption,
            "holder": self._holder,
            "accounting": self._accounting,
        }

    @functools.cached_property
    def _controller(self) -> Controller:
        return Controller(self._config)

    def _plugin(self, _facts: Facts) -> Iterator[Finding]:
        controller, path = self._controller, self._controller.script_path
        script = read_text(path)
        if not controller.lists("JobSubmitPlugins", "lua"):
            yield fault("JobSubmitPlugins does not have lua", SETUP)
        elif script is None:
            yield fault(f"{path} is missing, so slurmctld will not start again", SETUP)
        elif (places := chained_places(script)) is None:
            yield fault(f"{path} does not chain hpcpower", SETUP)
        else:
            yield from list(self._plugin_files(places)) or [ok(f"chained in {path}")]

    def _plugin_files(self, places: Places) -> Iterator[Finding]:
        user, script = self._controller.user, self._controller.script_path
        for path in (script, places.script, places.module):
            if not path.exists():
                yield fault(f"{path} is missing", install_hint(places.module_folder.parent.parent))
            elif barrier := daemon.out_of_reach(path, user, daemon.READ):
                yield fault(f"{user.pw_name} may not read {path}", f"chmod o+rX {barrier}")
        ours = {"socket": self._config.submit_socket, "policy": StateFolder(self._config.state_dir).policy}
        for key, path in ours.items():
            if getattr(places, key).resolve() != path.resolve():
                message = f"the plugin's {key} is {getattr(places, key)}, but the daemon's is {path}"
                yield fault(message, f'give hpcpower.chain{{{key} = "{path}"}} in {script}')

    def _submission(self, facts: Facts) -> Iterator[Finding]:
        if not self._test_job or facts.status is None:
            yield skipped("the daemon does not answer" if self._test_job else "not asked for")
            return
        try:
            note = next(filter(None, (self._note_of_a_held_job() for _ in range(TEST_JOBS))), None)
        except RefusedError as error:
            yield skipped(f"the site's rules refuse a plain job ({error})")
            return
        if note:
            yield ok(f"a held job was given {note}, and cancelled")
        else:
            yield fault("a held job got no prediction", "look for lines with `hpcpower:` or `lua` in slurmctld's log")

    def _note_of_a_held_job(self) -> str | None:
        run, field = self._controller.run, self._config.scheduler.note_field
        job_id = run(["sbatch", "--parsable", "--chdir=/", *TEST_JOB]).strip().partition(";")[0]
        # At once, or the daemon's next poll could add the note that the plugin did not.
        run(["scancel", job_id])
        note = read_note(
            run(["squeue", "--all", "--states=all", "--noheader", f"--jobs={job_id}", f"--Format={field}:1024"])
        )
        return note and f"{note.avg_node_w:,.0f} W a node"

    def _backfill(self, facts: Facts) -> Iterator[Finding]:
        if not facts.may_enforce:
            yield skipped("only a budget needs it")
        elif not self._controller.lists("SchedulerType", "backfill"):
            yield skipped("there is no backfill")
        elif self._controller.lists("SchedulerParameters", "bf_licenses"):
            yield ok("backfill plans for watts")
        else:
            yield fault("SchedulerParameters lacks bf_licenses, so small jobs can starve large ones of watts", SETUP)

    def _preemption(self, facts: Facts) -> Iterator[Finding]:
        preempts = self._site.qos_preempts or any(each.preempts for each in self._site.partitions.values())
        if not (facts.may_enforce and preempts):
            yield skipped("only a budget with preemption needs it")
        elif self._site.version < "23.02":
            yield skipped("Slurm has it from 23.02; the daemon credits an urgent job with its victims' watts")
        elif self._controller.lists("PreemptParameters", "reclaim_licenses"):
            yield ok("urgent jobs can preempt for watts")
        else:
            fix = "add reclaim_licenses to PreemptParameters, and run `scontrol reconfigure`"
            yield warning("an urgent job that finds free nodes but no free watts cannot preempt for them", fix)

    def _holder(self, facts: Facts) -> Iterator[Finding]:
        name, partitions = self._config.budget.holder_partition, self._site.partitions
        if not facts.may_enforce:
            yield skipped("only a budget needs it")
        elif name not in partitions:
            message = f"there is no partition {name}, so the holder takes a CPU in {self._site.default_partition}"
            yield warning(message, "hpcpowerctl setup slurm --holder-node NODE --apply")
        else:
            yield from list(self._holder_faults(name)) or [ok(f"partition {name} on {named(partitions[name].nodes)}")]

    def _holder_faults(self, name: str) -> Iterator[Finding]:
        row, nodes = self._controller.partitions()[name], self._site.partitions[name].nodes
        edit = f"on the line of partition {name} in slurm.conf, and run `scontrol reconfigure`"
        if row["State"] != "UP":
            yield fault(f"partition {name} is {row['State']}", f"scontrol update partition={name} state=up")
        states = self._controller.run(["sinfo", "--noheader", f"--partition={name}", "--format=%T"]).split()
        if not {"idle", "mixed", "allocated", "completing"} & {state.rstrip("~#+-") for state in states}:
            message = f"no node of partition {name} can run the holder ({', '.join(states) or 'it has none'})"
            yield fault(message, f"start slurmd there; scontrol update node={named(nodes) or 'NODE'} state=resume")
        if row["MaxTime"] != "UNLIMITED":
            yield warning(f"partition {name} has a time limit", f"set MaxTime=UNLIMITED {edit}")
        if row["Hidden"] != "YES":
            yield warning(f"partition {name} is not hidden from users", f"set Hidden=YES RootOnly=YES {edit}")
        if row.get("PreemptMode", "OFF") != "OFF":
            yield warning(f"the holder can be preempted in partition {name}", f"set PreemptMode=OFF {edit}")
        others = [other for other, each in self._site.partitions.items() if other != name and each.nodes & nodes]
        if others:
            message = f"the holder's node is also in {', '.join(others)}, where it keeps whole-node jobs out"
            yield warning(message, "give it a node that runs no compute jobs")

    def _accounting(self, facts: Facts) -> Iterator[Finding]:
        controller = self._controller
        heard = any(node["heard_s"] is not None for node in facts.nodes)
        energy = controller.settings.get("AcctGatherEnergyType", "(null)").rpartition("/")[2] not in ("none", "(null)")
        if self._site.accounting:
            try:
                controller.run(["sacct", "--noheader", "--allocations", "--starttime=now-1minutes", "--format=jobid"])
            except RefusedError as error:
                yield fault(str(error), "start slurmdbd; until then, jobs that end unseen are not learnt from")
                return
        if self._site.accounting and energy:
            yield ok("sacct answers, with energy")
        elif heard:
            yield ok("sacct answers" if self._site.accounting else "there is no slurmdbd; collectors measure the jobs")
        elif facts.status is None or facts.status["standing_by"]:
            yield skipped("Slurm records no energy, so all rests on the collectors")
        else:
            lack = "AcctGatherEnergyType is not set" if self._site.accounting else "there is no slurmdbd"
            yield warning(f"no job is measured: no collector reports, and {lack}", "start hpcpower-collector on nodes")
