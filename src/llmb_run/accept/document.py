"""The output of `llmb-run accept`: its text, JSON, JUnit and page."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from llmb_run.accept.model import Acceptance, JudgedCheck
from llmb_run.accept.page import page_values, peer_limit
from llmb_run.contract.records.measurement import Finding
from llmb_run.render.document import Case, Document, Headline, Suite, Table
from llmb_run.render.figures import number
from llmb_run.render.formats import Format
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.hostlist import some_nodes

FILE_FORMATS: tuple[Format, ...] = ("html", "json")
_MAX_INDENTED_MEASUREMENTS = 5000
_MAX_PRINTED_FINDINGS = 50


class AcceptanceDocument(Document):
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
        return page_values(self._acceptance) | helpers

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
