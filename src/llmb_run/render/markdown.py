"""The Markdown writer."""

import re
from collections.abc import Sequence

from llmb_run.render.document import Document


def as_markdown(document: Document) -> str:
    """Return the notes as a list, and then each table under its title."""
    lines = [f"# {document.title}", "", *(f"- {_escaped(note)}" for note in document.notes())]
    for block in document.blocks():
        if isinstance(block, str):
            lines += ["", _escaped(block)]
        else:
            header = block.header
            lines += ["", f"## {block.title}", "", _row(header), _row(["---"] * len(header))]
            lines += [_row([_escaped(cell) for cell in row]) for row in block.rows]
    return "\n".join(lines) + "\n"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
