"""The charts of a history: each trend with its levels and changes, and the nodes by night."""

import math
from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from llmb_run.render.charts import short_label
from llmb_run.render.document import Chart
from llmb_run.render.text import number
from llmb_run.watch.history.documents.tables import shown_trends, size_of
from llmb_run.watch.history.model import ConfigurationHistory, History, Trend

_MAX_PANELS = 12
_MAX_NODES = 32
_MAX_NIGHTS = 120
_BLUE, _RED, _GREEN, _AMBER = "#2f6db5", "#c0272d", "#1a7f45", "#b76e00"


def node_chart(history: History) -> Chart:
    return Chart("Each node by night", partial(_nodes_by_night, history))


def trend_chart(history: History) -> Chart:
    """Return a chart with a panel for each trend, starting with those that changed."""
    panels = [
        (configuration, trend)
        for configuration in history.configurations
        for trend in shown_trends(configuration)
        if len(trend.points) > 1
    ]
    panels.sort(
        key=lambda panel: (not (panel[1].changes or panel[1].recent), -len(panel[1].points))
    )
    title = "Night by night"
    if len(panels) > _MAX_PANELS:
        title += f" ({_MAX_PANELS} of {len(panels)} metrics; those that changed come first)"
    return Chart(title, partial(_trends, panels[:_MAX_PANELS]))


def _trends(panels: Sequence[tuple[ConfigurationHistory, Trend]], figure: Figure) -> bool:
    if not panels:
        return False
    columns = 1 if len(panels) < 3 else 2
    rows = math.ceil(len(panels) / columns)
    figure.set_figheight(0.5 + 2.4 * rows)
    legend: dict[str, Artist] = {}
    for position, (configuration, trend) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, position)
        _trend(axes, configuration, trend)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(handles=list(legend.values()), loc="outside lower center", ncols=len(legend))
    return True


def _trend(axes: Axes, configuration: ConfigurationHistory, trend: Trend) -> None:
    days = [_day(point.night) for point in trend.points]
    axes.plot(
        days, [point.value for point in trend.points], ".", color=_BLUE, label="night's median"
    )
    levels = [point.level for point in trend.points]
    axes.plot(*zip(*_level_line(trend), strict=True), color="black", linewidth=1, label="level")
    if outliers := [point for point in trend.points if point.is_outlier]:
        places = [_day(point.night) for point in outliers], [point.value for point in outliers]
        axes.plot(*places, "o", color=_AMBER, fillstyle="none", label="outlier")
    data_x_axes_y = axes.get_xaxis_transform()
    if failed := [_day(night.night) for night in configuration.nights if night.failed]:
        heights = [0.03] * len(failed)
        axes.plot(failed, heights, "x", color=_RED, transform=data_x_axes_y, label="a run failed")
    for change in [*trend.changes, *filter(None, [trend.recent])]:
        colour = _RED if change.is_loss else _GREEN
        day = _day(change.end_night)
        is_recent = change is trend.recent
        if change.is_gradual:
            axes.axvspan(_day(change.previous_night), day, color=colour, alpha=0.1, linewidth=0)
        else:
            axes.axvline(day, color=colour, linewidth=1, linestyle=":" if is_recent else "-")
        text = f"{size_of(change)}{'?' if is_recent else ''} "
        axes.text(day, 0.98, text, color=colour, ha="right", va="top", transform=data_x_axes_y)
    # Keep the range wide enough for ordinary noise to look flat.
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, min(levels) * 0.95), max(high, max(levels) * 1.05))
    axes.set_title(short_label(configuration.label))
    axes.set_ylabel(short_label(f"{trend.name} ({trend.unit})"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda day, _: str(date.fromordinal(int(day)))))


def _level_line(trend: Trend) -> Iterator[tuple[int, float]]:
    """Yield the corners of the line through the levels. It is vertical at a sudden change."""
    steps = {change.night: change for change in trend.changes if not change.is_gradual}
    for point in trend.points:
        if point.night in steps:
            yield _day(point.night), steps[point.night].before
        yield _day(point.night), point.level


def _nodes_by_night(history: History, figure: Figure) -> bool:
    """Draw a grid of the worst nodes by the latest nights, coloured by speed."""
    compared = [node for node in history.nodes if node.nights]
    nodes = compared[:_MAX_NODES]
    nights = sorted({item.night for node in nodes for item in node.nights})[-_MAX_NIGHTS:]
    if len(nights) < 2:
        return False
    columns = {night: column for column, night in enumerate(nights)}
    grid = [[math.nan] * len(nights) for _ in nodes]
    bad = []
    for row, node in enumerate(nodes):
        for item in node.nights:
            if item.night in columns and item.speed is not None:
                grid[row][columns[item.night]] = item.speed
            if item.night in columns and item.is_slow:
                bad.append((columns[item.night], row))

    figure.set_figheight(1.4 + 0.22 * len(nodes))
    axes = figure.subplots()
    cells = axes.imshow(
        grid, cmap="RdYlBu", vmin=0.7, vmax=1.05, aspect="auto", interpolation="none"
    )
    if bad:
        axes.plot(*zip(*bad, strict=True), "x", color="black", markersize=4)
    axes.set_yticks(range(len(nodes)), [short_label(node.node) for node in nodes])
    every = math.ceil(len(nights) / 8)
    axes.set_xticks(range(0, len(nights), every), nights[::every])
    title = "Lowest speed relative to peers; x marks a slow or flagged night"
    if len(nodes) < len(compared):
        title += f" ({len(nodes)} of {len(compared)} nodes, worst first)"
    axes.set_title(title)
    figure.colorbar(cells, format=PercentFormatter(1, 0), pad=0.01)
    return True


def _day(night: str) -> int:
    return date.fromisoformat(night).toordinal()
