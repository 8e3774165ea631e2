"""The values that the acceptance's page shows, besides the verdict's own fields."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmb_run.accept.model import Acceptance, JudgedCheck, PairRate, Switch
from llmb_run.render.text import number
from llmb_run.report.faults import AcceptFinding
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.hostlist import compress, some_nodes
from llmb_run.topology.steadiness import DIP_TOLERANCE

# Above this, the nodes of one switch that have the same verdict and reason share a row.
_MAX_NODE_ROWS = 64
# Above this, the picture of the fabric shows a node as a square with no name.
_MAX_NAMED_CELLS = 96
_NODES_IN_A_GROUP = 32
# Above this many nodes, the page lists the slowest pairs instead of a matrix of all.
_MAX_MATRIX_NODES = 16
_SLOWEST_PAIRS = 20
# A histogram's range, as fractions of the typical value.
_LOWEST_SHARE = 0.5
_HIGHEST_SHARE = 1.15
_BINS = 65
_COLUMNS = {
    "matmul": "Matmul",
    "memory_bandwidth": "Memory",
    "host_to_device": "To device",
    "node_all_reduce": "All-reduce",
    "pair_bandwidth": "Link",
    "training": "Training",
    "burn_in": "Burn-in",
}
# By check, and then by node.
_Values = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class _Cell:
    """The lowest value of one check on some nodes."""

    text: str
    is_low: bool = False


@dataclass(frozen=True)
class _NodeRow:
    """One node, or several that have the same verdict."""

    nodes: str
    switch: str
    verdict: str
    cells: list[_Cell]
    reason: str


@dataclass(frozen=True)
class _Histogram:
    """Each bar has a position, a height (both in percent) and whether it is below the limit."""

    bars: list[tuple[float, float, bool]]
    limit: float | None


@dataclass(frozen=True)
class _PairCell:
    pair: PairRate
    text: str
    tone: str


@dataclass(frozen=True)
class _CourseChart:
    """A rate over time and the limit that it broke, in percent of the chart's size."""

    points: str
    limit: float
    top: float


def page_values(acceptance: Acceptance) -> dict[str, object]:
    values: _Values = {}
    for item in acceptance.measurements:
        by_node = values.setdefault(item.name, {})
        by_node.setdefault(str(item.labels.get("node")), []).append(item.value)
    judged = {check.check for check in acceptance.checks}
    columns = [name for name in _COLUMNS if name in values and name in judged]
    return {
        "a": acceptance,
        "failed_nodes": set(acceptance.nodes_with("fail")),
        "columns": [(_COLUMNS[name], CRITERIA[name].unit) for name in columns],
        "rows": _rows(acceptance, columns, values),
        "tiers": _tiers(acceptance),
        "has_named_cells": len(acceptance.nodes) <= _MAX_NAMED_CELLS,
        "histograms": [_histogram(check, acceptance, values) for check in acceptance.checks],
        "pair_matrix": _pair_matrix(acceptance),
        "slowest_pairs": _slowest_pairs(acceptance),
        "course_chart": _course_chart,
        "some_nodes": some_nodes,
    }


def _floor(check: JudgedCheck) -> float:
    return max(check.peer_limit or 0, check.reference_limit or 0)


def _pair_cell(pair: PairRate, typical: float) -> _PairCell:
    if pair.gb_per_s is None or pair.worst is None:
        return _PairCell(pair, "cut", "fail")
    is_low = pair.worst < (1 - DIP_TOLERANCE) * typical or pair.gb_per_s < 0.9 * typical
    return _PairCell(pair, f"{pair.worst / typical:.0%}", "warn" if is_low else "pass")


def _link_rate(acceptance: Acceptance) -> float:
    rates = (check.typical for check in acceptance.checks if check.check == "pair_bandwidth")
    return next(rates, 0) or max((pair.gb_per_s or 0 for pair in acceptance.pairs), default=0) or 1


def _pair_matrix(acceptance: Acceptance) -> dict[tuple[str, str], _PairCell]:
    """Return the cells by sender and receiver. A cut path is cut both ways."""
    if len(acceptance.nodes) > _MAX_MATRIX_NODES:
        return {}
    typical = _link_rate(acceptance)
    cells = {(pair.sender, pair.receiver): _pair_cell(pair, typical) for pair in acceptance.pairs}
    return cells | {key[::-1]: cell for key, cell in cells.items() if cell.pair.worst is None}


def _slowest_pairs(acceptance: Acceptance) -> list[_PairCell]:
    typical = _link_rate(acceptance)
    ranked = sorted(acceptance.pairs, key=lambda pair: pair.worst or 0)
    return [_pair_cell(pair, typical) for pair in ranked[:_SLOWEST_PAIRS]]


def _course_chart(finding: AcceptFinding) -> _CourseChart:
    top = 1.1 * max(*finding.course, finding.expected or 0)
    step = 100 / len(finding.course)
    points = [
        f"{step * (index + edge):.2f},{100 - 100 * rate / top:.1f}"
        for index, rate in enumerate(finding.course)
        for edge in (0, 1)
    ]
    return _CourseChart(" ".join(points), 100 - 100 * (finding.limit or 0) / top, top)


def _leaves(acceptance: Acceptance) -> list[Switch]:
    """Return the leaf switches, plus unnamed groups for the nodes that are not in the topology."""
    leaves = [switch for switch in acceptance.switches if switch.nodes]
    placed = {node for switch in leaves for node in switch.nodes}
    others = [node for node in acceptance.nodes if node not in placed]
    return leaves + [
        Switch("", None, others[start : start + _NODES_IN_A_GROUP], None, None)
        for start in range(0, len(others), _NODES_IN_A_GROUP)
    ]


def _tiers(acceptance: Acceptance) -> list[tuple[Switch | None, list[Switch]]]:
    """Return each switch one level above the leaves, with its leaves."""
    by_name = {switch.name: switch for switch in acceptance.switches}
    by_parent: dict[str | None, list[Switch]] = {}
    for leaf in _leaves(acceptance):
        by_parent.setdefault(leaf.parent, []).append(leaf)
    return [(by_name.get(parent or ""), leaves) for parent, leaves in by_parent.items()]


def _rows(acceptance: Acceptance, columns: Sequence[str], values: _Values) -> list[_NodeRow]:
    floors = {
        name: min(_floor(check) for check in acceptance.checks if check.check == name)
        for name in columns
    }

    def row(nodes: Sequence[str], switch: str) -> _NodeRow:
        verdict = acceptance.nodes[nodes[0]]
        cells = []
        for name in columns:
            lowest = min((v for node in nodes for v in values[name].get(node, [])), default=None)
            is_low = verdict != "pass" and lowest is not None and lowest < floors[name]
            cells.append(_Cell(number(lowest), is_low))
        return _NodeRow(
            compress(nodes), switch, verdict, cells, acceptance.reasons.get(nodes[0], "")
        )

    is_large = len(acceptance.nodes) > _MAX_NODE_ROWS
    rows = []
    for leaf in _leaves(acceptance):
        groups: dict[tuple[str, str | None], list[str]] = {}
        for node in leaf.nodes:
            key = (acceptance.nodes[node], acceptance.reasons.get(node))
            groups.setdefault(key if is_large else (node, None), []).append(node)
        rows += [row(nodes, leaf.name) for nodes in groups.values()]
    if is_large:
        rows.sort(key=lambda item: ("fail", "untested", "pass").index(item.verdict))
    return rows


def _histogram(check: JudgedCheck, acceptance: Acceptance, values: _Values) -> _Histogram | None:
    """Return None for a single value, or if it would mix several types of device."""
    if check.count < 2 or sum(other.check == check.check for other in acceptance.checks) > 1:
        return None
    if check.check not in values or CRITERIA[check.check].better == "lower" or not check.typical:
        return None

    def position(value: float) -> float:
        share = (value / check.typical - _LOWEST_SHARE) / (_HIGHEST_SHARE - _LOWEST_SHARE)
        return 100 * min(max(share, 0), 1 - 1 / _BINS)

    floor = _floor(check)
    counts: dict[tuple[int, bool], int] = {}
    for value in (value for of_node in values[check.check].values() for value in of_node):
        key = (int(position(value) * _BINS / 100), value < floor)
        counts[key] = counts.get(key, 0) + 1
    # Bars have a minimum height, so that one part among thousands is still visible.
    bars = [
        (100 * index / _BINS, 30 + 70 * count / max(counts.values()), is_low)
        for (index, is_low), count in counts.items()
    ]
    return _Histogram(bars, position(floor) if floor else None)
