"""The output of `llmb-run accept`: its text, JSON and JUnit, and the page to print and sign."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from llmb_run.accept.model import Acceptance, JudgedCheck
from llmb_run.accept.output.page import page_values
from llmb_run.accept.output.witnesses import witness_table
from llmb_run.accept.rules.links.ports import UPLINK_BANDWIDTH
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.render.document import Case, Headline, HtmlDocument, JunitDocument, Suite, Table
from llmb_run.render.formats import Format
from llmb_run.render.text import number
from llmb_run.report.faults import AcceptFinding
from llmb_run.topology.hostlist import some_nodes

FILE_FORMATS: tuple[Format, ...] = ("html", "json")
_MAX_INDENTED_MEASUREMENTS = 5000
_MAX_PRINTED_FINDINGS = 50
_PLURALS = {"switch": "switches", "storage": "storage"}


class AcceptanceDocument(HtmlDocument, JunitDocument):
    template = "accept/output/acceptance.html.j2"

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
        blocks: list[Table | str] = list(
            map(finding_text, acceptance.findings[:_MAX_PRINTED_FINDINGS])
        )
        if (more := len(acceptance.findings) - _MAX_PRINTED_FINDINGS) > 0:
            blocks.append(f"The report has {more} more findings.")
        if acceptance.obstacles:
            blocks.append(_listed("This prevents a pass:", acceptance.obstacles))
        if acceptance.checks:
            blocks.append(self._check_table())
        if acceptance.witnesses:
            blocks.append(witness_table(acceptance.witnesses))
        blocks += acceptance.rails
        if acceptance.storage:
            blocks.append(_listed("Storage:", acceptance.storage))
        if remarks := acceptance.not_judged[len(acceptance.obstacles) :]:
            blocks.append(_listed("Not judged:", remarks))
        if acceptance.narrowed and acceptance.verdict != "pass":
            blocks.append(_listed("The claim is narrower than usual:", self._narrowings()))
        if commands := [line for line in (acceptance.exclude, *acceptance.drain) if line]:
            heading = "To keep jobs off the failed nodes, and to take them out of service:"
            blocks.append("\n  ".join([heading, *commands]))
        if acceptance.level == "smoke":
            blocks.append(f"Good nodes: {acceptance.good_nodes or 'none'}")
        headline = self.headline()
        return [*blocks, f"{headline.text}. {headline.detail}"]

    def template_values(self) -> dict[str, object]:
        helpers = {
            "subject_of": _subject_of,
            "values_of": _values_of,
            "kind_of": _kind_and_check,
            "title_of": self._title_of,
            "witness_table": witness_table,
        }
        return page_values(self._acceptance) | helpers | {"narrowings": self._narrowings()}

    def suite(self) -> Suite:
        """Return a case for each node and each uplink, and one for the whole cluster."""
        acceptance = self._acceptance
        by_node: dict[str, list[str]] = {}
        for finding in self._faults:
            text = finding.with_command()
            for node in finding.nodes:
                by_node.setdefault(node, []).append(text)
        cases = []
        for node, verdict in acceptance.nodes.items():
            reason = acceptance.reasons.get(node, "")
            failures = by_node.get(node, [f"{node}: {reason}."]) if verdict == "fail" else []
            cases.append(
                _case(
                    "node", node, failures, [f"Untested: {reason}"] if verdict == "untested" else []
                )
            )
        for switch in acceptance.switches:
            if switch.verdict == "fail":
                own = [item.with_command() for item in self._faults if item.switch == switch.name]
                cases.append(_case("switch", switch.name, own or ["Its uplink is slow."], []))
            elif switch.verdict == "pass":
                cases.append(Case("switch", switch.name, "pass"))
        others = [item.with_command() for item in self._faults if len(item.nodes) in (0, 2)]
        failures = [self._conclusion(), *others] if self._faults else []
        cases.append(_case("cluster", "verdict", failures, acceptance.obstacles))
        warnings = [item.with_command() for item in acceptance.findings if item.severity == "warn"]
        lines = [self._conclusion(), *self._narrowings(), *warnings, *acceptance.not_judged]
        return Suite("llmb-run accept", cases, "\n".join(lines))

    def _narrowings(self) -> list[str]:
        return [f"{text[0].upper()}{text[1:]}." for text in self._acceptance.narrowed.values()]

    def _conclusion(self) -> str:
        """Return the verdict and its main reason."""
        acceptance, faults = self._acceptance, self._faults
        if acceptance.verdict == "fail":
            places = dict.fromkeys((finding.part, _subject_of(finding)) for finding in faults)
            listed = ", ".join(
                f"{count} {part if count == 1 else _PLURALS.get(part, f'{part}s')}"
                for part, count in Counter(part for part, _ in places).items()
            )
            return f"FAIL: {len(faults)} {'fault' if len(faults) == 1 else 'faults'} ({listed})"
        if acceptance.verdict == "inconclusive":
            return "INCONCLUSIVE: no fault was found, but some parts could not be judged"
        if acceptance.narrowed.keys() == {"peers_only"}:
            return "PASS, against peers only: a cluster that is slow throughout would pass too"
        if acceptance.narrowed:
            return f"PASS, with a narrower claim: {'; '.join(acceptance.narrowed.values())}"
        return "PASS: every node meets the criteria"

    def _title_of(self, check: JudgedCheck) -> str:
        """Return a check's title, with what sets it apart if it was judged more than once."""
        same = [other for other in self._acceptance.checks if other.check == check.check]
        details = [check.device] if any(other.device != check.device for other in same) else []
        if "path" in check.labels:
            details.insert(0, str(check.labels["path"]))
        if details:
            return f"{check.title} ({', '.join(details)})"
        if len(same) > 1 and "ranks" in check.labels:
            return f"{check.title} ({check.labels['ranks']} ranks)"
        return check.title if check is same[0] else f"{check.title} (burn-in)"

    def _check_table(self) -> Table:
        header = ["CHECK", "UNIT", "PARTS", "TYPICAL", "WORST", "PEERS' LIMIT", "REFERENCE'S LIMIT"]
        rows = [
            [
                self._title_of(check),
                check.unit,
                f"{check.count:,}",
                *map(
                    number, (check.typical, check.lowest, check.peer_limit, check.reference_limit)
                ),
            ]
            for check in self._acceptance.checks
        ]
        return Table("Criteria", header, rows, is_main=True)


def finding_text(finding: AcceptFinding) -> str:
    details = ", ".join(filter(None, [_kind_and_check(finding), _values_of(finding)]))
    title = f"{finding.severity.upper()}  {_subject_of(finding)}  ({details})"
    seen = [f"Job {finding.job_id}" if finding.job_id else "", finding.time or ""]
    seen += [f"{name} {value}" for name, value in finding.hardware.items()]
    text = _listed(title, [finding.message, finding.action or "", ", ".join(filter(None, seen))])
    commands = {"To reproduce": finding.reproduce, "To confirm": finding.confirm}
    return "\n  ".join([text, *(f"{name}: {line}" for name, line in commands.items() if line)])


def _kind_and_check(finding: AcceptFinding) -> str:
    kind = finding.kind.replace("_", " ")
    return kind if finding.check == finding.kind else f"{kind}, {finding.check}"


def _subject_of(finding: AcceptFinding) -> str:
    """Name the faulty part, such as `link n3` or `switch s2`."""
    return f"{finding.part} {finding.switch or some_nodes(finding.nodes)}".strip()


def _values_of(finding: AcceptFinding) -> str:
    """Return text such as `19.7 GB/s against a limit of 22`, if a value was measured."""
    if finding.measured is None:
        return ""
    text = f"{number(finding.measured)} {finding.unit or ''}".strip()
    if finding.limit is not None:
        text += f" against a limit of {number(finding.limit)}"
        if finding.check in (PAIR_BANDWIDTH, UPLINK_BANDWIDTH):  # ports are sold in bits
            text += f", or {number(8 * finding.measured)} Gb/s against {number(8 * finding.limit)}"
        return text
    return text if finding.expected is None else f"{text} against {number(finding.expected)}"


def _case(kind: str, name: str, failures: Sequence[str], errors: Sequence[str]) -> Case:
    if failures:
        return Case(kind, name, "fail", "\n".join(failures))
    return Case(kind, name, "inconclusive" if errors else "pass", " ".join(errors))


def _listed(heading: str, lines: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(
        100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
    return "\n".join([heading, *(wrapper.fill(line) for line in lines if line)])
