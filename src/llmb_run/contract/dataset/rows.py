"""Streaming the rows of JSON, JSONL, CSV and TSV files, each with its location for messages."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from llmb_run.contract.dataset.columns import KNOWN_COLUMNS, column_name
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import MAX_DEPTH, TOO_DEEP, is_too_deep

# The maximum length of a row, in characters. A million tokens take about four million.
MAX_ROW = 16_000_000
_CHUNK_CHARACTERS = 1 << 16
# Concatenated files have a BOM wherever one of them began.
_BLANK = " \t\r\n\ufeff"
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20


class BadRow(Exception):
    """One row cannot be used. The message says why, and the row is skipped."""


@dataclass(frozen=True)
class Row:
    """One row of a data set, and where it is: a file and line, or a source and row number."""

    where: str
    # A BadRow if the row could not be parsed.
    value: Any

    def fields(self) -> dict[str, Any]:
        """Return the row's fields by name. Raise BadRow if it has none."""
        if isinstance(self.value, BadRow):
            raise self.value
        if isinstance(self.value, list):
            raise BadRow(f"it is not a JSON object, but a list of {len(self.value):,} item(s)")
        if not isinstance(self.value, dict):
            raise BadRow("it is not a JSON object")
        return self.value


def is_text(value: Any) -> bool:
    """Return whether a value is a number, or text that is not blank."""
    return isinstance(value, str | int | float) and bool(str(value).strip())


def text_field(fields: dict[str, Any], *names: str) -> str:
    """Return the text of the first of these fields that has any. Raise BadRow if none has."""
    for name in names:
        if is_text(fields.get(name)):
            return str(fields[name])
    raise BadRow(f"it has no text in {' or '.join(f'`{name}`' for name in names)}")


def numbered(source: str, values: Iterable[Any]) -> Iterator[Row]:
    """Yield the values as numbered rows, for a source that has no line numbers."""
    for number, value in enumerate(values, 1):
        where = f"{source}, row {number}"
        if isinstance(value, dict):
            texts = [field for field in value.values() if isinstance(field, str)]
            if sum(map(len, texts)) > MAX_ROW:
                raise too_long(where)
        yield Row(where, value)


def too_long(where: str) -> UserError:
    """Return the error for a row of more than MAX_ROW characters."""
    return UserError(
        f"{where}: the row is longer than {MAX_ROW:,} characters. Split it or remove it."
    )


def json_rows(path: Path, opening: str, file: TextIO) -> Iterator[Row]:
    """Yield the rows of a file. `opening` is the text that has already been read from it."""
    first_line = opening.lstrip(_BLANK).partition("\n")[0].strip()
    is_list = first_line.startswith("[") and path.suffix.lower() != ".jsonl"
    # A bracket that is alone on its line starts indented JSON, whatever the file is called.
    if is_list or first_line in ("[", "{"):
        yield from numbered(str(path), _items(path, opening, file))
        return
    first_lines = io.StringIO(opening + file.readline(MAX_ROW + 1))
    other_lines = iter(lambda: file.readline(MAX_ROW + 1), "")
    for number, line in enumerate(itertools.chain(first_lines, other_lines), 1):
        if len(line.removesuffix("\n")) > MAX_ROW:
            raise too_long(f"{path}:{number}")
        if line := line.lstrip(_BLANK).strip():
            yield Row(f"{path}:{number}", _parsed(line))


def _parsed(line: str) -> Any:
    try:
        line.encode()
        return _unless_too_deep(json.loads(line, strict=False), line)
    except UnicodeError:
        return BadRow("it is not UTF-8")
    except RecursionError:
        return BadRow(TOO_DEEP)
    except ValueError as error:
        return BadRow(f"it is not valid JSON ({getattr(error, 'msg', 'a number is too long')})")


def _unless_too_deep(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        return BadRow(TOO_DEEP)
    return value


def _items(path: Path, opening: str, file: TextIO) -> Iterator[Any]:
    """Stream the items of JSON lists, and the objects between and after them, to the file's end.

    No library fits here: a training image may have neither ijson nor datasets, and datasets would
    load the whole list, and reject it if one row's fields had different types from the rest.
    """
    decoder = json.JSONDecoder(strict=False)
    pending = opening
    # The number of newlines read so far, including those in `pending`.
    newlines = opening.count("\n")
    is_in_list = False
    count = 0

    def refusal(problem: str) -> UserError:
        line = newlines - pending.count("\n") + 1
        return UserError(f"{path}:{line}: {problem}")

    while True:
        pending = pending.lstrip(f"{_BLANK},")
        if pending.startswith("]" if is_in_list else "["):
            is_in_list = not is_in_list
            pending = pending[1:]
            continue
        if pending and not is_in_list and not pending.startswith("{"):
            raise refusal(f"the text after item {count} is not a JSON list or object. Remove it.")
        try:
            item, end = decoder.raw_decode(pending)
        except RecursionError:
            raise refusal(f"item {count + 1}: {TOO_DEEP}. Remove it.") from None
        except ValueError:
            if len(pending) > MAX_ROW:
                raise refusal(
                    f"item {count + 1} is not valid JSON, or is longer than "
                    f"{MAX_ROW:,} characters. Correct it or split it."
                ) from None
            wanted = max(len(pending), _CHUNK_CHARACTERS)
            more = file.read(min(wanted, MAX_ROW + 1 - len(pending)))
            if not more and not pending and not is_in_list:
                return
            if not more:
                raise refusal(f"item {count + 1} is not valid JSON. Correct it.") from None
            newlines += more.count("\n")
            pending += more
        else:
            yield _unless_too_deep(item, pending[:end])
            pending = pending[end:]
            count += 1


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
