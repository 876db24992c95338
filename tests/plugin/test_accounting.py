"""The plugin beside slurmdbd."""

import pytest

from hpcpower.sandbox.slurm import ACCOUNTING_PROGRAMS, PROGRAMS, PrivateSlurm
from support.plugin_peers import NOTE, StandInDaemon, policy
from support.services import open_folder, require, require_root

pytestmark = pytest.mark.slurm

WEIGHTS = 'TRESBillingWeights="CPU=2,Mem=10G,GRES/gpu=5"'
CONF = ["PriorityType=priority/multifactor", "PriorityWeightFairshare=1000"]
CONF += [f"PartitionName=weighted Nodes=n[1-4] {WEIGHTS}"]


@pytest.fixture(scope="module")
def site():
    require(*PROGRAMS, *ACCOUNTING_PROGRAMS, "gcc", "make", "protoc-c")
    require_root()
    with (
        open_folder() as folder,
        PrivateSlurm(folder, accounting=True, energy=True, extra_conf=CONF, settings={"deadline_ms": 5000}) as slurm,
        StandInDaemon(slurm.submit_socket) as daemon,
    ):
        slurm.run("sacctmgr", "-i", "add", "qos", "steady")
        slurm.run("sacctmgr", "-i", "add", "account", "physics", "QOS=steady", "DefaultQOS=steady")
        slurm.run("sacctmgr", "-i", "add", "user", "nobody", "Account=physics")
        slurm.wait_for(lambda: "nobody" in slurm.run("sshare", "-a").stdout)
        yield slurm, daemon


def test_the_default_account_and_qos_are_sent(site):
    slurm, daemon = site
    for user in ("nobody", "root"):
        job = slurm.show(slurm.sbatch("--hold", user=user))
        if job["Account"] != "(null)":  # newer releases give root no association here
            sent = daemon.last_request()
            assert (sent.account.decode(), sent.qos.decode()) == (job["Account"], job["QOS"])


@pytest.mark.parametrize("partition", ["main", "weighted"])
def test_billing_and_priority_stay_as_they_were(site, partition):
    """Fairshare charges billing times run time."""
    slurm, _ = site
    seen = {}
    for enforce in (0, 1):
        slurm.policy_path.write_text(policy(f"* enforce={enforce} node_w=220"))
        job = slurm.sbatch(f"-p{partition}", "-n3", "--gres=gpu:1", user="nobody")
        slurm.wait_for(lambda job=job: slurm.show(job)["JobState"] == "RUNNING")
        fields = slurm.show(job)
        tres = fields.get("AllocTRES") or fields["TRES"]
        seen[enforce] = dict(item.split("=") for item in tres.split(",")) | {"priority": fields["Priority"]}
    slurm.cancel_all()
    assert seen[1] == seen[0] | {"license/watts": "150"}
    assert int(seen[0]["billing"]) > 0


def test_accounting_keeps_the_note_and_the_energy(site):
    slurm, _ = site
    slurm.set_node_power_w(400)
    job = slurm.sbatch(script="#!/bin/sh\nsleep 3\n", user="nobody")

    def finished():
        rows = slurm.run("sacct", "-nP", f"-j{job}", "-oState,AdminComment,ConsumedEnergyRaw,ElapsedRaw").stdout
        return rows.count("COMPLETED") == 2 and [row.split("|") for row in rows.splitlines()]

    (_, note, _, _), (_, _, energy_j, elapsed_s) = slurm.wait_for(finished)
    assert note == NOTE
    assert 200 < int(energy_j) / int(elapsed_s) < 800
