"""Job history from files, or straight from the scheduler's accounting."""

import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from hpcpower.app.config import Config
from hpcpower.app.scheduler import scheduler_environment
from hpcpower.app.session import Session
from hpcpower.domain.errors import InputError, UnavailableError
from hpcpower.formats.jobs import read_jobs
from hpcpower.formats.options import ReadOptions
from hpcpower.formats.sacct import SACCT_FIELDS
from hpcpower.schedulers.slurm.text import utc
from hpcpower_proto.v1 import admin_pb2 as pb

BATCH_JOBS = 5000
ALREADY_STORED = "already stored"
# slurmdbd holds a whole answer in memory, and refuses one above a gigabyte.
SACCT_STEP_S = 7 * 86400


def import_files(
    session: Session, paths: Sequence[Path], reading: Mapping[str, Any], progress: Callable[[float], None]
) -> dict[str, Any]:
    """Every file is opened before any is stored, so that a wrong name or column changes nothing."""
    sources = [read_jobs(path, ReadOptions(**reading)) for path in paths]
    imported = labelled = 0
    reasons: Counter[str] = Counter()
    unlabelled: Counter[str] = Counter()
    examples = []
    try:
        for done, (path, source) in enumerate(zip(paths, sources, strict=True)):
            jobs = iter(source)
            while batch := list(islice(jobs, BATCH_JOBS)):
                new = session.add_jobs(batch)
                imported += new
                labelled += sum(job.label is not None for job in batch)
                reasons[ALREADY_STORED] += len(batch) - new
                progress((done + source.progress) / len(paths))
            reasons.update(source.reasons)
            unlabelled.update(source.unlabelled)
            examples += [{"file": str(path), **example._asdict()} for example in source.examples]
    except InputError as error:
        kept = f" The {imported:,} jobs before it are stored; importing again adds only the rest."
        raise InputError(str(error) + kept * bool(imported)) from error
    finally:
        if imported:
            session.call("Import", pb.ImportRequest(last=True))
    return {
        "imported": imported,
        "skipped": reasons.total(),
        "reasons": dict(+reasons),
        "examples": examples,
        "with_power": labelled,
        "without_power": dict(unlabelled),
        "notes": [note for source in sources for note in source.notes],
        "formats": [source.format for source in sources],
    }


def import_from_slurm(
    session: Session, config: Config, days: float, progress: Callable[[float], None]
) -> dict[str, Any]:
    now_s = int(time.time()) + 1
    starts_s = range(now_s - int(days * 86400), now_s, SACCT_STEP_S)
    with tempfile.NamedTemporaryFile(prefix="hpcpower-sacct-") as dump:
        for done, start_s in enumerate(starts_s):
            argv = ["sacct", "--allusers", "--duplicates", "--local", "--parsable2", "--state=RUNNING"]
            argv += [f"--starttime={utc(start_s)}", f"--endtime={utc(min(start_s + SACCT_STEP_S, now_s))}"]
            argv += [f"--format={','.join(SACCT_FIELDS)}", *["--noheader"] * bool(done)]
            try:
                subprocess.run(argv, env=scheduler_environment(config), stdout=dump, stderr=subprocess.PIPE, check=True)
            except subprocess.CalledProcessError as error:
                raise UnavailableError(f"sacct failed: {os.fsdecode(error.stderr).strip()}") from error
            except OSError as error:
                raise UnavailableError(f"cannot run sacct: {error.strerror}") from error
            progress((done + 1) / len(starts_s) / 2)
        reading = {"format": "sacct", "all_jobs": True}
        return import_files(session, [Path(dump.name)], reading, lambda done: progress(0.5 + done / 2))
