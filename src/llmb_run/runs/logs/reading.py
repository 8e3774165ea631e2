"""Reading a job's log, which may be huge, still growing, or cut short by a full disk."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llmb_run.contract.files import MB, open_stored
from llmb_run.contract.records import upgrade
from llmb_run.contract.records.hang import Hang
from llmb_run.runs.run import EXIT_FILE, Run

_BLOCK = 64 * 1024
_MAX_TAIL_BYTES = 32 * MB
_MAX_LINE = MB
# After a hang, every rank may print a traceback.
_HANG_SEARCH_LINES = 200_000
# A write that fails may leave a few blocks free.
_NEARLY_FULL_BYTES = 1024 * 1024


def log_lines(path: Path) -> Iterator[str]:
    """Each line without its line break, and a very long one in pieces. None if there is no file."""
    try:
        file = open_stored(path)
    except FileNotFoundError:
        return
    with io.TextIOWrapper(file, "utf-8", "replace") as text:
        while line := text.readline(_MAX_LINE):
            yield line.removesuffix("\n")


def tail(path: Path, lines: int) -> list[str]:
    """The last lines, as far as the last 32 MB hold them; none if there is no such file."""
    return tail_bytes(path, lines, _MAX_TAIL_BYTES)[0].decode(errors="replace").splitlines()


def tail_bytes(path: Path, lines: int, max_bytes: int | None = None) -> tuple[bytes, int]:
    """The last lines as bytes, and the offset at which they end."""
    try:
        file = open_stored(path)
    except FileNotFoundError:
        return b"", 0
    with file:
        end = start = file.seek(0, os.SEEK_END)
        blocks: list[bytes] = []
        newlines = 0
        earliest = 0 if max_bytes is None else max(end - max_bytes, 0)
        while start > earliest and newlines <= lines:
            size = min(start, _BLOCK)
            start = file.seek(start - size)
            blocks.append(file.read(size))
            newlines += blocks[-1].count(b"\n")
    kept = b"".join(reversed(blocks)).splitlines(keepends=True)[-lines:] if lines else []
    return b"".join(kept), end


def hang_in(path: Path) -> Hang | None:
    """Return the hang that the ranks' watchdog reported near the end of a log, if any."""
    lines = tail(path, _HANG_SEARCH_LINES)
    return Hang.find(lines) or upgrade.hang_in(lines)


def read_from(path: Path, offset: int) -> bytes:
    """What the file holds from this offset on; nothing if there is no such file."""
    try:
        with open_stored(path) as file:
            file.seek(offset)
            return file.read()
    except FileNotFoundError:
        return b""


def _ends_mid_line(path: Path) -> bool:
    """Whether the last line lacks its line break."""
    last_line, _ = tail_bytes(path, 1, max_bytes=1)
    return last_line != b"" and not last_line.endswith(b"\n")


def could_not_record_end(run: Run) -> bool:
    """Whether a job tried to record its end, and the write failed.

    The job script and the local supervisor write a hidden draft and rename it. On a full disk, or
    over a quota, the draft stays, empty. A node that fails leaves none.
    """
    for name in (EXIT_FILE, run.log.with_suffix(".json").name):
        with suppress(OSError):
            if (run.dir / f".{name}").stat().st_size == 0:
                return True
    return False


def log_ran_out_of_space(run: Run) -> bool:
    """Whether the log is cut short and the disk is still full. One alone proves nothing."""
    try:
        breaks_off = run.log.stat().st_size == 0 or _ends_mid_line(run.log)
        disk = os.statvfs(run.log)
    except OSError:
        return False
    # Some network and FUSE file systems report no size at all.
    is_full = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES
    return breaks_off and is_full


def without_colours(text: str) -> str:
    """Remove the terminal's colour codes from the text."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text) if "\x1b" in text else text
