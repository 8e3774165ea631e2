"""Streaming the rows of a JSONL file or of JSON lists."""

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from llmb_run.contract.dataset.rows import MAX_ROW, BadRow, Row, numbered, too_long
from llmb_run.contract.errors import UserError
from llmb_run.contract.reading import MAX_DEPTH, TOO_DEEP, is_too_deep

_CHUNK_CHARACTERS = 1 << 16
# Concatenated files have a BOM wherever one of them began.
_BLANK = " \t\r\n\ufeff"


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
