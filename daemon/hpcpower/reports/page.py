"""A self-contained HTML page of paragraphs, tables and plots. All text is escaped; the page loads nothing."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#1f5fa8", "#d9730d", "#2e8b57", "#8a4fb0", "#777777")


class Table(NamedTuple):
    """The first column is a name and the others are figures. None shows as a dash."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""


class Plot(NamedTuple):
    title: str
    svg: bytes
    note: str = ""


_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 52rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { overflow-wrap: normal }
th, td { padding: .2rem 0 .2rem 1.4rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
img { max-width: 100% } .note { color: #555; margin: 0 0 .5rem }
</style>
<h1>{{ title }}</h1>
{% for block in blocks %}
{% if block is string %}
<p>{{ block }}</p>
{% else %}
<h2>{{ block.title }}</h2>
{% if block.note %}<p class="note">{{ block.note }}</p>{% endif %}
{% if block.svg is defined %}
<img alt="{{ block.title }}" src="data:image/svg+xml;base64,{{ encode(block.svg).decode() }}">
{% else %}
<table>
<tr>{% for header in block.headers %}<th>{{ header }}</th>{% endfor %}</tr>
{% for row in block.rows %}
<tr>{% for cell in row %}<td>{{ "-" if cell is none else cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
{% endif %}
{% endif %}
{% endfor %}
</html>
"""


def plot(title: str, draw: Callable[["Axes"], object], note: str = "", height_in: float = 3.2) -> Plot:
    """`draw` fills the axes; whatever it labels gets a legend."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    style = {
        "text.parse_math": False,  # a dollar sign in a name is text
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "date.converter": "concise",
        "svg.hashsalt": "hpcpower",
    }
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(8, height_in), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(title, svg.getvalue(), note)


def render(title: str, blocks: Sequence[str | Table | Plot]) -> str:
    import jinja2

    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(_PAGE)
    return template.render(title=title, blocks=blocks, encode=base64.b64encode)
