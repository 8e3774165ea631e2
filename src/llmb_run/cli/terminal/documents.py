"""Printing a document, or writing it to the file that the user named."""

from collections.abc import Sequence
from pathlib import Path

from llmb_run.cli.terminal.output import coloured, print_err
from llmb_run.contract.files import write_output_file
from llmb_run.contract.paths import output_path
from llmb_run.render.document import Document
from llmb_run.render.formats import Format, format_of, render
from llmb_run.render.text import as_text


def chosen_output(
    path: Path | None, form: Format | None, as_json: bool, file_formats: Sequence[Format]
) -> tuple[Path | None, Format]:
    """Check --output, --format and --json, and return the file (if any) and the format."""
    path = output_path(path) if path else None
    if as_json:
        form = "json"
    elif form is None and path:
        form = format_of(path, [*file_formats, "table"], ", or give --format")
    return path, form or "table"


def show(document: Document, form: Format, path: Path | None = None) -> None:
    """Write a document to a file if one is named, and otherwise to stdout."""
    if path is None:
        text = as_text(document, coloured) if form == "table" else render(document, form)
        print(text, end="", flush=True)
    else:
        write_output_file(output_path(path), render(document, form))
        print_err(f"Wrote {path}")
