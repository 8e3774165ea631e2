"""The charts of a report: scaling, steps and node speeds, and one for each measurement."""

import math
from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from llmb_run.contract.errors import UserError
from llmb_run.contract.grouping import grouped
from llmb_run.contract.kinds.serving import CONCURRENCY, LEVEL_THROUGHPUT, MEDIAN_TPOT
from llmb_run.contract.records.event_types import StepEvent
from llmb_run.contract.records.events import stream_events
from llmb_run.contract.records.measurement import size_text, title_of
from llmb_run.render.charts import short_label
from llmb_run.render.document import Chart
from llmb_run.report.build import scaling_key
from llmb_run.report.documents.tables import Overview, overviews
from llmb_run.report.model import Configuration, Report
from llmb_run.report.node_speeds import speeds_by_run
from llmb_run.runs.run import Run
from llmb_run.topology.hostlist import in_order

_MAX_LINES = 10
_MAX_POINTS = 1000
_MAX_NODES = 16
_MAX_RUNS = 16
_MAX_CHARTS = 24
_MAX_BARS = 24
# A configuration's label, and one of its measurements.
_Labelled = tuple[str, Overview]


def training_charts(report: Report, runs: Sequence[Run]) -> list[Chart]:
    return [
        Chart("Scaling", partial(_scaling, report)),
        Chart("Step time and loss", partial(_steps, report, runs)),
        Chart("Speed of each node", partial(_node_speeds, report, runs)),
    ]


def _scaling(report: Report, figure: Figure) -> bool:
    """Draw the throughput and the efficiency of each configuration across its scales."""
    usable = [item for item in report.configurations if item.scaling_efficiency]
    with_several_scales = [family for family in grouped(usable, scaling_key) if len(family) > 1]
    families = sorted(with_several_scales, key=len, reverse=True)[:_MAX_LINES]
    if not families:
        return False
    speed, efficiency = figure.subplots(1, 2)
    for family in families:
        scales = [item.scale for item in family]
        shares = [item.scaling_efficiency or 0 for item in family]
        speedups = [share * scale for share, scale in zip(shares, scales, strict=True)]
        name = short_label(family[0].label).replace(f" x{scales[0]}", "")
        speed.plot(scales, speedups, "o-", label=name)
        efficiency.errorbar(scales, shares, list(map(_margin, family)), fmt="o-", capsize=3)
    ticks = sorted({item.scale for family in families for item in family})
    speed.plot(ticks, ticks, ":", color="grey", label="linear")
    speed.set_yscale("log", base=2)
    speed.set_yticks(ticks, map(str, ticks))
    speed.set_title("Throughput, in multiples of one device")
    efficiency.axhline(1, linestyle=":", color="grey")
    efficiency.yaxis.set_major_formatter(PercentFormatter(1))
    efficiency.set_ylim(0, min(max(efficiency.get_ylim()[1], 1.1), 2))
    efficiency.set_title("Efficiency, with its 95% interval")
    for axes in (speed, efficiency):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xlabel("devices")
    figure.legend(loc="outside lower center", ncols=3)
    return True


def _steps(report: Report, runs: Sequence[Run], figure: Figure) -> bool:
    """Draw the step times and the losses of each configuration's latest run."""
    labels = {item.run_ids[-1]: short_label(item.label) for item in report.configurations}
    shown = [run for run in runs if run.record.id in labels and _has_curves(run)][-_MAX_LINES:]
    if not shown:
        return False
    times, losses = figure.subplots(1, 2)
    for run in shown:
        label = labels[run.record.id]
        try:
            sampled = _sampled_steps(run)
        except UserError:
            sampled = []
        if not sampled:
            label += " (its events cannot be read)"
        timed = [step for step in sampled if step.get("timed") and step.get("step_time_s")]
        times.plot(
            [step["step"] for step in timed],
            [step["step_time_s"] for step in timed],
            ".-",
            label=label,
        )
        losses.plot(
            [step["step"] for step in sampled], [step.get("loss") for step in sampled], ".-"
        )
    times.set(title="Seconds per step, after warm-up", ylim=(0, None))
    losses.set(title="Loss")
    for axes in (times, losses):
        axes.set_xlabel("step of the latest run")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=3)
    return True


def _node_speeds(report: Report, runs: Sequence[Run], figure: Figure) -> bool:
    """Draw a grid of the latest jobs by their nodes, coloured by speed."""
    by_run = speeds_by_run(report.configurations, runs)
    jobs = [(run.record.job_id, speeds) for run, speeds in by_run.items()][-_MAX_RUNS:]
    if not jobs:
        return False
    lowest: dict[str, float] = {}
    for _, speeds in jobs:
        for node, speed in speeds.items():
            lowest[node] = min(speed, lowest.get(node, speed))
    nodes = in_order(sorted(lowest, key=lowest.__getitem__)[:_MAX_NODES])
    grid = [[speeds.get(node, math.nan) for node in nodes] for _, speeds in jobs]

    figure.set_figheight(1.8 + 0.24 * len(jobs))
    axes = figure.subplots()
    cells = axes.pcolormesh(
        grid, cmap="RdYlBu", vmin=0.8, vmax=1.05, edgecolors="white", linewidth=0.5
    )
    axes.set_xticks(
        [column + 0.5 for column in range(len(nodes))],
        nodes,
        rotation=0 if len(nodes) < 9 else 90,
    )
    axes.set_yticks([row + 0.5 for row in range(len(jobs))], [f"job {id_}" for id_, _ in jobs])
    for y, row in enumerate(grid):
        for x, speed in enumerate(row):
            if not math.isnan(speed):
                colour = "black" if 0.85 < speed < 1.01 else "white"
                axes.text(x + 0.5, y + 0.5, f"{speed:.0%}", ha="center", va="center", color=colour)
    axes.invert_yaxis()
    title = "Speed relative to peers"
    if len(nodes) < len(lowest):
        title += f" (the {len(nodes)} slowest of {len(lowest)} nodes)"
    axes.set_title(title)
    figure.colorbar(cells, format=PercentFormatter(1, 0), pad=0.01)
    return True


def _margin(configuration: Configuration) -> float:
    """Return half the width of the efficiency's 95% interval."""
    throughput = configuration.throughput
    if throughput is None or throughput.ci95 is None:
        return 0
    return (configuration.scaling_efficiency or 0) * (throughput.ci95[1] / throughput.mean - 1)


def _sampled_steps(run: Run) -> list[StepEvent]:
    """Return evenly spaced steps of a valid run, each from the last attempt that ran it."""
    count = run.result.steps if run.result else 0
    wanted = range(1, count + 1, count // _MAX_POINTS + 1)
    by_number = {
        event["step"]: event
        for event in stream_events(run.dir)
        if event["event"] == "step" and (event.get("step") or 0) in wanted
    }
    return list(by_number.values())


def _has_curves(run: Run) -> bool:
    """Whether the steps have a loss or vary in length. Otherwise the chart would be flat."""
    if not run.native or run.result is None:
        return False
    return run.result.loss.last is not None or bool(run.result.step_time_s.stdev)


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
    found = [Chart("Serving: throughput against speed for each user", partial(_serving, report))]
    for group in grouped(by_node, lambda item: (item[1].title, _axis_title(item[1]))):
        found.append(Chart(group[0][1].title, partial(_by_node, group[-_MAX_LINES:])))
    for group in grouped(
        by_size, lambda item: (_title_without_size(item[1]), _axis_title(item[1]))
    ):
        found.append(Chart(_title_without_size(group[0][1]), partial(_by_size, group)))
    return found[:_MAX_CHARTS]


def _serving(report: Report, figure: Figure) -> bool:
    """Draw a line for each serving configuration, with a point for each concurrency."""
    curves = [(item.label, _serving_points(item)) for item in report.configurations]
    curves = [(label, points) for label, points in curves if points][-_MAX_LINES:]
    if not curves:
        return False
    axes = figure.subplots()
    for label, points in curves:
        axes.plot(*zip(*points.values(), strict=True), "o-", label=short_label(label))
        for users, point in points.items():
            axes.annotate(str(users), point, xytext=(4, 4), textcoords="offset points")
    axes.set(title="Output tokens/s for each device, with the concurrency", ylim=(0, None))
    axes.set(xlabel="tokens/s for each user, from the median time per token", xlim=(0, None))
    figure.legend(loc="outside lower center", ncols=3)
    return True


def _serving_points(configuration: Configuration) -> dict[int, tuple[float, float]]:
    """Return a user's speed and a device's throughput at each concurrency."""
    rates, times = (
        {
            users: series.mean
            for series in configuration.measurements
            if series.name == name and isinstance(users := series.labels.get(CONCURRENCY), int)
        }
        for name in (LEVEL_THROUGHPUT, MEDIAN_TPOT)
    )
    return {
        users: (1000 / times[users], rates[users]) for users in sorted(rates) if times.get(users)
    }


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
    nodes = sorted(all_nodes[:_MAX_BARS])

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
