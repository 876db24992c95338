"""A daemon that another has beaten to the lease: it answers submissions, and follows the shared store."""

from dataclasses import dataclass

from hpcpower.app.core import Core
from hpcpower.app.outcomes import AWAITING
from hpcpower.domain.job import RunKey

# A job's label is settled this long after its end at the latest, beyond the wait for its samples.
SETTLED_S = 900


@dataclass(frozen=True)
class Published:
    """The acting daemon's files, which the plugin and the watchdog on the other host need too."""

    policy: str = ""
    lease: str = ""


def publish_files(core: Core) -> None:
    policy, lease = (path.read_text() if path.exists() else "" for path in (core.folder.policy, core.folder.lease))
    core.store.documents.put("published", Published(policy, lease))


class Standby:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._since_s = core.clock()
        self._learnt: set[RunKey] = set()

    def _settled_keys(self) -> list[RunKey]:
        core = self._core
        recent_s = core.clock() - core.config.telemetry.label_wait_s - SETTLED_S
        return core.store.jobs.ended_since(max(recent_s, int(self._since_s)), AWAITING)

    def follow(self) -> None:
        core, folder = self._core, self._core.folder
        published = core.store.documents.get("published", Published) or Published()
        for path, text, mode in ((folder.policy, published.policy, 0o644), (folder.lease, published.lease, 0o600)):
            if not text:
                path.unlink(missing_ok=True)
            elif not folder.disabled.exists() and (not path.exists() or path.read_text() != text):
                folder.write(path, text.encode(), mode)
        keys = self._settled_keys()
        news = core.store.jobs.get([key for key in keys if key not in self._learnt])
        self._learnt = set(keys)
        with core.lock:
            core.engine.machine = core.machine
            for record in sorted(news.values(), key=lambda record: record.job.end_s or 0):
                core.engine.observe(record.job, core.clock())
