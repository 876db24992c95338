"""hpcpowerctl report"""

import functools
import io
import time
from collections.abc import Callable, Mapping
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpcpower.cli.common import print_json, print_table
from hpcpower.cli.daemon import TEXT, call, store_options
from hpcpower.domain.errors import InputError

if TYPE_CHECKING:
    from hpcpower_proto.v1.usage_pb2 import TariffChoice

DEFAULT_DAYS = 30
SHOWN_ROWS = 50

_OUTPUT = click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path)


def tariff_options(function: Callable[..., None]) -> Callable[..., None]:
    """Hands over `tariff`; and `timezone` and `day_first`, which also serve for other times."""

    @click.option("--price", "price_per_kwh", type=float, help="For a kWh.  [default: the site's]")
    @click.option("--carbon", "carbon_g_per_kwh", type=float, help="Grams of CO2e for a kWh.  [default: the site's]")
    @click.option("--rates", type=click.Path(path_type=Path), help="A CSV: start, price_per_kwh, carbon_g_per_kwh.")
    @click.option("--pue", type=float, help="Multiplies cost and carbon, for cooling and losses.")
    @click.option("--currency", type=TEXT, help="Shown beside the cost.")
    @click.option("--timezone", default="local", show_default=True, help="Of the times that name none.")
    @click.option("--day-first/--month-first", default=None, help="How to read a date such as 01/02/2026.")
    @functools.wraps(function)
    def wrapped(*, rates: Path | None, **given: Any) -> None:
        from hpcpower_proto.v1.usage_pb2 import TariffChoice

        tariff = TariffChoice(**{n: given.pop(n) for n in ("price_per_kwh", "carbon_g_per_kwh", "pue", "currency")})
        if rates:
            from hpcpower.app.tariffs_file import read_rates

            for rate in read_rates(rates, given["timezone"], given["day_first"]):
                tariff.rates.add(**rate._asdict())
        function(tariff=tariff, **given)

    return wrapped


@click.command()
@click.option("--by", type=click.Choice(["user", "account", "partition", "job"]), default="user", show_default=True)
@click.option("--month", type=click.DateTime(["%Y-%m"]), metavar="YYYY-MM", help="A calendar month.")
@click.option(
    "--from", "begin", metavar="TIME", help=f"The period's start.  [default: {DEFAULT_DAYS} days before --to]"
)
@click.option("--to", "end", metavar="TIME", help="Its end; a date means 00:00 on that day.  [default: now]")
@click.option("--user", type=TEXT, default="", help="Only this user's jobs.")
@click.option("--account", type=TEXT, default="", help="Only this account's.")
@click.option("--partition", type=TEXT, default="", help="Only this partition's.")
@click.option(
    "--limit",
    type=click.IntRange(0, 10**9),
    help=f"Rows of each scope; 0 for all.  [default: {SHOWN_ROWS}; all in CSV and JSON]",
)
@click.option("--csv", "sheet", type=_OUTPUT, help="Write CSV to this file, or - for standard output.")
@click.option("--html", "page", type=_OUTPUT, help="Write a self-contained page with plots.")
@store_options
@tariff_options
def command(tariff: "TariffChoice", sheet: Path | None, page: Path | None, as_json: bool, **given: Any) -> None:
    """Show the energy, cost and carbon of the jobs in a period.

    A job that reaches outside the period counts for the part inside. An ordinary user sees only their own jobs.
    """
    from hpcpower.app.tariffs_file import zone_of
    from hpcpower.reports import usage
    from hpcpower_proto.v1.usage_pb2 import UsageQuery

    piped = _check_outputs(sheet, page, as_json)
    zone, limit = zone_of(given["timezone"]), given["limit"]
    from_s, to_s = _period_s(given, zone)
    shown = SHOWN_ROWS if limit is None else limit
    chosen = {name: given[name] for name in ("by", "user", "account", "partition")}
    limit = (limit or 0) if sheet or as_json else shown
    report = call("Report", UsageQuery(from_s=from_s, to_s=to_s, limit=limit, tariff=tariff, **chosen))
    if sheet:
        usage.csv(report, text := io.StringIO(), zone)
        _write(sheet, text.getvalue())
    if page:
        _write(page, usage.html(usage.shortened(report, shown), zone))
    if as_json:
        print_json(report)
        return
    if not piped:
        click.echo(usage.headline(report, zone))
        for table in usage.tables(usage.shortened(report, shown)):
            click.echo()
            print_table(table.headers, table.rows, table.title)
        click.echo()
    for note in report["notes"]:
        click.echo(note, err=piped)


def _check_outputs(sheet: Path | None, page: Path | None, as_json: bool) -> bool:
    """Says whether one of the files is standard output."""
    piped = [sheet, page].count(Path("-"))
    if piped + as_json > 1:
        raise click.UsageError("Only one of --csv, --html and --json can go to standard output.")
    rates = click.get_current_context().params["rates"]
    files = [path.resolve() for path in (sheet, page, rates) if path]
    if len(set(files)) < len(files):
        raise click.UsageError("--csv, --html and --rates must name different files.")
    return bool(piped)


def _period_s(given: Mapping[str, Any], zone: tzinfo | None) -> tuple[int, int]:
    from hpcpower.app.tariffs_file import typed_time_s

    if month := given["month"]:
        if given["begin"] or given["end"]:
            raise click.UsageError("Give either --month, or --from and --to.")
        if not 1970 < month.year < 2200:
            raise click.BadParameter("the year is out of range", param_hint="--month")
        following = datetime(month.year + month.month // 12, month.month % 12 + 1, 1, tzinfo=zone)
        return int(month.replace(tzinfo=zone).timestamp()), int(following.timestamp())
    reading = given["timezone"], given["day_first"]
    to_s = typed_time_s(given["end"], *reading) if given["end"] else int(time.time()) + 1
    return typed_time_s(given["begin"], *reading) if given["begin"] else to_s - DEFAULT_DAYS * 86400, to_s


def _write(path: Path, text: str) -> None:
    if path == Path("-"):
        click.echo(text.encode(), nl=False)
        return
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
