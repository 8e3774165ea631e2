"""An acceptance as one HTML page to print and sign. It needs no network and runs no script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from llmb_run.accept import document as text
from llmb_run.accept.model import Acceptance, JudgedCheck, Switch
from llmb_run.contract.paths import format_by_ending
from llmb_run.render.tables import number
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.hostlist import compress, some_nodes

# With more nodes, those that pass share a row with the others under their switch.
_MAX_NODE_ROWS = 64
# With more, a node is a plain square in the picture of the fabric.
_MAX_NAMED_CELLS = 96
_NODES_IN_A_GROUP = 32
# A histogram spans these shares of the typical value.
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


@dataclass(frozen=True)
class _Cell:
    """The lowest value of one check on some nodes."""

    text: str
    is_low: bool = False


@dataclass(frozen=True)
class _NodeRow:
    """A node, or several that have passed."""

    nodes: str
    switch: str
    verdict: str
    cells: list[_Cell]
    reason: str


@dataclass(frozen=True)
class _Histogram:
    """Positions are percentages of the width, and heights of the height."""

    bars: list[tuple[float, float, bool]]
    limit: float | None


def renderer_for(path: Path) -> Callable[[Acceptance], str]:
    """What writes the format that a file's ending asks for. Ask before the jobs run."""
    return format_by_ending(path, {".html": as_html, ".htm": as_html, ".json": text.as_json})


def as_html(acceptance: Acceptance) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"number": number, "some_nodes": some_nodes, "date": _date}
    source = Path(__file__).with_name("acceptance.html.j2").read_text("utf-8")
    values: dict[str, dict[str, list[float]]] = {}
    for item in acceptance.measurements:
        by_node = values.setdefault(item.name, {})
        by_node.setdefault(str(item.labels.get("node")), []).append(item.value)
    columns = [name for name in _COLUMNS if name in values]
    return environment.from_string(source).render(
        a=acceptance,
        text=text,
        failed_nodes=set(acceptance.nodes_with("fail")),
        columns=[(_COLUMNS[name], CRITERIA[name].unit) for name in columns],
        rows=_rows(acceptance, columns, values),
        tiers=_tiers(acceptance),
        has_named_cells=len(acceptance.nodes) <= _MAX_NAMED_CELLS,
        histograms=[_histogram(check, acceptance, values) for check in acceptance.checks],
    )


def _date(moment: str) -> str:
    return f"{moment[:16].replace('T', ' ')} UTC"


def _floor(check: JudgedCheck) -> float:
    by_peers = 0 if check.tolerance is None else check.typical * (1 - check.tolerance)
    return max(by_peers, check.reference.floor if check.reference else 0)


def _leaves(acceptance: Acceptance) -> list[Switch]:
    """With made-up groups, which have no name, for the nodes that the topology lacks."""
    leaves = [switch for switch in acceptance.switches if switch.nodes]
    placed = {node for switch in leaves for node in switch.nodes}
    others = [node for node in acceptance.nodes if node not in placed]
    return leaves + [
        Switch("", None, others[start : start + _NODES_IN_A_GROUP], None, None)
        for start in range(0, len(others), _NODES_IN_A_GROUP)
    ]


def _tiers(acceptance: Acceptance) -> list[tuple[Switch | None, list[Switch]]]:
    """Each switch above the leaves, with its leaves."""
    by_name = {switch.name: switch for switch in acceptance.switches}
    by_parent: dict[str | None, list[Switch]] = {}
    for leaf in _leaves(acceptance):
        by_parent.setdefault(leaf.parent, []).append(leaf)
    return [(by_name.get(parent or ""), leaves) for parent, leaves in by_parent.items()]


def _rows(
    acceptance: Acceptance, columns: Sequence[str], values: dict[str, dict[str, list[float]]]
) -> list[_NodeRow]:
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


def _histogram(
    check: JudgedCheck, acceptance: Acceptance, values: dict[str, dict[str, list[float]]]
) -> _Histogram | None:
    """None for a single value, or where several kinds of device would be mixed."""
    if check.count < 2 or sum(other.check == check.check for other in acceptance.checks) > 1:
        return None

    def position(value: float) -> float:
        share = (value / check.typical - _LOWEST_SHARE) / (_HIGHEST_SHARE - _LOWEST_SHARE)
        return 100 * min(max(share, 0), 1 - 1 / _BINS)

    floor = _floor(check)
    counts: dict[tuple[int, bool], int] = {}
    for value in (value for of_node in values[check.check].values() for value in of_node):
        key = (int(position(value) * _BINS / 100), value < floor)
        counts[key] = counts.get(key, 0) + 1
    # One part among thousands must still show.
    bars = [
        (100 * index / _BINS, 30 + 70 * count / max(counts.values()), is_low)
        for (index, is_low), count in counts.items()
    ]
    return _Histogram(bars, position(floor) if floor else None)
