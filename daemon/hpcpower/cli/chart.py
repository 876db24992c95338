"""A series as a small chart in the terminal."""

import math
from collections.abc import Sequence

_BLOCKS = " ▁▂▃▄▅▆▇█"


def chart(values: Sequence[float | None], *, unit: str = "W", width: int = 60, height: int = 6) -> list[str]:
    """Bars from zero. Each column is the mean of its values; a dot marks one with none."""
    group = max(math.ceil(len(values) / width), 1)
    known = (
        [v for v in values[at : at + group] if v is not None and not math.isnan(v)]
        for at in range(0, len(values), group)
    )
    repeat = max(width // max(len(values), 1), 1) if group == 1 else 1
    means = [sum(each) / len(each) if each else None for each in known for _ in range(repeat)]
    top = max((mean for mean in means if mean is not None), default=0.0) or 1.0
    lines = []
    for row in reversed(range(height)):
        label = f"{top:,.0f} {unit}" if row == height - 1 else f"0 {unit}" if row == 0 else ""
        eighths = (None if mean is None else round((mean / top * height - row) * 8) for mean in means)
        bars = (("·" if row == 0 else " ") if each is None else _BLOCKS[min(max(each, 0), 8)] for each in eighths)
        lines.append(f"{label:>12} │{''.join(bars)}".rstrip())
    return lines
