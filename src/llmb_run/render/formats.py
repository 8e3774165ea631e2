"""The output formats, with their file endings and their writers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from llmb_run.contract.paths import format_by_ending
from llmb_run.render.document import Document
from llmb_run.render.json_text import json_pieces
from llmb_run.render.junit import as_junit
from llmb_run.render.markdown import as_markdown
from llmb_run.render.page import as_html
from llmb_run.render.spreadsheet import as_csv
from llmb_run.render.text import as_text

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
# Prometheus gets the latest results, not a document, so it has no writer here.
_WRITERS = {
    "table": as_text,
    "json": lambda document: "".join(json_pieces(document.data(), document.json_layout)),
    "csv": as_csv,
    "markdown": as_markdown,
    "html": as_html,
    "junit": as_junit,
}


def format_of(path: Path, formats: Sequence[Format], advice: str = "") -> Format:
    """Return which of the formats a file's ending asks for. Raise UserError if it is none."""
    by_ending = {ending: form for form in formats for ending in _ENDINGS[form]}
    return format_by_ending(path, by_ending, advice)


def render(document: Document, form: Format) -> str:
    """Return the document as the text of a file."""
    return _WRITERS[form](document)
