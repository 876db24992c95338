"""Slurm's spellings of durations, memory, resources and node lists.

A value that says "not set" gives None, or nothing; one that cannot be read raises ValueError.
"""

import math
import re
from functools import lru_cache
from itertools import product

MAX_NODES = 200_000
MAX_HOST_CHARS = 255

_UNSET = {"", "unlimited", "infinite", "partition_limit", "invalid", "unknown", "none", "n/a", "(null)", "not_set"}
_NO_NODES = {"", "none assigned", "(null)", "none", "n/a"}
_PREFIXES = "kmgtp"
_DURATION = re.compile(r"(?:(\d{1,9})-)?(\d{1,12})(?::(\d{1,2}))?(?::(\d{1,2}))?(?:\.\d+)?")
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d+)?) ?([kmgtp]?)")
_MEMORY = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgtp])(?:i?b)?|\?)?([nc]?)")
_GPU = re.compile(r"(?:gres[/:])?gpu(?::(?!\d+k?$)([^:=]+))?(?:[:=](\d{1,9}k?))?")
_HOST = re.compile(r"(?:[\w.\-]++|\[[\d,\-]++\])++")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")
# Older releases print a per-CPU request with this flag bit still set, and "n" as its suffix.
_PER_CPU_FLAG = 2**31


def _match(pattern: re.Pattern[str], text: str, what: str) -> re.Match[str] | None:
    spelling = text.strip().lower()
    if spelling in _UNSET:
        return None
    if found := pattern.fullmatch(spelling):
        return found
    raise ValueError(f"{text[:40]!r} is not {what}")


def duration_s(text: str) -> int | None:
    """`minutes`, `minutes:seconds`, `hours:minutes:seconds` or `days-hours[:minutes[:seconds]]`."""
    if not (found := _match(_DURATION, text, "a duration")):
        return None
    days, first, second, third = found.groups()
    if days or third:
        return int(days or 0) * 86400 + int(first) * 3600 + int(second or 0) * 60 + int(third or 0)
    return int(first) * 60 + int(second or 0)


def amount(text: str, base: int = 1024) -> float | None:
    """A count as sacct shortens it: 1.5K is 1536 nodes or CPUs, but 1500 joules."""
    if not (found := _match(_AMOUNT, text, "a number")):
        return None
    return float(found[1]) * math.pow(base, _PREFIXES.index(found[2]) + 1 if found[2] else 0)


def memory_mb(text: str, nodes: float = 1, cpus: float = 1) -> float | None:
    """Megabytes unless a unit is given. The suffixes `n` and `c` (before 21.08) mean per node and per CPU."""
    if not (found := _match(_MEMORY, text, "an amount of memory")):
        return None
    size_mb = float(found[1]) * 1024.0 ** (_PREFIXES.index(found[2] or "m") - 1)
    if found[3] and _PER_CPU_FLAG <= size_mb < 2 * _PER_CPU_FLAG:
        return (size_mb - _PER_CPU_FLAG) * cpus
    return size_mb * {"n": nodes, "c": cpus, "": 1}[found[3]]


def tres(text: str) -> dict[str, float]:
    """`cpu=4,mem=2G,gres/gpu=1` by name, memory in megabytes. An entry without a readable amount is left out."""
    amounts = {}
    for entry in text.split(","):
        name, _, spelling = entry.strip().lower().partition("=")
        try:
            value = memory_mb(spelling) if name == "mem" else amount(spelling, 1000 if name == "energy" else 1024)
        except ValueError:
            continue
        if value is not None:
            amounts[name] = value
    return amounts


def gpu_count(text: str) -> int:
    """From `gpu`, `gpu:a100:2(IDX:0-1)`, `gres:gpu:2`, `gres/gpu=2` and lists of them."""
    untyped = typed = 0
    for entry in re.sub(r"\([^()]*\)", "", text.lower()).split(","):
        if found := _GPU.fullmatch(entry.strip()):
            count = int(amount(found[2] or "1") or 0)
            if found[1] or "=" not in entry:
                typed += count
            else:
                untyped += count
    # A TRES list gives the total, and then the same GPUs again by type.
    return max(untyped, typed)


def expand_nodes(text: str) -> tuple[str, ...]:
    """The names in a list such as `n[01-03,7],r[1-2]gpu[1-4]`, at most MAX_NODES of them."""
    text = text.strip()
    if text.lower() in _NO_NODES:
        return ()
    if _HOST.sub("", text).strip(", "):
        raise ValueError(f"{text[:40]!r} is not a node list")
    names: list[str] = []
    for host in _HOST.findall(text):
        if "[" in host:
            names += _expand_host(host, MAX_NODES - len(names))
        else:
            names.append(host)
    if len(names) > MAX_NODES:
        raise ValueError(f"the node list names more than {MAX_NODES} nodes")
    return tuple(names)


def _expand_host(host: str, room: int) -> list[str]:
    pieces = re.split(r"[\[\]]", host)
    spans = [[_span(span) for span in piece.split(",")] for piece in pieces[1::2]]
    digits = sum(max(max(width, len(str(numbers[-1]))) for numbers, width in bracket) for bracket in spans)
    if sum(map(len, pieces[::2])) + digits > MAX_HOST_CHARS:
        raise ValueError(f"{host[:40]!r} is too long for a node name")
    if math.prod(sum(len(numbers) for numbers, _ in bracket) for bracket in spans) > room:
        raise ValueError(f"the node list names more than {MAX_NODES} nodes")
    choices = [[piece] for piece in pieces]
    choices[1::2] = [[str(n).zfill(width) for numbers, width in bracket for n in numbers] for bracket in spans]
    return list(map("".join, product(*choices)))


@lru_cache(maxsize=4096)
def _span(text: str) -> tuple[range, int]:
    found = _RANGE.fullmatch(text)
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(f"{text[:40]!r} is not a range of nodes")
    return numbers, len(found[1])
