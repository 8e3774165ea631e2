"""Reading stored files within limits, so that a bad one cannot hang us or use up the memory."""

import json
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO

from llmb_run.contract.errors import UserError

MB = 1024 * 1024
MAX_RECORD_BYTES = 64 * MB
# The limit of pydantic's parser, which reads most records.
MAX_DEPTH = 200
TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
# Parsed, a value can take 80 times the bytes of its text.
MAX_VALUES = 4_000_000


class Unreadable(UserError):
    """The system would not let us read a file. Its content may be intact."""

    @classmethod
    def of(cls, path: Path | str, error: OSError) -> "Unreadable":
        return cls(f"{path} cannot be read ({error.strerror}). Check its owner and mode.")


def damaged(path: Path | str, problem: object) -> UserError:
    """The error for a stored file whose content cannot be used."""
    return UserError(f"{path} is damaged ({problem}). Restore it or remove it.")


def open_stored(path: Path | str) -> BinaryIO:
    """Open a regular file. FileNotFoundError if there is none, and UserError for other faults."""
    return os.fdopen(_open_regular(path)[0], "rb")


def read_stored_bytes(path: Path | str, max_bytes: int = MAX_RECORD_BYTES) -> bytes:
    """The content of a file of at most this size. Raises as `open_stored` does."""
    descriptor, size = _open_regular(path)
    try:
        if size > max_bytes:
            raise damaged(path, f"it is larger than {max_bytes // MB} MB")
        # A file object would take several times as long, which counts over thousands of runs.
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except OSError as error:
        raise Unreadable.of(path, error) from None
    finally:
        os.close(descriptor)


def has_too_many_values(data: bytes) -> bool:
    """Whether JSON text may hold more than MAX_VALUES. Commas and brackets in strings count."""
    return len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES


def parse_json(data: bytes) -> Any:
    """Parse JSON. ValueError if it is not valid, or is beyond the limits."""
    if has_too_many_values(data):
        raise ValueError(f"it holds more than {MAX_VALUES:,} values")
    try:
        value = json.loads(data)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and is_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def is_too_deep(value: Any, max_depth: int = MAX_DEPTH) -> bool:
    """Whether lists and dicts are nested more than `max_depth` deep."""
    level = [value]
    for _ in range(max_depth):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below += item.values()
            elif isinstance(item, list):
                below += item
        if not below:
            return False
        level = below
    return any(isinstance(item, dict | list) for item in level)


def _open_regular(path: Path | str) -> tuple[int, int]:
    """A descriptor and the file's size."""
    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        if os.path.islink(path):  # noqa: PTH114  (a Path is slow to make)
            raise damaged(path, "it is a broken link") from None
        raise
    except OSError as error:
        raise Unreadable.of(path, error) from None
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise damaged(path, "it is not a regular file")
    return descriptor, status.st_size
