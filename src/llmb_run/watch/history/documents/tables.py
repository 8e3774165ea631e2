"""The tables of a history, with their sparklines."""

import statistics
from collections.abc import Iterator, Sequence
from datetime import date

from llmb_run.contract.grouping import grouped
from llmb_run.contract.text import first_few
from llmb_run.render.document import Table
from llmb_run.render.text import formatted, number
from llmb_run.topology.hostlist import compress
from llmb_run.watch.history.differences import NODES_IN_USE
from llmb_run.watch.history.model import (
    LASTING_NIGHTS,
    Change,
    ConfigurationHistory,
    Difference,
    History,
    NodeEvidence,
    NodeHistory,
    Trend,
)

CHANGES = "Changes"
_BARS = "▁▂▃▄▅▆▇█"
_FAILED, _NO_VALUE, _NO_RUN = "x", "?", "·"
_MAX_TREND_WIDTH = 31
# The bars span at least this fraction of the value, so that ordinary noise looks flat.
_MIN_SPAN = 0.12
# All nodes share a scale, so that their rows can be compared.
_NODE_SCALE = (0.75, 1.0)
_MAX_STEADY_TRENDS = 4
_MAX_HEALTHY_NODES = 8
_MAX_ROWS = 12


class Axis:
    """Maps the nights, from the first to the last, to the characters of a sparkline."""

    def __init__(self, history: History) -> None:
        parts: list[ConfigurationHistory | NodeHistory] = [*history.configurations, *history.nodes]
        self.nights = sorted({item.night for part in parts for item in part.nights})
        ages = {
            night: (date.fromisoformat(self.nights[-1]) - date.fromisoformat(night)).days
            for night in self.nights
        }
        oldest = max(ages.values(), default=0)
        self._per_mark = oldest // _MAX_TREND_WIDTH + 1
        self._width = oldest // self._per_mark + 1
        self._mark_of = {
            night: self._width - 1 - age // self._per_mark for night, age in ages.items()
        }

    @property
    def legend(self) -> str:
        covered = "one night" if self._per_mark == 1 else f"{self._per_mark} nights"
        return (
            f"Trends run from {self.nights[0]} to {self.nights[-1]}, {covered} per character: "
            f"{_FAILED} failed, {_NO_VALUE} no value, {_NO_RUN} no run."
        )

    def sparkline(
        self,
        values: dict[str, float],
        signs: dict[str, str],
        scale: tuple[float, float] | None = None,
    ) -> str:
        """Return a bar for the median of each character's nights.

        A night with no value shows its symbol from `signs`. Only a failure replaces a bar.
        `scale` gives the values of the lowest and highest bars. The default is the data's range.
        """
        medians = {
            self._mark_of[nights[0]]: statistics.median(values[night] for night in nights)
            for nights in grouped(values, self._mark_of.get)
        }
        heights = list(medians.values()) or [0]
        low, high = scale or (min(heights), max(heights))
        middle = (low + high) / 2
        span = max(high - low, _MIN_SPAN * abs(middle)) or 1
        marks = [_NO_RUN] * self._width
        for mark, median in medians.items():
            height = min(max(0.5 + (median - middle) / span, 0), 1)
            marks[mark] = _BARS[round(height * (len(_BARS) - 1))]
        for night, sign in signs.items():
            mark = self._mark_of[night]
            if night not in values and (sign == _FAILED or marks[mark] == _NO_RUN):
                marks[mark] = sign
        return "".join(marks)


def history_tables(history: History, axis: Axis) -> list[Table]:
    """Return the tables that have any rows."""
    tables = [
        _configuration_table(history, axis),
        change_table(history),
        _node_table(history, axis),
        _difference_table(history),
        _failure_table(history),
    ]
    return [table for table in tables if table.rows]


def shown_trends(configuration: ConfigurationHistory) -> list[Trend]:
    """Return the first few trends, and every one that has changed."""
    return [
        trend
        for position, trend in enumerate(configuration.trends)
        if position < _MAX_STEADY_TRENDS or trend.changes or trend.recent
    ]


def shown_nodes(history: History) -> list[NodeHistory]:
    """Return every node that has stood out, and the first few of the others."""
    ordinary = [item for item in history.nodes if item.status in ("ok", "not compared")]
    return history.nodes[: len(history.nodes) - len(ordinary) + _MAX_HEALTHY_NODES]


def size_of(change: Change) -> str:
    """Return a change's size with its sign, such as `-5.1%`."""
    if change.relative is None:
        return f"{change.after - change.before:+.4g}"
    return f"{change.relative:+.1%}"


def _configuration_table(history: History, axis: Axis) -> Table:
    rows = []
    for item in history.configurations:
        counts = [
            len(item.nights),
            sum(night.runs for night in item.nights),
            sum(night.failed for night in item.nights),
        ]
        signs = {night.night: _FAILED if night.failed else _NO_VALUE for night in item.nights}
        for trend in shown_trends(item):
            line = axis.sparkline({point.night: point.value for point in trend.points}, signs)
            latest = f"{number(trend.points[-1].value)} {trend.unit}".strip()
            state = _state(item, trend, axis)
            rows.append([item.label, trend.name, *map(str, counts), line, latest, state])
        if not item.trends:
            line = axis.sparkline({}, signs)
            rows.append([item.label, "-", *map(str, counts), line, "-", "no value"])
    header = ["CONFIGURATION", "METRIC", "NIGHTS", "RUNS", "FAILED", "TREND", "LATEST", "STATE"]
    return Table("Configurations", header, rows)


def _state(configuration: ConfigurationHistory, trend: Trend, axis: Axis) -> str:
    parts = []
    since = [night for night in configuration.nights if night.night > trend.points[-1].night]
    if failed := [night for night in since if night.failed]:
        parts.append(f"FAILING since {failed[0].night}")
    elif any(night.valid for night in since):
        parts.append(f"not measured since {trend.points[-1].night}")
    if configuration.nights[-1].night < axis.nights[-LASTING_NIGHTS:][0]:
        parts.append(f"last run {configuration.nights[-1].night}")
    if trend.recent:
        parts.append(f"{size_of(trend.recent)} in the last {trend.recent.nights} night(s)")
    if trend.changes:
        last = trend.changes[-1]
        when = f"from {_nights(last)}" if last.is_gradual else f"on {last.night}"
        parts.append(f"{_kind(last)} of {size_of(last).lstrip('+-')} {when}")
        if len(trend.changes) > 1 and last.relative is not None:
            overall = last.after / trend.changes[0].before - 1
            parts.append(f"{overall:+.1%} over {len(trend.changes)} changes")
    elif not trend.recent:
        parts.append("steady" if trend.can_show_change else "too few nights")
    if outliers := [point.night for point in trend.points if point.is_outlier]:
        count = len(outliers)
        parts.append(f"outlier on {outliers[0]}" if count == 1 else f"{count} outlier nights")
    return "; ".join(parts)


def _kind(change: Change) -> str:
    return ("gradual " if change.is_gradual else "") + ("loss" if change.is_loss else "gain")


def _nights(change: Change) -> str:
    return f"{change.night} to {change.end_night}" if change.is_gradual else change.night


def _changes(configuration: ConfigurationHistory) -> Iterator[tuple[Trend, Change]]:
    for trend in configuration.trends:
        for change in [*trend.changes, *filter(None, [trend.recent])]:
            yield trend, change


def change_table(history: History) -> Table:
    """Return a row for each lasting or recent change, with what else changed at that time."""
    rows = []
    for configuration in history.configurations:
        nights = [item.night for item in configuration.nights]
        for trend, change in _changes(configuration):
            kind = _kind(change) + (", not yet lasting" if change is trend.recent else "")
            what = [_described(item, change.night) for item in change.differences]
            text = "; ".join(what) or "nothing recorded"
            if part := change.step_part:
                text += f"; {part.name} took {number(part.after_s)} s per step"
                text += f" instead of {number(part.before_s)}"
            if nights[nights.index(change.night) - 1] != change.previous_night:
                text += f" (the previous value is from {change.previous_night})"
            values = [number(change.before), number(change.after), size_of(change)]
            rows.append([_nights(change), configuration.label, trend.name, *values, kind, text])
    header = ["NIGHT", "CONFIGURATION", "METRIC", "BEFORE", "AFTER", "CHANGE", "KIND"]
    return Table(CHANGES, [*header, "WHAT CHANGED THEN"], sorted(rows, key=lambda row: row[0]))


def _described(item: Difference, night: str) -> str:
    if item.kind == "nodes" and item.name == NODES_IN_USE:
        moves = [(item.after, "joined"), (item.before, "left")]
        return "nodes: " + ", ".join(f"{nodes} {verb}" for nodes, verb in moves if nodes)
    absent = "none" if item.kind == "nodes" else "unset"
    before, after = (absent if value is None else value for value in (item.before, item.after))
    text = f"{item.name}: {before} -> {after}"
    return text if item.night == night else f"{text} (on {item.night})"


def _difference_table(history: History) -> Table:
    found: dict[Difference, list[str]] = {}
    for configuration in history.configurations:
        explained = {item for _, change in _changes(configuration) for item in change.differences}
        for item in configuration.differences:
            if item not in explained:
                found.setdefault(item, []).append(configuration.label)
    rows = []
    for items in grouped(found, lambda item: (item.night, *found[item])):
        night = items[0].night
        labels = found[items[0]]
        where = labels[0] if len(labels) == 1 else f"{len(labels)} configurations"
        rows.append([night, where, "; ".join(_described(item, night) for item in items)])
    title = "Other differences, with no change in the metrics"
    return _latest(title, ["NIGHT", "CONFIGURATION", "WHAT CHANGED"], rows)


def _failure_table(history: History) -> Table:
    failed = [run for run in history.runs if run.outcome == "failed"]
    rows = [
        [
            runs[0].night,
            runs[0].configuration,
            first_few([str(run.job_id) for run in runs]),
            runs[-1].state,
            runs[-1].reason or "",
        ]
        for runs in grouped(failed, lambda run: (run.night, run.configuration))
    ]
    return _latest("Failed runs", ["NIGHT", "CONFIGURATION", "JOBS", "STATE", "REASON"], rows)


def _latest(title: str, header: list[str], rows: list[list[str]]) -> Table:
    """Return a table of the latest rows, after one row that counts the earlier ones."""
    rows = sorted(rows, key=lambda row: row[0])
    if len(rows) > _MAX_ROWS:
        earlier = ["earlier", f"{len(rows) - _MAX_ROWS} more; see --json"]
        rows = [earlier + [""] * (len(header) - len(earlier)), *rows[-_MAX_ROWS:]]
    return Table(title, header, rows)


def _node_table(history: History, axis: Axis) -> Table:
    rows = []
    for node in shown_nodes(history):
        speeds = {item.night: item.speed for item in node.nights if item.speed is not None}
        signs = {item.night: _FAILED if item.is_slow else _NO_VALUE for item in node.nights}
        latest = node.nights[-1].speed if node.nights else None
        rows.append(
            [
                node.node,
                node.status,
                f"{sum(item.is_slow for item in node.nights)} of {len(node.nights)}",
                axis.sparkline(speeds, signs, _NODE_SCALE),
                formatted(latest, ".0%"),
                "it failed accept"
                if node.accept == "fail" and not node.evidence
                else _evidence_text(node.evidence),
            ]
        )
    return Table("Nodes", ["NODE", "STATUS", "BAD NIGHTS", "TREND", "VS PEERS", "EVIDENCE"], rows)


def _evidence_text(evidence: Sequence[NodeEvidence]) -> str:
    """Describe the most frequent evidence, preferring any that the node has not recovered from."""
    if not evidence:
        return ""
    item = min(evidence, key=lambda item: (item.has_recovered, -item.slow_nights))
    if item.source == "flagged":
        text = f"flagged by {item.name}"
    elif item.source == "measured":
        text = f"{item.name} at {item.speed:.0%}"
    else:
        text = f"{item.name} ran at {item.speed:.0%} with it"
    text += (
        f" on {item.slow_nights} of {item.nights} nights, {item.first_night} to {item.last_night}"
    )
    if item.sound_nights:
        text += f"; healthy on {item.sound_nights} since"
    if item.together_with:
        text += f"; always together with {compress(item.together_with)}"
    if others := [other.name for other in evidence if other is not item]:
        text += f"; also {first_few(others)}"
    return text
