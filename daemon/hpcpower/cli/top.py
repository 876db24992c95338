"""hpcpowerctl top"""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from hpcpower.cli.chart import chart
from hpcpower.cli.common import print_json
from hpcpower.cli.daemon import call, store_options
from hpcpower.domain.errors import UnavailableError
from hpcpower.domain.job import clean_text

if TYPE_CHECKING:
    from rich.console import RenderableType

CHART_LINES = 5
CHART_MARGIN = 15
MAX_HISTORY = 500
PIPED_SIZE = (132, 45)


@click.command()
@click.option(
    "--interval", "interval_s", type=click.FloatRange(0.2, 3600), default=2.0, show_default=True, help="Seconds."
)
@click.option("--once", is_flag=True, help="Print one screen and exit, as it does into a pipe.")
@store_options
def command(interval_s: float, once: bool, as_json: bool) -> None:
    """Watch power, the budget, the forecast, the largest jobs and those that wait for watts. q quits."""
    from rich.console import Console

    if interval_s != interval_s:
        raise click.BadParameter("give a number", param_hint="--interval")
    now, console = _look(), Console()
    if as_json:
        print_json(now)
    elif not console.is_terminal:
        Console(width=PIPED_SIZE[0]).print(_screen(now, (), "", *PIPED_SIZE))
    elif once:
        console.print(_screen(now, (), "", console.width, console.height - 2))
    else:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(now, interval_s)


def _look() -> dict[str, Any]:
    from hpcpower_proto.v1.usage_pb2 import OverviewQuery

    return call("Overview", OverviewQuery()) | {"time_s": time.time()}


def _watch(now: dict[str, Any], interval_s: float) -> None:
    from rich.live import Live

    history: deque[dict[str, Any]] = deque([_powers(now)], maxlen=MAX_HISTORY)
    trouble = ""
    with _keyboard() as quits_within, Live(screen=True, auto_refresh=False) as live:
        while True:
            live.update(_screen(now, list(history), trouble, *live.console.size), refresh=True)
            if quits_within(interval_s):
                return
            try:
                now, trouble = _look(), ""
                history.append(_powers(now))
            except UnavailableError as error:  # the daemon may be restarting
                trouble = str(error)
                history.append({})


def _powers(now: dict[str, Any]) -> dict[str, Any]:
    """Those that are known, the best to chart first."""
    kinds = {"Counted": "power_w", "Measured": "measured_w", "Components'": "components_w"}
    return {kind: now[name] for kind, name in kinds.items() if now[name] is not None}


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Yields a wait that says whether q was pressed."""
    keys = [sys.stdin.fileno()] if sys.stdin.isatty() else []

    def quits_within(timeout_s: float) -> bool:
        until_s = time.monotonic() + timeout_s
        while select.select(keys, [], [], max(until_s - time.monotonic(), 0))[0]:
            if not (typed := os.read(keys[0], 64)) or b"q" in typed.lower():
                return True
        return False

    with contextlib.ExitStack() as stack:
        for key in keys:
            stack.callback(termios.tcsetattr, key, termios.TCSADRAIN, termios.tcgetattr(key))
            tty.setcbreak(key)
        yield quits_within


def _screen(
    now: dict[str, Any], history: Sequence[dict[str, Any]], trouble: str, width: int, height: int
) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    from hpcpower.reports import top

    lines = [top.heading(now, now["time_s"])]
    if trouble:
        lines.append(Text(f"No answer; these figures are old: {clean_text(trouble)}", "bold red", no_wrap=True))
    if not now["acting"]:
        return Group(*lines)
    lines += top.summary(now, width)
    kind = next(iter(_powers(now)), None)
    if kind and history and height - len(lines) >= CHART_LINES + 14 and (columns := width - CHART_MARGIN) > 0:
        shown = [each.get(kind) for each in history[-columns:]]
        scale, unit = (1e3, "kW") if max(each or 0 for each in shown) >= 1e4 else (1, "W")
        values = [None] * (columns - len(shown)) + [each and each / scale for each in shown]
        lines += [Text(), Text(f"{kind} power, a column for each refresh", "bold")]
        lines += (
            Text(row, "blue", no_wrap=True) for row in chart(values, unit=unit, width=columns, height=CHART_LINES)
        )
    return Group(*lines, *top.job_tables(now, now["time_s"], width, height - len(lines)))
