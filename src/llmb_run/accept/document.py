"""The output of `llmb-run accept`: its text, JSON and JUnit, and the page to print and sign."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from llmb_run.accept.model import Acceptance, JudgedCheck, Switch
from llmb_run.contract.records.measurement import Finding
from llmb_run.render.document import (
    Case,
    Headline,
    HtmlDocument,
    JunitDocument,
    Suite,
    Table,
)
from llmb_run.render.formats import Format
from llmb_run.render.text import number
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.hostlist import compress, some_nodes

FILE_FORMATS: tuple[Format, ...] = ("html", "json")
_MAX_INDENTED_MEASUREMENTS = 5000
_MAX_PRINTED_FINDINGS = 50
# Above this, the nodes of one switch that have the same verdict and reason share a row.
_MAX_NODE_ROWS = 64
# Above this, the picture of the fabric shows a node as a square with no name.
_MAX_NAMED_CELLS = 96
_NODES_IN_A_GROUP = 32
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


class AcceptanceDocument(HtmlDocument, JunitDocument):
    template = "accept/acceptance.html.j2"

    def __init__(self, acceptance: Acceptance) -> None:
        self._acceptance = acceptance
        self._faults = [finding for finding in acceptance.findings if finding.severity == "fail"]
        self.title = f"Acceptance of {acceptance.cluster or 'the cluster'}"
        if acceptance.partition:
            self.title += f", partition {acceptance.partition}"
        if len(acceptance.measurements) > _MAX_INDENTED_MEASUREMENTS:
            self.json_layout = "one line"

    def data(self) -> object:
        return self._acceptance

    def headline(self) -> Headline:
        nodes = self._acceptance.nodes
        counts = Counter(nodes.values())
        detail = (
            f"{len(nodes):,} node(s): {counts['pass']:,} pass, {counts['fail']:,} fail, "
            f"{counts['untested']:,} untested."
        )
        return Headline(self._acceptance.verdict, self._conclusion(), detail)

    def blocks(self) -> list[Table | str]:
        acceptance = self._acceptance
        blocks: list[Table | str] = [self._check_table()] if acceptance.checks else []
        if remarks := acceptance.not_judged[len(acceptance.obstacles) :]:
            blocks.append(_listed("Not judged:", remarks))
        for finding in acceptance.findings[:_MAX_PRINTED_FINDINGS]:
            values = _values_of(finding)
            title = f"{finding.severity.upper()}  {_subject_of(finding)}  ({finding.check}"
            title += f": {values})" if values else ")"
            blocks.append(_listed(title, [finding.message, finding.action or ""]))
        if (more := len(acceptance.findings) - _MAX_PRINTED_FINDINGS) > 0:
            blocks.append(f"The report has {more} more findings.")
        if acceptance.obstacles:
            blocks.append(_listed("This prevents a pass:", acceptance.obstacles))
        if commands := [line for line in (acceptance.exclude, *acceptance.drain) if line]:
            heading = "To keep jobs off the failed nodes, and to take them out of service:"
            blocks.append("\n  ".join([heading, *commands]))
        headline = self.headline()
        return [*blocks, f"{headline.text}. {headline.detail}"]

    def template_values(self) -> dict[str, object]:
        helpers = {"subject_of": _subject_of, "values_of": _values_of, "title_of": self._title_of}
        return _page_values(self._acceptance) | helpers

    def suite(self) -> Suite:
        """Return a case for each node and each uplink, and one for the whole cluster."""
        acceptance = self._acceptance
        by_node: dict[str, list[str]] = {}
        for finding in self._faults:
            for node in finding.nodes:
                by_node.setdefault(node, []).append(finding.describe())
        cases = []
        for node, verdict in acceptance.nodes.items():
            errors = [f"Untested: {acceptance.reasons[node]}"] if verdict == "untested" else []
            cases.append(_case("node", node, by_node[node] if verdict == "fail" else [], errors))
        for switch in acceptance.switches:
            if switch.verdict == "fail":
                own = [item.describe() for item in self._faults if item.switch == switch.name]
                cases.append(_case("switch", switch.name, own or ["Its uplink is slow."], []))
            elif switch.verdict == "pass":
                cases.append(Case("switch", switch.name, "pass"))
        without_node = [item.describe() for item in self._faults if not item.nodes]
        failures = [self._conclusion(), *without_node] if self._faults else []
        cases.append(_case("cluster", "verdict", failures, acceptance.obstacles))
        return Suite("llmb-run accept", cases, "\n".join(acceptance.not_judged))

    def _conclusion(self) -> str:
        """Return the verdict and its main reason."""
        acceptance, faults = self._acceptance, self._faults
        if acceptance.verdict == "fail":
            parts = Counter(finding.part for finding in faults)
            listed = ", ".join(f"{count} {part}" for part, count in parts.items())
            return f"FAIL: {len(faults)} {'fault' if len(faults) == 1 else 'faults'} ({listed})"
        if acceptance.verdict == "inconclusive":
            return "INCONCLUSIVE: no fault was found, but some parts could not be judged"
        if any(
            check.reference is None and CRITERIA[check.check].needs_reference
            for check in acceptance.checks
        ):
            return "PASS, against peers only: a cluster that is slow throughout would pass too"
        return "PASS: every node meets the criteria"

    def _title_of(self, check: JudgedCheck) -> str:
        """Return a check's title, with the device type if several types were judged separately."""
        title = CRITERIA[check.check].title
        is_ambiguous = sum(other.check == check.check for other in self._acceptance.checks) > 1
        return f"{title} ({check.device})" if is_ambiguous else title

    def _check_table(self) -> Table:
        header = ["CHECK", "UNIT", "PARTS", "TYPICAL", "LOWEST", "PEERS' LIMIT"]
        rows = [
            [
                self._title_of(check),
                check.unit,
                f"{check.count:,}",
                *map(number, (check.typical, check.lowest, peer_limit(check))),
                number(check.reference.floor if check.reference else None),
            ]
            for check in self._acceptance.checks
        ]
        return Table("Criteria", [*header, "REFERENCE'S LIMIT"], rows, is_main=True)


def _subject_of(finding: Finding) -> str:
    """Name the faulty part, such as `link n3` or `switch s2`."""
    return f"{finding.part} {finding.switch or some_nodes(finding.nodes)}".strip()


def _values_of(finding: Finding) -> str:
    """Return text such as `19.7 GB/s against 24.5`, or nothing if no value was measured."""
    if finding.measured is None:
        return ""
    text = f"{number(finding.measured)} {finding.unit or ''}".strip()
    return text if finding.expected is None else f"{text} against {number(finding.expected)}"


def _case(kind: str, name: str, failures: Sequence[str], errors: Sequence[str]) -> Case:
    if failures:
        return Case(kind, name, "fail", " ".join(failures))
    return Case(kind, name, "inconclusive" if errors else "pass", " ".join(errors))


def _listed(heading: str, lines: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(
        100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
    return "\n".join([heading, *(wrapper.fill(line) for line in lines if line)])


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


def _page_values(acceptance: Acceptance) -> dict[str, object]:
    values: _Values = {}
    for item in acceptance.measurements:
        by_node = values.setdefault(item.name, {})
        by_node.setdefault(str(item.labels.get("node")), []).append(item.value)
    columns = [name for name in _COLUMNS if name in values]
    return {
        "a": acceptance,
        "failed_nodes": set(acceptance.nodes_with("fail")),
        "columns": [(_COLUMNS[name], CRITERIA[name].unit) for name in columns],
        "rows": _rows(acceptance, columns, values),
        "tiers": _tiers(acceptance),
        "has_named_cells": len(acceptance.nodes) <= _MAX_NAMED_CELLS,
        "histograms": [_histogram(check, acceptance, values) for check in acceptance.checks],
        "peer_limit": peer_limit,
        "some_nodes": some_nodes,
    }


def peer_limit(check: JudgedCheck) -> float | None:
    """Return the lowest value that passes the comparison with peers, or None if there are none."""
    return None if check.tolerance is None else check.typical * (1 - check.tolerance)


def _floor(check: JudgedCheck) -> float:
    return max(peer_limit(check) or 0, check.reference.floor if check.reference else 0)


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
