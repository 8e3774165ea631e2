"""Ctrl-C during a submission: the job in hand gets its record first."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llmb_run.runs.sending import SUBMISSION_SETTLES_S

_TICK_S = 0.1
_requested = threading.Event()


@contextmanager
def deferred() -> Iterator[None]:
    """Hold the first Ctrl-C back until `check`, or the block's end. A second stops at once."""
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
    """Raise KeyboardInterrupt if Ctrl-C has been held back."""
    if _is_requested():
        raise KeyboardInterrupt


def pause_before_retry(seconds: float) -> bool:
    """Sleep, and say whether a submission may be tried again.

    It may not after Ctrl-C. Nor after Ctrl-Z: other commands take a launcher that has been silent
    for long for dead, and one of them may have sent the job.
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
    """Only the main thread gets signals, or may handle them."""
    return threading.current_thread() is threading.main_thread()
