"""The text of a private Slurm's configuration files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

NODES = ("n1", "n2", "n3", "n4")
# A node of its own: on a compute node the holder's one CPU would keep whole-node jobs out for good.
HOLDER_NODE = "h1"
NODE_CPUS = 8
NODE_GPUS = 2


class Site(NamedTuple):
    folder: Path
    cluster: str
    user: str
    address: str
    controller_port: int
    dbd_port: int
    database_port: int
    node_ports: Sequence[int]
    licences: Mapping[str, int]
    features: Mapping[str, str]

    @property
    def munge_socket(self) -> Path:
        return self.folder / "run" / "munge.sock"


def _common(site: Site) -> str:
    return f"SlurmUser={site.user}\nAuthType=auth/munge\nAuthInfo=socket={site.munge_socket}\n"


def slurm_conf(site: Site, *, accounting: bool, plugin: bool, cgroups: bool, energy: bool) -> str:
    lines = [
        f"ClusterName={site.cluster}",
        f"SlurmctldHost=localhost({site.address})",
        f"SlurmctldPort={site.controller_port}",
        f"SlurmdUser={site.user}",
        "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny",
        f"StateSaveLocation={site.folder}/state",
        f"SlurmdSpoolDir={site.folder}/spool/%n",
        f"SlurmctldPidFile={site.folder}/run/slurmctld.pid",
        f"SlurmdPidFile={site.folder}/run/slurmd-%n.pid",
        f"ProctrackType=proctrack/{'cgroup' if cgroups else 'linuxproc'}",
        f"TaskPlugin=task/{'cgroup' if cgroups else 'none'}",
        "MpiDefault=none",
        "SelectType=select/cons_tres",
        "SelectTypeParameters=CR_Core_Memory",
        "DefMemPerCPU=100",
        "SlurmdParameters=config_overrides",
        "ReturnToService=2",
        "KillWait=1",
        "MailProg=/bin/true",
        "GresTypes=gpu",
        "SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0,bf_licenses",
    ]
    if site.licences:
        lines.append("Licenses=" + ",".join(f"{name}:{count}" for name, count in site.licences.items()))
    if plugin:
        lines.append("JobSubmitPlugins=lua")
    if accounting:
        lines += [
            "AccountingStorageType=accounting_storage/slurmdbd",
            f"AccountingStorageHost={site.address}",
            f"AccountingStoragePort={site.dbd_port}",
            f"AccountingStoragePass={site.munge_socket}",
            "AccountingStorageTRES=gres/gpu" + "".join(f",license/{name}" for name in site.licences),
            "AccountingStoreFlags=job_comment,job_script",
        ]
    if accounting or energy:
        lines += ["JobAcctGatherType=jobacct_gather/linux", "JobAcctGatherFrequency=task=1,energy=1"]
    if energy:
        lines += ["AcctGatherEnergyType=acct_gather_energy/pm_counters", "AcctGatherNodeFreq=1"]
    for node, port in zip((*NODES, HOLDER_NODE), site.node_ports, strict=True):
        size = "CPUs=2" if node == HOLDER_NODE else f"CPUs={NODE_CPUS} Gres=gpu:a100:{NODE_GPUS}"
        where = f"NodeHostname=localhost NodeAddr={site.address} Port={port}"
        features = f" Features={site.features[node]}" if node in site.features else ""
        lines.append(f"NodeName={node} {where} RealMemory=8000 {size}{features}")
    lines += [
        f"PartitionName=main Nodes={','.join(NODES)} Default=YES MaxTime=1-0",
        f"PartitionName=other Nodes={','.join(NODES)} MaxTime=1-0",
        f"PartitionName=holder Nodes={HOLDER_NODE} Hidden=YES MaxTime=UNLIMITED",
    ]
    return _common(site) + "\n".join(lines) + "\n"


def gres_conf(site: Site) -> str:
    devices = f"{site.folder}/run/gpu[0-{NODE_GPUS - 1}]"
    return f"NodeName={','.join(NODES)} Name=gpu Type=a100 File={devices} Flags=nvidia_gpu_env\n"


def slurmdbd_conf(site: Site, password: str) -> str:
    return _common(site) + (
        f"DbdHost=localhost\nDbdAddr={site.address}\nDbdPort={site.dbd_port}\n"
        "CommunicationParameters=NoInAddrAny\n"  # DbdAddr alone leaves it listening everywhere
        f"PidFile={site.folder}/run/slurmdbd.pid\n"
        f"StorageType=accounting_storage/mysql\nStorageHost={site.address}\nStoragePort={site.database_port}\n"
        f"StorageUser=slurm\nStoragePass={password}\n"
    )


def _lua(value: object) -> str:
    return str(value) if isinstance(value, int | float) else f"[==[{value}]==]"


def job_submit_lua(site_lua: str, script: Path, settings: Mapping[str, object]) -> str:
    table = ", ".join(f"{key} = {_lua(value)}" for key, value in settings.items())
    return (
        f'slurm.log_info("the sandbox runs %s", _VERSION)\n{site_lua}\n'
        f"local ok, hpcpower = pcall(dofile, {_lua(script)})\nif ok then hpcpower.chain{{{table}}} end\n"
    )
