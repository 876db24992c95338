"""The configuration file. docs/configuration.md describes each key."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, model_validator

from hpcpower.app.metrics_settings import MetricsSettings
from hpcpower.app.prometheus_feed_settings import FeedSettings
from hpcpower.budget.settings import ControlSettings
from hpcpower.domain.errors import InputError
from hpcpower.domain.job import MAX_PLAUSIBLE_NODE_W
from hpcpower.domain.tariff import TariffSettings
from hpcpower.forecast.gpu.settings import GpuSettings
from hpcpower.forecast.load.settings import LoadSettings
from hpcpower.forecast.settings import ForecastSettings
from hpcpower.predict.settings import ModelSettings

DEFAULT_PATH = Path("/etc/hpcpower/hpcpower.toml")
DEFAULT_STATE_DIR = Path("/var/lib/hpcpower")
DEFAULT_RUN_DIR = Path("/run/hpcpower")
MAX_CONFIG_BYTES = 2**20

Positive = Annotated[float, Field(gt=0)]
NodeWatts = Annotated[float, Field(ge=0, le=MAX_PLAUSIBLE_NODE_W)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.@-]*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Sockets(Section):
    submit: Path | None = None
    submit_group: str | None = None
    admin: Path | None = None
    admin_group: str | None = None


class Scheduler(Section):
    kind: Literal["slurm", "pbs", "none"] = "slurm"
    slurm_conf: Path | None = None
    pbs_conf: Path | None = None
    reader: Literal["auto", "commands", "pyslurm"] = "auto"
    note_field: Literal["admin_comment", "comment"] = "admin_comment"
    poll_interval_s: Positive = 10
    accounting_interval_s: Positive = 30
    timeout_s: Positive = 60
    updates_per_poll: Annotated[int, Field(ge=1)] = 200
    queue_head: Annotated[int, Field(ge=1)] = 500


class NodeRatings(Section):
    idle_node_w: NodeWatts | None = None
    rated_node_w: Annotated[NodeWatts, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.rated_node_w is not None and (self.idle_node_w or 0) >= self.rated_node_w:
            raise ValueError("idle_node_w must be below rated_node_w")
        return self


class Hardware(NodeRatings):
    partitions: dict[str, NodeRatings] = Field(default_factory=dict)


class Domain(Section):
    licence: Name
    partitions: tuple[str, ...] = ()
    nodes: str = ""

    @model_validator(mode="after")
    def _has_members(self) -> Self:
        if not self.partitions and not self.nodes:
            raise ValueError("give its partitions or its nodes")
        return self


class Budget(Section):
    licence: Name = "watts"
    outside_w: Annotated[float, Field(ge=0)] = 0
    holder_partition: str = "holder"
    ramp_pct_per_min: Positive = 20
    lease_s: Positive = 120
    caps: bool = False
    hook: tuple[str, ...] = ()
    domains: dict[Name, Domain] = Field(default_factory=dict)
    classes: dict[Name, NodeWatts] = Field(default_factory=dict)

    @property
    def licences(self) -> list[str]:
        return [self.licence, *(domain.licence for domain in self.domains.values())]

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len(set(self.licences)) < len(self.licences):
            raise ValueError("each domain needs a licence of its own")
        return self


class Telemetry(Section):
    window_s: Annotated[int, Field(ge=1)] = 60
    label_wait_s: Positive = 3600
    idle_gpu_s: Positive = 900
    fine_days: Positive = 30
    coarse_step_s: Annotated[int, Field(ge=1)] = 600
    keep_days: Positive = 365


class Network(Section):
    """`listen` is for the daemon; `address` is for hpcpowerctl on another host."""

    listen: str | None = None
    address: str | None = None
    auth: Literal["munge", "certificates"] = "munge"
    cert_file: Path | None = None
    key_file: Path | None = None
    ca_file: Path | None = None
    munge_socket: str | None = None
    admins: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _always_tls(self) -> Self:
        certificates = self.auth == "certificates"
        needed = {"cert_file", "key_file"} if self.listen or (self.address and certificates) else set()
        if self.address or (self.listen and certificates):
            needed.add("ca_file")
        if missing := sorted(name for name in needed if getattr(self, name) is None):
            raise ValueError(f"TCP is always TLS, so it needs {' and '.join(missing)}")
        return self


class Config(Section):
    state_dir: Path = DEFAULT_STATE_DIR
    store_url: SecretStr | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    sockets: Sockets = Sockets()
    scheduler: Scheduler = Scheduler()
    hardware: Hardware = Hardware()
    budget: Budget = Budget()
    telemetry: Telemetry = Telemetry()
    network: Network = Network()
    model: ModelSettings = ModelSettings()
    control: ControlSettings = ControlSettings()
    gpu_forecast: GpuSettings = GpuSettings()
    load_forecast: LoadSettings = LoadSettings()
    forecast: ForecastSettings = ForecastSettings()
    metrics: MetricsSettings = MetricsSettings()
    tariff: TariffSettings = TariffSettings()
    prometheus: FeedSettings = FeedSettings()

    @model_validator(mode="after")
    def _postgresql_only(self) -> Self:
        if self.store_url and not self.store_url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError("store_url must start with postgresql://; leave it out for SQLite")
        return self

    @property
    def _run_dir(self) -> Path:
        """A daemon on a store of its own keeps clear of the system's sockets."""
        return DEFAULT_RUN_DIR if self.state_dir == DEFAULT_STATE_DIR else self.state_dir

    @property
    def submit_socket(self) -> Path:
        return self.sockets.submit or self._run_dir / "submit.sock"

    @property
    def admin_socket(self) -> Path:
        return self.sockets.admin or self._run_dir / "admin.sock"


def load_config(path: Path | None, state_dir: Path | None = None) -> Config:
    """The system's file is optional, and applies only to the store that it names."""
    config = _read(path or DEFAULT_PATH) if path or DEFAULT_PATH.exists() else Config()
    if state_dir is None or state_dir.absolute() == config.state_dir:
        return config
    return (config if path else Config()).model_copy(update={"state_dir": state_dir.absolute()})


def _read(path: Path) -> Config:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a configuration")
        return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, each['loc']))}: {_plain(each['msg'])}".removeprefix(": ") for each in error.errors()
        )
        raise InputError(f"{path}: {'; '.join(faults)}") from error


def _plain(message: str) -> str:
    unknown = re.sub("Extra inputs are not permitted|Unexpected keyword argument", "unknown key", message)
    return unknown.removeprefix("Value error, ")
