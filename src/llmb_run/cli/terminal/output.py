"""Printing. Results go to stdout; warnings, errors and progress go to stderr."""

import sys
from collections.abc import Sequence

import typer

from llmb_run.contract.secrets.forms import without_secret_forms
from llmb_run.render.json_text import json_pieces
from llmb_run.render.text import columns

_COLOURS = {
    **dict.fromkeys(("COMPLETED", "PASS", "ok"), "green"),
    **dict.fromkeys(("FAILED", "FAIL", "fail", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"), "red"),
    **dict.fromkeys(("CANCELLED", "INCONCLUSIVE", "PURGED", "UNKNOWN", "warn"), "yellow"),
}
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


def print_json(value: object) -> None:
    """Print values or dataclasses as JSON."""
    sys.stdout.writelines(json_pieces(value))
    sys.stdout.flush()


def coloured(text: str, width: int) -> str:
    """Pad a cell. On a terminal, also colour it if it is a state or a verdict."""
    padded = text.ljust(width)
    if text in _COLOURS and sys.stdout.isatty():
        return typer.style(padded, fg=_COLOURS[text])
    return padded


def table(header: Sequence[str], rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Lay out a table for the terminal."""
    return columns(header, rows, indent, coloured)
