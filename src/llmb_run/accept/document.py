"""An acceptance as sentences and rows, which the terminal, the page and JUnit then lay out."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from llmb_run.accept.model import Acceptance, JudgedCheck
from llmb_run.contract.files import to_json
from llmb_run.contract.records.measurement import Finding
from llmb_run.render.junit import xml_text
from llmb_run.render.tables import Table, number
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.hostlist import some_nodes

# Indenting is done in Python, and would take seconds for thousands of nodes.
_MAX_INDENTED_MEASUREMENTS = 5000


def headline(acceptance: Acceptance) -> str:
    """The verdict and its main reason."""
    faults = [finding for finding in acceptance.findings if finding.severity == "fail"]
    if acceptance.verdict == "fail":
        parts = Counter(finding.part for finding in faults)
        listed = ", ".join(f"{count} {part}" for part, count in parts.items())
        return f"FAIL: {len(faults)} {'fault' if len(faults) == 1 else 'faults'} ({listed})"
    if acceptance.verdict == "inconclusive":
        return "INCONCLUSIVE: no fault was found, but not all could be judged"
    if any(
        check.reference is None and CRITERIA[check.check].needs_reference
        for check in acceptance.checks
    ):
        return "PASS, against peers only: a cluster that is slow throughout would pass too"
    return "PASS: every node meets the criteria"


def node_counts(acceptance: Acceptance) -> str:
    counts = Counter(acceptance.nodes.values())
    return (
        f"{len(acceptance.nodes):,} node(s): {counts['pass']:,} pass, {counts['fail']:,} fail, "
        f"{counts['untested']:,} untested"
    )


def subject_of(finding: Finding) -> str:
    """What is to blame, such as `link n3` or `switch s2`."""
    return f"{finding.part} {finding.switch or some_nodes(finding.nodes)}".strip()


def figures_of(finding: Finding) -> str:
    """Such as `19.7 GB/s against 24.5`. Empty if the finding has none."""
    if finding.measured is None:
        return ""
    text = f"{number(finding.measured)} {finding.unit or ''}".strip()
    return text if finding.expected is None else f"{text} against {number(finding.expected)}"


def title_of_check(check: JudgedCheck, checks: Sequence[JudgedCheck]) -> str:
    """With the kind of device, if several kinds were judged apart."""
    title = CRITERIA[check.check].title
    is_ambiguous = sum(other.check == check.check for other in checks) > 1
    return f"{title} ({check.device})" if is_ambiguous else title


def check_table(acceptance: Acceptance) -> Table:
    """A row for each speed, with the limits that it was held to."""
    rows = []
    for check in acceptance.checks:
        by_peers = None if check.tolerance is None else check.typical * (1 - check.tolerance)
        rows.append(
            [
                title_of_check(check, acceptance.checks),
                check.unit,
                f"{check.count:,}",
                number(check.typical),
                number(check.lowest),
                number(by_peers),
                number(check.reference.floor if check.reference else None),
            ]
        )
    header = ["CHECK", "UNIT", "PARTS", "TYPICAL", "LOWEST", "PEERS' LIMIT", "REFERENCE'S LIMIT"]
    return Table(header, rows)


def as_json(acceptance: Acceptance) -> str:
    is_small = len(acceptance.measurements) <= _MAX_INDENTED_MEASUREMENTS
    return to_json(acceptance, indent=2 if is_small else None) + "\n"


def as_junit(acceptance: Acceptance) -> str:
    """A case for each node and each uplink, and one for the cluster as a whole."""
    faults = [finding for finding in acceptance.findings if finding.severity == "fail"]
    suite = ElementTree.Element("testsuite", name="llmb-run accept")

    def add(kind: str, name: str, failures: Sequence[str], errors: Sequence[str]) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=kind, name=name)
        if failures or errors:
            tag = "failure" if failures else "error"
            ElementTree.SubElement(case, tag, message=" ".join(failures or errors))

    by_node: dict[str, list[str]] = {}
    for finding in faults:
        for node in finding.nodes:
            by_node.setdefault(node, []).append(finding.describe())
    for node, verdict in acceptance.nodes.items():
        errors = [f"Untested: {acceptance.reasons[node]}"] if verdict == "untested" else []
        add("node", node, by_node[node] if verdict == "fail" else [], errors)
    for switch in acceptance.switches:
        if switch.verdict in ("pass", "fail"):
            own = [finding.describe() for finding in faults if finding.switch == switch.name]
            failures = own or ["Its uplink is slow."]
            add("switch", switch.name, failures if switch.verdict == "fail" else [], [])
    failures = [headline(acceptance), *(item.describe() for item in faults if not item.nodes)]
    add("cluster", "verdict", failures if faults else [], acceptance.obstacles)
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("errors", str(len(suite.findall("*/error"))))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(acceptance.not_judged)
    return xml_text(suite)
