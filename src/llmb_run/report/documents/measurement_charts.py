"""A chart for each measurement: a curve over message sizes, or a bar for each node."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import size_text, title_of
from llmb_run.render.charts import short_label
from llmb_run.render.document import Chart
from llmb_run.report.documents.tables import Overview, overviews
from llmb_run.report.model import Report

_MAX_CHARTS = 24
_MAX_LINES = 10
_MAX_NODES = 24
# A configuration's label, and one of its measurements.
_Labelled = tuple[str, Overview]


def measurement_charts(report: Report) -> list[Chart]:
    """Return charts of the measurements by node or by size. The table shows all the others."""
    by_size: list[_Labelled] = []
    by_node: list[_Labelled] = []
    for configuration in report.configurations:
        for overview in overviews(configuration):
            if isinstance(overview.worst.labels.get("bytes"), int):
                by_size.append((configuration.label, overview))
            elif "node" in overview.worst.labels:
                by_node.append((configuration.label, overview))
    found = []
    for group in grouped(by_node, lambda item: (item[1].title, _axis_title(item[1]))):
        found.append(Chart(group[0][1].title, partial(_by_node, group[-_MAX_LINES:])))
    for group in grouped(
        by_size, lambda item: (_title_without_size(item[1]), _axis_title(item[1]))
    ):
        found.append(Chart(_title_without_size(group[0][1]), partial(_by_size, group)))
    return found[:_MAX_CHARTS]


def _by_size(items: Sequence[_Labelled], figure: Figure) -> bool:
    axes = figure.subplots()
    for line in grouped(items, lambda item: item[0])[-_MAX_LINES:]:
        medians = {int(overview.worst.labels["bytes"]): overview.median for _, overview in line}
        sizes = sorted(medians)
        axes.plot(sizes, [medians[size] for size in sizes], "o-", label=short_label(line[0][0]))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda size, _: size_text(round(size)))
    axes.set(title=_axis_title(items[0][1]), xlabel="size")
    axes.legend()
    return True


def _by_node(items: Sequence[_Labelled], figure: Figure) -> bool:
    # The series run from best to worst, so each node ends up with its worst value.
    values = [
        {str(item.labels["node"]): item.mean for item in overview.series if "node" in item.labels}
        for _, overview in items
    ]
    worst_first = sorted(
        ((value, node) for by_node in values for node, value in by_node.items()),
        reverse=items[0][1].worst.better == "lower",
    )
    all_nodes = list(dict.fromkeys(node for _, node in worst_first))
    nodes = sorted(all_nodes[:_MAX_NODES])

    axes = figure.subplots()
    width = 0.8 / len(items)
    for index, ((label, _), by_node) in enumerate(zip(items, values, strict=True)):
        offset = (index + 0.5) * width - 0.4
        columns = [column for column, node in enumerate(nodes) if node in by_node]
        heights = [by_node[nodes[column]] for column in columns]
        axes.bar([column + offset for column in columns], heights, width, label=short_label(label))
    axes.set_xticks(
        range(len(nodes)),
        map(short_label, nodes),
        rotation=0 if len(nodes) < 9 else 90,
    )
    title = f"Each node's worst value: {_axis_title(items[0][1])}"
    if len(nodes) < len(all_nodes):
        title += f" (the {len(nodes)} worst of {len(all_nodes)} nodes)"
    axes.set_title(title)
    figure.legend(loc="outside lower center", ncols=3)
    return True


def _title_without_size(overview: Overview) -> str:
    labels = {name: value for name, value in overview.worst.labels.items() if name != "bytes"}
    return title_of(overview.worst.name, labels)


def _axis_title(overview: Overview) -> str:
    return short_label(f"{overview.worst.unit}, {overview.worst.better} is better")
