"""The rows of a CSV or TSV file, as spreadsheets save it."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from llmb_run.contract.dataset.columns import KNOWN_COLUMNS, column_name
from llmb_run.contract.dataset.rows import MAX_ROW, BadRow, Row
from llmb_run.contract.errors import UserError

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class _Header:
    """A line, split at one of the delimiters."""

    line: int
    delimiter: str
    cells: list[str]

    @property
    def known(self) -> int:
        return sum(column_name(cell).strip('"') in KNOWN_COLUMNS for cell in self.cells)

    @property
    def has_spaces(self) -> bool:
        """Whether it was typed with a space after each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def table_rows(path: Path, opening: str, file: TextIO) -> Iterator[Row]:
    """Yield a file's rows, with text values. `opening` is the text already read from it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    first_lines = list(io.StringIO(opening + file.readline(MAX_ROW)))
    header = _find_header(first_lines[: _LINES_ABOVE_HEADER + 1])
    if header is None:
        return
    reader = csv.reader(
        itertools.chain(first_lines[header.line - 1 :], file),
        delimiter=header.delimiter,
        skipinitialspace=header.has_spaces,
        strict=True,
    )
    titles: list[str] = []
    while True:
        line = header.line + reader.line_num
        where = f"{path}:{line}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = _quoting_fault(error, line, header.line + reader.line_num - 1)
            if not titles:
                raise UserError(f"{where}: the header cannot be read: {fault}.") from None
            yield Row(where, fault)
            continue
        if not titles:
            titles = cells
            names = _names(where, titles)
        # Files that were joined repeat the header.
        elif any(map(str.strip, cells)) and [cells[0].lstrip("\ufeff"), *cells[1:]] != titles:
            yield Row(where, _fields(names, cells, header.delimiter))


def _find_header(lines: Sequence[str]) -> _Header | None:
    """Return the first non-empty line, or a later one with known columns if that is a title.

    csv.Sniffer cannot find the delimiter, since prose is full of commas.
    """
    candidates = []
    for number, line in enumerate(lines, 1):
        # Skip Excel's `sep=;` line, since the header shows the delimiter too.
        if line.strip(f'{_DELIMITERS} "\n') and not line.lower().lstrip('"').startswith("sep="):
            text = line.replace("\0", "")
            splits = [
                _Header(number, delimiter, next(csv.reader([text], delimiter=delimiter)))
                for delimiter in _DELIMITERS
            ]
            candidates.append(max(splits, key=lambda split: (split.known, len(split.cells))))
    if not candidates:
        return None
    first = candidates[0]
    best = max(candidates, key=lambda candidate: candidate.known)
    return best if not first.known and best.known > 1 else first


def _names(where: str, titles: Sequence[str]) -> list[str]:
    names = [title.strip() or f"column {number}" for number, title in enumerate(titles, 1)]
    for number, name in enumerate(names):
        if name in names[:number]:
            raise UserError(f"{where}: two columns are named `{name[:60]}`. Rename one.")
    return names


def _fields(names: Sequence[str], cells: Sequence[str], delimiter: str) -> dict[str, str] | BadRow:
    try:
        "".join(cells).encode()
    except UnicodeError:
        return BadRow('it is not UTF-8. Save the sheet as "CSV UTF-8"')
    if any(map(str.strip, cells[len(names) :])):
        return BadRow(
            f"it has {len(cells)} cells, but the header has {len(names)}. Put any cell that "
            f"contains {delimiter!r} in double quotes"
        )
    return dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _quoting_fault(error: csv.Error, first_line: int, last_line: int) -> BadRow:
    extent = f", which continues to line {last_line}," if last_line > first_line else ""
    return BadRow(
        f"the row{extent} is not valid CSV ({error}). Close each quoted cell, and double any "
        "quote inside one"
    )
