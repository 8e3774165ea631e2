"""A report as Markdown."""

import re
from collections.abc import Sequence

from llmb_run.render import tables
from llmb_run.report.model import Report, Verdict


def as_markdown(report: Report, verdicts: Sequence[Verdict]) -> str:
    """The notes, and then each table under its title."""
    sections = {}
    if verdicts:
        sections["Against the baseline"] = tables.verdict_table(verdicts)
    sections |= tables.main_tables(report)
    sections |= tables.further_tables(report)

    lines = ["# Benchmark report", ""]
    for note in tables.all_notes(report, verdicts):
        lines.append(f"- {_escaped(note)}")
    for title, table in sections.items():
        lines += ["", f"## {title}", "", _row(table.header), _row(["---"] * len(table.header))]
        lines += [_row([_escaped(cell) for cell in row]) for row in table.rows]
    return "\n".join(lines) + "\n"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
