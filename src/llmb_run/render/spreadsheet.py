"""The CSV writer."""

import csv
import io
import re

from llmb_run.render.document import Cell, Document


def as_csv(document: Document) -> str:
    sheet = document.sheet()
    used_columns = (column for row in sheet.rows for column in row)
    columns = list(dict.fromkeys([*sheet.fixed_columns, *used_columns]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escaped, columns))
    writer.writerows(map(_escaped, map(row.get, columns)) for row in sheet.rows)
    return text.getvalue()


def _escaped(cell: Cell) -> Cell:
    """Quote a cell that starts like a formula, so that a spreadsheet does not run it."""
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell):
        return f"'{cell}"
    return cell
