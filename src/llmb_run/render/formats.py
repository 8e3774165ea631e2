"""The output formats, with their file endings and their writers."""

import csv
import importlib.util
import io
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from xml.etree import ElementTree

from llmb_run.contract.errors import UserError
from llmb_run.contract.paths import format_by_ending
from llmb_run.render.document import Cell, Chart, CsvDocument, Document, HtmlDocument, JunitDocument
from llmb_run.render.json_text import json_pieces
from llmb_run.render.text import as_text, number

if TYPE_CHECKING:
    from jinja2 import Environment

Format = Literal["table", "json", "csv", "markdown", "html", "junit", "prometheus"]

# JUnit is asked for by a flag of its own.
_ENDINGS: dict[Format, tuple[str, ...]] = {
    "table": (".txt", ".log", ""),  # /dev/stdout has no ending
    "json": (".json",),
    "csv": (".csv",),
    "markdown": (".md",),
    "html": (".html", ".htm"),
    "prometheus": (".prom",),
}
# An inconclusive case is an error, not a skip, because it must also fail the CI job.
_TAGS = {"fail": "failure", "inconclusive": "error"}
_NOT_ALLOWED_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def format_of(path: Path, formats: Sequence[Format], advice: str = "") -> Format:
    """Return which of the formats a file's ending asks for. Raise UserError if it is none."""
    by_ending = {ending: form for form in formats for ending in _ENDINGS[form]}
    return format_by_ending(path, by_ending, advice)


def render(document: Document, form: Format) -> str:
    """Return the document as the text of a file."""
    # Prometheus gets the latest results, not a document, so it has no writer here.
    writers: dict[Format, Callable[..., str]] = {
        "table": as_text,
        "json": lambda document: "".join(json_pieces(document.data(), document.json_layout)),
        "csv": _as_csv,
        "markdown": _as_markdown,
        "html": _as_html,
        "junit": _as_junit,
    }
    return writers[form](document)


def _as_markdown(document: Document) -> str:
    """Return the notes as a list, and then each table under its title."""
    lines = [f"# {_markdown_text(document.title)}", ""]
    lines += [f"- {_markdown_text(note)}" for note in document.notes()]
    for block in document.blocks():
        if isinstance(block, str):
            lines += ["", _markdown_text(block)]
        else:
            lines += ["", f"## {_markdown_text(block.title)}", ""]
            lines += map(_markdown_row, [block.header, ["---"] * len(block.header), *block.rows])
    return "\n".join(lines) + "\n"


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_markdown_text, cells))} |"


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def _as_csv(document: CsvDocument) -> str:
    sheet = document.sheet()
    used_columns = (column for row in sheet.rows for column in row)
    columns = list(dict.fromkeys([*sheet.fixed_columns, *used_columns]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows(map(_csv_cell, map(row.get, columns)) for row in sheet.rows)
    return text.getvalue()


def _csv_cell(cell: Cell) -> Cell:
    """Quote a cell that starts like a formula, so that a spreadsheet does not run it."""
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell):
        return f"'{cell}"
    return cell


def _as_junit(document: JunitDocument) -> str:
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


def _as_html(document: HtmlDocument) -> str:
    """Return a page in one file, which needs no network and runs no script."""
    if document.needs_matplotlib and not importlib.util.find_spec("matplotlib"):
        raise UserError("The HTML report needs matplotlib. Install llmb-run's `report` extra.")
    template = _templates().get_template(document.template)
    return template.render(document=document, **document.template_values())


@cache
def _templates() -> "Environment":
    import jinja2  # slow to import

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"number": number, "svg": _svg}
    return environment


def _svg(chart: Chart) -> str | None:
    from llmb_run.render.charts import as_svg  # matplotlib is optional

    return as_svg(chart)
