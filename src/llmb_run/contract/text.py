"""Reading text as editors save it: UTF-8, -16 or -32, with or without a BOM, any line ending.

A file is opened and read only once, so it may be a pipe.
"""

import io
import json
from pathlib import Path
from typing import Any, TextIO

from llmb_run.contract.errors import UserError

MAX_BYTES = 4 * 1024 * 1024
# json.detect_encoding looks no further.
_HEAD_BYTES = 4
_UNDECODABLE = "\ufffd"


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open a file of any size to stream its text. It can seek, unless it is a pipe."""
    try:
        file = path.open("rb")
        head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise _unreadable(path, error) from None
    if file.seekable():
        file.seek(-len(head), io.SEEK_CUR)
    else:
        file = io.BufferedReader(_RewoundPipe(head, file))
    return io.TextIOWrapper(file, json.detect_encoding(head), errors)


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


def as_list(value: Any) -> Any:
    """Split text at its commas, where a list is expected. Other values pass unchanged."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error.strerror}.")


class _RewoundPipe(io.RawIOBase):
    """A pipe with the bytes that were already taken from it put back in front.

    `peek` would not do: it returns only what the writer has delivered so far.
    """

    def __init__(self, head: bytes, pipe: io.BufferedReader) -> None:
        self._head = io.BytesIO(head)
        self._pipe = pipe

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # Unlike readinto1, read1 never waits for the writer while it has bytes to give.
        chunk = self._head.read(len(buffer)) or self._pipe.read1(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._pipe.close()
        super().close()
