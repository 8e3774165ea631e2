"""Signs that a job's disk filled up, so that it could not record why it ended."""

import os
from contextlib import suppress

from llmb_run.runs.logs.reading import ends_mid_line
from llmb_run.runs.run import EXIT_FILE, Run

# A write that fails may leave a few blocks free.
_NEARLY_FULL_BYTES = 1024 * 1024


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
        breaks_off = run.log.stat().st_size == 0 or ends_mid_line(run.log)
        disk = os.statvfs(run.log)
    except OSError:
        return False
    # Some network and FUSE file systems report no size at all.
    is_full = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES
    return breaks_off and is_full
