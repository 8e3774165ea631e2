"""An install's logical clock, which orders submissions even if the login nodes' clocks differ."""

import contextlib
import time

from llmb_run.runs.store import Store


def next_logical_time(store: Store) -> float:
    """The time in seconds, or just after the install's latest submission if that is later.

    Each reading is an empty file that is named by its microsecond. A launcher adds its own before
    it removes older ones, so the latest is never lost, and no lock is needed.
    """
    folder = store.private / "clock"
    folder.mkdir(parents=True, exist_ok=True)
    earlier = [path for path in folder.iterdir() if path.name.isdecimal()]
    microseconds = max([time.time_ns() // 1000, *(int(path.name) + 1 for path in earlier)])
    (folder / str(microseconds)).touch()
    for path in earlier:
        with contextlib.suppress(OSError):  # another launcher's, or removed by one
            path.unlink()
    return microseconds / 1e6
