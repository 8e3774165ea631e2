"""Reading a job's log, which may be huge or still growing."""

import os
from pathlib import Path

_BLOCK = 64 * 1024


def tail(path: Path, lines: int) -> list[str]:
    """The last lines; none if there is no such file."""
    return tail_bytes(path, lines)[0].decode(errors="replace").splitlines()


def tail_bytes(path: Path, lines: int) -> tuple[bytes, int]:
    """The last lines as bytes, and the offset at which they end."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return b"", 0
    with file:
        end = start = file.seek(0, os.SEEK_END)
        blocks: list[bytes] = []
        newlines = 0
        while start and newlines <= lines:
            size = min(start, _BLOCK)
            start = file.seek(start - size)
            blocks.append(file.read(size))
            newlines += blocks[-1].count(b"\n")
    kept = b"".join(reversed(blocks)).splitlines(keepends=True)[-lines:] if lines else []
    return b"".join(kept), end


def read_from(path: Path, offset: int) -> bytes:
    """What the file holds from this offset on; nothing if there is no such file."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read()
    except FileNotFoundError:
        return b""
