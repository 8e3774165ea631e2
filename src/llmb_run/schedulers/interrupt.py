"""Deferring Ctrl-C during a submission, until the current job has been recorded."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llmb_run.runs.attempts import SUBMISSION_SETTLES_S

_TICK_S = 0.1
_requested = threading.Event()


@contextmanager
def deferred() -> Iterator[None]:
    """Defer the first Ctrl-C until `check` or the end of the block. A second stops at once."""
    if not _is_main_thread():
        yield
        return

    def handle(number: int, frame: object) -> None:
        check()
        _requested.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        was_requested = _requested.is_set()
        _requested.clear()
        if was_requested:
            raise KeyboardInterrupt


def check() -> None:
    """Raise KeyboardInterrupt if a Ctrl-C has been deferred."""
    if _is_requested():
        raise KeyboardInterrupt


def pause_before_retry(seconds: float) -> bool:
    """Sleep, and return whether the submission may be retried.

    It may not be retried after Ctrl-C, or after a long Ctrl-Z: other commands assume that a silent
    launcher has died, and one of them may have submitted the job in the meantime.
    """
    for _ in range(round(seconds / _TICK_S)):
        began = time.time()
        time.sleep(_TICK_S)
        if _is_requested() or time.time() - began > SUBMISSION_SETTLES_S / 2:
            return False
    return True


def _is_requested() -> bool:
    return _requested.is_set() and _is_main_thread()


def _is_main_thread() -> bool:
    """Whether this is the main thread, the only one that can handle signals."""
    return threading.current_thread() is threading.main_thread()
