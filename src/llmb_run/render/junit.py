"""Verdicts as JUnit XML, for a CI service."""

import re
from xml.etree import ElementTree

from llmb_run.render import tables
from llmb_run.report.model import Comparison

# An inconclusive verdict is an error, not a skip, since it too fails the gate.
_TAGS = {"fail": "failure", "inconclusive": "error"}
_NOT_ALLOWED_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def as_junit(comparison: Comparison) -> str:
    """One test case for each verdict."""
    verdicts = comparison.verdicts
    outcomes = [verdict.verdict for verdict in verdicts]
    suite = ElementTree.Element(
        "testsuite",
        failures=str(outcomes.count("fail")),
        errors=str(outcomes.count("inconclusive")),
        name="llmb-run",
        tests=str(len(verdicts)),
    )
    for verdict, row in zip(verdicts, tables.verdict_table(verdicts).rows, strict=True):
        case = ElementTree.SubElement(
            suite, "testcase", classname=verdict.workload, name=verdict.label
        )
        if verdict.verdict in _TAGS:
            ElementTree.SubElement(case, _TAGS[verdict.verdict], message=str(verdict.reason))
        figures = "  ".join(row[1:-1])  # without the label and the reason
        output = ElementTree.SubElement(case, "system-out")
        output.text = "\n".join([figures, *tables.case_notes(verdict)])
    if notes := tables.gate_notes(comparison):
        ElementTree.SubElement(suite, "system-out").text = "\n".join(notes)
    return xml_text(suite)


def xml_text(suite: ElementTree.Element) -> str:
    """A whole document, without the characters that no XML may hold."""
    ElementTree.indent(suite)
    text = f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(suite, "unicode")}\n'
    return _NOT_ALLOWED_IN_XML.sub("\ufffd", text)
