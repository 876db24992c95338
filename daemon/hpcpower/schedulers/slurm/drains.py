"""Licence reservations, by which Slurm keeps long jobs out of a coming cut."""

from collections.abc import Sequence

from hpcpower.domain.budget import Drain
from hpcpower.schedulers.commands import Runner
from hpcpower.schedulers.slurm.text import records, utc

PREFIX = "hpcpower-drain-"


def publish(run: Runner, licence: str, drains: Sequence[Drain]) -> None:
    shown = records(run(["scontrol", "--oneliner", "show", "reservation"]), "ReservationName")
    present = {row["ReservationName"] for row in shown if row["ReservationName"].startswith(PREFIX)}
    wanted = {f"{PREFIX}{drain.start_s}-{drain.end_s}-{drain.watts}": drain for drain in drains}
    # Old ones go first, because overlapping reservations may not sum above the total.
    for name in sorted(present - wanted.keys()):
        run(["scontrol", "delete", f"reservationname={name}"])
    for name, drain in wanted.items():
        if name not in present:
            times = (f"starttime={utc(drain.start_s)}", f"endtime={utc(drain.end_s)}")
            holding = ("users=root", f"licenses={licence}:{drain.watts}", "flags=license_only")
            run(["scontrol", "create", "reservation", f"reservationname={name}", *times, *holding])
