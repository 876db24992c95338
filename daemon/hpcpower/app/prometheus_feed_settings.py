"""The [prometheus] section of the configuration."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

INTERVAL = "$interval"


def _mean_unless_zero(series: str) -> str:
    """A BMC that is not ready answers 0 W, which would pull the mean down."""
    return f"avg_over_time({series}[{INTERVAL}]) and min_over_time({series}[{INTERVAL}]) > 0"


@dataclass(frozen=True)
class FeedSettings:
    """Each query gives the mean over the last $interval, in one series a node or a GPU. An empty one is not asked."""

    url: str | None = None  # without it there is no feed
    token_file: Path | None = None
    ca_file: Path | None = None
    interval_s: int = 60
    delay_s: float = 15.0  # the time that a scrape takes to reach Prometheus's store
    timeout_s: float = 20.0
    node_label: str = "instance"
    node_pattern: str = r"([^.:]+).*"  # its group is the node's name, where the label's host is not
    gpu_label: str = "UUID"
    node_w: str = _mean_unless_zero("ipmi_dcmi_power_consumption_watts")
    cpu_w: str = f'sum without (index, path) (rate(node_rapl_package_joules_total{{path!~".*mmio.*"}}[{INTERVAL}]))'
    gpu_w: str = _mean_unless_zero("DCGM_FI_DEV_POWER_USAGE")
    gpu_util_pct: str = f"avg_over_time(DCGM_FI_DEV_GPU_UTIL[{INTERVAL}])"
    cpu_pct: str = f'100 * (1 - avg without (cpu, mode) (rate(node_cpu_seconds_total{{mode="idle"}}[{INTERVAL}])))'
    memory_pct: str = (
        f"100 * (1 - avg_over_time(node_memory_MemAvailable_bytes[{INTERVAL}]) / node_memory_MemTotal_bytes)"
    )

    def __post_init__(self) -> None:
        if self.url is not None:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
                raise ValueError("url must be that of a Prometheus server, such as http://localhost:9090")
            if parts.username is not None:
                raise ValueError("url must hold no password; put USER:PASSWORD or a bearer token in token_file")
        if not 1 <= self.interval_s <= 900:
            raise ValueError(f"interval_s must be from 1 to 900, not {self.interval_s}")
        if not (0 <= self.delay_s <= 900 and 0 < self.timeout_s <= 900):
            raise ValueError("delay_s must be from 0 to 900, and timeout_s above 0 and at most 900")
        try:
            groups = re.compile(self.node_pattern).groups
        except re.error as error:
            raise ValueError(f"node_pattern is not a regular expression: {error}") from error
        if groups != 1:
            raise ValueError("node_pattern needs one group, for the node's name, as in '(.*)-bmc'")
