"""Reading text as editors save it: UTF-8, -16 or -32, with or without a BOM, any line ending.

A file is opened and read only once, so it may be a pipe.
"""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from llmb_run.contract.errors import UserError

MAX_BYTES = 4 * 1024 * 1024
MAX_PIPE_BYTES = 256 * 1024 * 1024
# The kernel's MAX_ARG_STRLEN, less the closing NUL.
MAX_VARIABLE_BYTES = 128 * 1024 - 1
# json.detect_encoding looks no further.
_HEAD_BYTES = 4
_UNDECODABLE = "\ufffd"
TRUE_WORDS = ("true", "yes", "on")
FALSE_WORDS = ("false", "no", "off")


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open a file of any size, or a pipe of at most 256 MB, to stream its text. It can seek."""
    try:
        file: BinaryIO = path.open("rb")
        # A device such as /dev/zero can seek, but may be endless like a pipe.
        if not path.is_file():
            with file as pipe:
                file = io.BytesIO(pipe.read(MAX_PIPE_BYTES + 1))
            if file.seek(0, io.SEEK_END) > MAX_PIPE_BYTES:
                raise UserError(
                    f"{path} gives more than 256 MB. Save the data to a file, and use that."
                )
            file.seek(0)
        encoding = json.detect_encoding(file.read(_HEAD_BYTES))
        file.seek(0)
    except OSError as error:
        raise _unreadable(path, error) from None
    return io.TextIOWrapper(file, encoding, errors)


def read_text(path: Path) -> str:
    """Read a hand-written file of at most 4 MB. Only its `#` comments may be badly encoded."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _unreadable(path, error) from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than 4 MB. Split it.")
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()
    if _UNDECODABLE in text:
        for number, line in enumerate(text.split("\n"), 1):
            if _UNDECODABLE in line.partition(" #")[0] and not line.lstrip().startswith("#"):
                raise UserError(f"{path}:{number}: this line is not UTF-8. Save the file as UTF-8.")
    return text


def text_problem(text: str) -> str | None:
    """Return why text cannot be stored or passed to a job, as a phrase to follow its name."""
    if "\0" in text:
        return "contains a NUL character, which is not allowed in a variable. Remove it"
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"is not valid UTF-8 at character {error.start + 1}. Convert it to UTF-8"
    return None


def variable_problem(name: str, value: str) -> str | None:
    """Return `text_problem` for a variable's name or value, or else `length_problem`."""
    return text_problem(value) or text_problem(name) or length_problem(name, value)


def length_problem(name: str, value: str) -> str | None:
    """Return a phrase that says the variable exceeds Linux's limit, or None if it does not."""
    size = len(f"{name}={value}".encode(errors="replace"))
    if size <= MAX_VARIABLE_BYTES:
        return None
    return (
        f"has {size:,} bytes with its name, and Linux allows {MAX_VARIABLE_BYTES:,}. Put the "
        "value in a file, and give that file's path"
    )


def as_list(value: Any) -> Any:
    """Split text at its commas, where a list is expected. Other values pass unchanged."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error.strerror}.")


def first_few(names: Sequence[str], separator: str = ", ", limit: int | None = 8) -> str:
    """Join the names, ending a long list with "and N more"."""
    more = len(names) - len(names[:limit])
    return separator.join(names[:limit]) + (f" and {more:,} more" if more else "")


def parse_boolean(text: str, digits: bool = False) -> bool | None:
    """Return the boolean that the text spells in any case, or None. `digits` allows 1 and 0."""
    if digits and text in ("0", "1"):
        return text == "1"
    if text.lower() in TRUE_WORDS:
        return True
    return False if text.lower() in FALSE_WORDS else None
