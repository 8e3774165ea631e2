"""Tables and numbers as plain text. This module imports little, since a dry run uses it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmb_run.render.document import Document

# Pads a cell to a width. The terminal's also adds colour.
Pad = Callable[[str, int], str]


def as_text(document: "Document", pad: Pad = str.ljust) -> str:
    """Return the tables and paragraphs with blank lines between them, and then the notes."""
    parts = []
    for block in document.blocks():
        if isinstance(block, str):
            parts.append(block)
        else:
            title = "" if block.is_main else f"{on_one_line(block.title)}:"
            lines = [title, columns(block.header, block.rows, pad=pad), block.caption]
            parts.append("\n".join(filter(None, lines)))
    parts.append("\n".join(filter(None, [document.legend, *document.notes()])))
    return "\n".join(f"{part}\n" for part in parts if part)


def columns(
    header: Sequence[str], rows: Sequence[Sequence[str]], indent: str = "", pad: Pad = str.ljust
) -> str:
    """Lay out a table as plain columns, which awk can read and no terminal width cuts short."""
    lines = [[on_one_line(text) for text in row] for row in (header, *rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(indent + "  ".join(map(pad, line, widths)).rstrip() for line in lines)


def on_one_line(text: str) -> str:
    """Escape line breaks and control codes, so that a terminal shows them as text."""
    return text if text.isprintable() else repr(text)[1:-1]


def formatted(value: float | None, style: str, unit: str = "") -> str:
    """Format a value, or return a dash if it is missing."""
    return "-" if value is None else format(value, style) + unit


def number(value: float | None) -> str:
    """Format a value with about four digits."""
    return formatted(value, ",.0f" if value and abs(value) >= 1000 else ".4g")


def percent(share: float | None) -> str:
    return formatted(share, ".1%")
