"""The writers, on a document that belongs to no feature, and the advice to exclude nodes."""

import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from llmb_run.contract.errors import UserError
from llmb_run.render.document import (
    Case,
    CsvDocument,
    FactSheet,
    Headline,
    JunitDocument,
    Sheet,
    StandardPage,
    Suite,
    Table,
)
from llmb_run.render.formats import format_of, render
from support.recipes import recorded_run

HOSTILE = "=<b>|\x07"


class Sample(StandardPage, CsvDocument, JunitDocument):
    title = "Sample"
    legend = "x is a failure."

    def data(self):
        return [{"speed": float("nan")}, {"speed": 2}]

    def blocks(self):
        main = Table("Nodes", ["NODE", "STATE"], [["n1", "FAIL"]], "A caption.", is_main=True)
        return [main, Table("Others", ["NAME"], [[HOSTILE]]), "A paragraph."]

    def notes(self):
        return ["A note."]

    def headline(self):
        return Headline("fail", "One node failed", HOSTILE)

    def summary(self):
        return "One node."

    def sections(self):
        return [*self.blocks()[:2], FactSheet("System", [("", {"driver": "580"})])]

    def sheet(self):
        return Sheet(["node", "unused"], [{"extra": -1, "node": HOSTILE}])

    def suite(self):
        outcomes = ("pass", "fail", "inconclusive")
        return Suite("sample", [Case("node", name, name, HOSTILE) for name in outcomes], None)


def test_text():
    assert render(Sample(), "table") == (
        "NODE  STATE\nn1    FAIL\nA caption.\n\nOthers:\nNAME\n=<b>|\\x07\n\nA paragraph.\n\n"
        "x is a failure.\nA note.\n"
    )


def test_markdown():
    text = render(Sample(), "markdown")
    assert text.startswith("# Sample\n\n- A note.\n\n## Nodes\n\n| NODE | STATE |\n| --- | --- |\n")
    assert r"| =\<b\>\|" in text and text.endswith("\n\nA paragraph.\n")


def test_csv_has_the_fixed_columns_first_and_no_formula():
    rows = list(csv.reader(io.StringIO(render(Sample(), "csv"))))
    assert rows == [["node", "unused", "extra"], [f"'{HOSTILE}", "", "-1"]]


def test_json_is_strict():
    assert render(Sample(), "json") == json.dumps([{"speed": None}, {"speed": 2}], indent=2) + "\n"


def test_junit_counts_an_inconclusive_case_as_an_error():
    suite = ElementTree.fromstring(render(Sample(), "junit"))
    assert suite.attrib == {"name": "sample", "tests": "3", "failures": "1", "errors": "1"}
    assert [[child.tag for child in case] for case in suite] == [[], ["failure"], ["error"]]
    assert suite.find("*/failure").get("message") == "=<b>|\ufffd"


def test_a_page_has_every_part_and_escapes_it():
    page = render(Sample(), "html")
    parts = ["One node.", 'class="fail"', "One node failed", "A note.", "<h2>Nodes", "A caption."]
    places = [page.index(part) for part in [*parts, "<h2>Others", "<dd>580", "x is a failure."]]
    assert places == sorted(places)
    assert "<b>" not in page and page.count("=&lt;b&gt;") == 2


def test_an_ending_chooses_only_among_the_formats_on_offer():
    assert format_of(Path("a.HTM"), ["json", "html"]) == "html"
    with pytest.raises(UserError, match=r"\.json, \.html, \.htm"):
        format_of(Path("a.csv"), ["json", "html"])


@pytest.mark.parametrize(
    ("scheduler", "advice"), [("slurm", "--exclude node1"), ("local", "node1")]
)
def test_exclude_is_advised_only_if_the_scheduler_has_it(install, scheduler, advice):
    site = install()
    recorded_run(site, 60_000, scheduler=scheduler)
    site.call("report -o base.json")
    recorded_run(site, 60_000, speeds=[1] * 7 + [0.5], scheduler=scheduler)
    assert f"\nSlow nodes: {advice}\n" in site.call("report").out
    assert f"\nSlow nodes: {advice}\n" in site.call("compare --baseline base.json", code=3).out
