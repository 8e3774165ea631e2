"""Measures how fast one node writes and reads the run directory's file system."""

import errno
import os
import sys
import tempfile
import time
from pathlib import Path

from llmb_run.contract.files import forget_cached
from llmb_run.contract.records.measurement import UNREAD, Reporter

_SUBJECT = "the shared file system's speed"
_BLOCK_BYTES = 4 * 2**20
# The best pass is reported, since load from other clients can slow a pass tenfold.
_PASSES = 4


def measure_storage(folder: Path, megabytes: int, reporter: Reporter) -> None:
    """Report single-stream write and read rates. A size of 0 means no shared file system."""
    if not megabytes:
        reporter.note(UNREAD, {_SUBJECT: "storage_mb is 0"})
        return
    try:
        _write_and_read(folder, -(-megabytes * 2**20 // _BLOCK_BYTES), reporter)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            reporter.note(UNREAD, {_SUBJECT: error.strerror})
        else:
            message = f"{reporter.node}: the shared file system failed ({error.strerror})."
            reporter.flag("storage_errors", message, part="storage", action="Check the mount.")


def _write_and_read(folder: Path, blocks: int, reporter: Reporter) -> None:
    block = os.urandom(_BLOCK_BYTES)  # a file system may compress zeros
    size = blocks * _BLOCK_BYTES
    write_s = []
    read_s = []
    wrong = 0
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(_PASSES):
            file.seek(0)
            began = time.perf_counter()
            for _ in range(blocks):
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
            write_s.append(time.perf_counter() - began)
            if sys.platform == "linux":
                forget_cached(file.fileno())
                file.seek(0)
                began = time.perf_counter()
                wrong += sum(file.read(_BLOCK_BYTES) != block for _ in range(blocks))
                read_s.append(time.perf_counter() - began)
    for check, seconds in (("storage_write", write_s), ("storage_read", read_s)):
        if seconds:
            reporter.measure(check, size / min(seconds) / 1e9, "GB/s", "higher", bytes=size)
        else:
            reporter.note(UNREAD, {"the speed of reading": "only Linux can drop a file's cache"})
    if wrong:
        message = f"{reporter.node}: {wrong} block(s) did not read back as written."
        action = "Check the client, its network and the file servers before storing data here."
        reporter.flag("storage_errors", message, part="storage", kind="wrong_answer", action=action)
