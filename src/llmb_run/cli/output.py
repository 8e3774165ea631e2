"""Printing. Results go to stdout; warnings, errors and progress go to stderr."""

import sys
from collections.abc import Sequence

import typer

from llmb_run.contract.files import to_json

_COLOURS = {
    **dict.fromkeys(("COMPLETED", "PASS", "ok"), "green"),
    **dict.fromkeys(("FAILED", "FAIL", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"), "red"),
    **dict.fromkeys(("CANCELLED", "INCONCLUSIVE", "PURGED", "UNKNOWN", "warn"), "yellow"),
}
_warned: set[str] = set()


def say(text: str = "") -> None:
    print(text, flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        note(f"WARNING: {text}")


def error(text: str) -> None:
    note(f"ERROR: {text}")


def say_json(value: object) -> None:
    # Indenting is done in Python, and would take seconds for thousands of jobs.
    say(to_json(value, indent=None if isinstance(value, list) and len(value) > 200 else 2))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Plain columns, which no terminal width cuts short and which awk can read."""
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    colours = _COLOURS if sys.stdout.isatty() else {}

    def cell(text: str, width: int) -> str:
        padded = text.ljust(width)
        return typer.style(padded, fg=colours[text]) if text in colours else padded

    return "\n".join(indent + "  ".join(map(cell, line, widths)).rstrip() for line in lines)
