"""The page's figures, as SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import matplotlib
from matplotlib.figure import Figure

from llmb_run.render import measurement_charts, training_charts
from llmb_run.report.model import Report
from llmb_run.runs.run import Run
from llmb_run.watch.history import charts as history_charts
from llmb_run.watch.history.model import History

# A title, and a function that draws on a figure and tells whether it had anything to show.
Drawing = tuple[str, Callable[[Figure], bool]]

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # users' text stays text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.ymargin": 0.12,
    "legend.frameon": False,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def charts(
    report: Report, runs: Sequence[Run], history: History | None = None
) -> list[tuple[str, str]]:
    """Each figure's title and SVG. A figure with nothing to show is left out."""
    drawings: list[Drawing] = [
        ("Scaling", partial(training_charts.scaling, report)),
        ("Step time and loss", partial(training_charts.steps, report, runs)),
        ("Speed of each node", partial(training_charts.node_speeds, report, runs)),
        *measurement_charts.drawings(report),
    ]
    if history:
        drawings.insert(0, history_charts.trend_drawing(history))
    return _drawn(drawings)


def charts_of_history(history: History) -> list[tuple[str, str]]:
    """Each figure's title and SVG, as `charts` gives them."""
    nodes = ("Each node by night", partial(history_charts.nodes_by_night, history))
    return _drawn([history_charts.trend_drawing(history), nodes])


def _drawn(drawings: Sequence[Drawing]) -> list[tuple[str, str]]:
    drawn = []
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        for title, draw in drawings:
            figure = Figure(figsize=(11, 3.6), layout="constrained")
            if draw(figure):
                drawn.append((title, _as_svg(figure)))
    return drawn


def _as_svg(figure: Figure) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=_NO_METADATA)
    document = file.getvalue()
    return document[document.index("<svg") :]
