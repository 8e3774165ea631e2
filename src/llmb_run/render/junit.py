"""The JUnit XML writer, for CI services."""

import re
from xml.etree import ElementTree

from llmb_run.render.document import Document

# An inconclusive case is an error, not a skip, because it must also fail the CI job.
_TAGS = {"fail": "failure", "inconclusive": "error"}
_NOT_ALLOWED_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def as_junit(document: Document) -> str:
    suite = document.suite()
    outcomes = [case.outcome for case in suite.cases]
    root = ElementTree.Element(
        "testsuite",
        name=suite.name,
        tests=str(len(outcomes)),
        failures=str(outcomes.count("fail")),
        errors=str(outcomes.count("inconclusive")),
    )
    for case in suite.cases:
        element = ElementTree.SubElement(root, "testcase", classname=case.kind, name=case.name)
        if case.outcome != "pass":
            ElementTree.SubElement(element, _TAGS[case.outcome], message=case.message)
        if case.output is not None:
            ElementTree.SubElement(element, "system-out").text = case.output
    if suite.output is not None:
        ElementTree.SubElement(root, "system-out").text = suite.output
    ElementTree.indent(root)
    text = f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
    return _NOT_ALLOWED_IN_XML.sub("\ufffd", text)
