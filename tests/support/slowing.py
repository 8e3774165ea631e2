"""Slowing or holding a process from outside, as a throttled device would be."""

import contextlib
import os
import signal
import threading
import time


@contextlib.contextmanager
def held(pid):
    """Stop the process, and let it continue afterwards."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def slowed(pid, speed=0.5, period_s=0.04):
    """Let the process run for only the share `speed` of each period."""
    done = threading.Event()

    def throttle():
        with contextlib.suppress(ProcessLookupError):
            while not done.wait(period_s * speed):
                with held(pid):
                    time.sleep(period_s * (1 - speed))

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
