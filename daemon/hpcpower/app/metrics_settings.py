"""The [metrics] section of the configuration."""

import re
from dataclasses import dataclass

DEFAULT_LISTEN = "127.0.0.1:7462"
OFF = "off"


@dataclass(frozen=True)
class MetricsSettings:
    listen: str | None = None  # HOST:PORT or "off"; unset, only the system's daemon listens, on DEFAULT_LISTEN

    def __post_init__(self) -> None:
        self.address(system=False)

    def address(self, *, system: bool) -> tuple[str, int] | None:
        listen = (DEFAULT_LISTEN if system else OFF) if self.listen is None else self.listen
        if listen == OFF:
            return None
        found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", listen, re.ASCII)
        if not found or not 0 < int(found[3]) < 2**16:
            raise ValueError(f'listen must be HOST:PORT, such as "{DEFAULT_LISTEN}", or "{OFF}"; not {listen!r}')
        return found[1] or found[2], int(found[3])
