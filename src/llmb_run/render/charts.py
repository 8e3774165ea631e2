"""Drawing charts as SVG, in one style."""

import io
import warnings

import matplotlib
from matplotlib.figure import Figure

from llmb_run.render.document import Chart

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a $ in a user's text is not a formula
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.ymargin": 0.12,
    "legend.frameon": False,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def as_svg(chart: Chart) -> str | None:
    """Return the chart as an <svg> element, or None if it has nothing to show."""
    file = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        figure = Figure(figsize=(11, 3.6), layout="constrained")
        if not chart.draw(figure):
            return None
        figure.savefig(file, format="svg", metadata=_NO_METADATA)
    text = file.getvalue()
    return text[text.index("<svg") :]


def short_label(text: str) -> str:
    """Shorten text to fit in a legend, and blank out its unprintable characters."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return printable if len(printable) <= 56 else printable[:55] + "…"
