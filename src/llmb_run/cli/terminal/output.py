"""Printing. Results go to stdout; warnings, errors and progress go to stderr."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import typer

from llmb_run.contract.files import to_json, write_output_file
from llmb_run.contract.paths import output_path
from llmb_run.contract.secrets.forms import without_secret_forms

_COLOURS = {
    **dict.fromkeys(("COMPLETED", "PASS", "ok"), "green"),
    **dict.fromkeys(("FAILED", "FAIL", "fail", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"), "red"),
    **dict.fromkeys(("CANCELLED", "INCONCLUSIVE", "PURGED", "UNKNOWN", "warn"), "yellow"),
}
# Indenting is done in Python, and would take seconds for thousands of jobs.
_MAX_INDENTED_ITEMS = 200
_warned: set[str] = set()


def print_out(text: str = "") -> None:
    """Print a result."""
    print(text, flush=True)


def print_err(text: str) -> None:
    """Print progress or a remark."""
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """Print a warning, unless the same one has been printed already."""
    if text not in _warned:
        _warned.add(text)
        print_err(f"WARNING: {without_secret_forms(text)}")


def error(text: str) -> None:
    """Print an error."""
    print_err(f"ERROR: {text}")


def write_output(text: str, path: Path | None) -> None:
    """Write to a file if one is named, else to stdout."""
    if path is None:
        print(text, end="", flush=True)
        return
    path = output_path(path)
    write_output_file(path, text)
    print_err(f"Wrote {path}")


def print_json(value: object) -> None:
    """Print values or dataclasses as JSON."""
    if not isinstance(value, list) or not value:
        print_out(to_json(value, indent=2))
    elif len(value) > _MAX_INDENTED_ITEMS:
        _print_list((to_json(item) for item in value), "[", ", ", "]")
    else:
        indented = (to_json(item, indent=2).replace("\n", "\n  ") for item in value)
        _print_list(indented, "[\n  ", ",\n  ", "\n]")


def _print_list(items: Iterator[str], opening: str, separator: str, closing: str) -> None:
    """An item at a time: the text of hundreds of large jobs takes gigabytes to build at once."""
    sys.stdout.write(opening + next(items))
    for item in items:
        sys.stdout.write(separator + item)
    print_out(closing)


def coloured(text: str, width: int) -> str:
    """Pad a cell, and on a terminal colour it if it is a state or a verdict."""
    padded = text.ljust(width)
    if text in _COLOURS and sys.stdout.isatty():
        return typer.style(padded, fg=_COLOURS[text])
    return padded


def _on_one_line(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def table(header: Sequence[str], rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Plain columns, which no terminal width cuts short and which awk can read."""
    lines = [header, *([_on_one_line(text) for text in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(indent + "  ".join(map(coloured, line, widths)).rstrip() for line in lines)
