"""Runs a command, and kills all that it has started once our parent is gone: `guard.py COMMAND...`

The parent holds our stdin open, so even its SIGKILL shows here as the end of that pipe. It can also
write HOLD to pause the command's first process, and RELEASE to let it continue. This runs as a
plain script, and needs Linux.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HOLD = b"h"
RELEASE = b"r"
_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
# The commands make Unix sockets in TMPDIR, whose paths can have only 107 characters.
_MAX_TMPDIR = 24


def processes() -> Iterator[tuple[int, int, int]]:
    """Yield each live process's id, its parent's and its session's."""
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, parent, _, session = (path / "stat").read_text().rpartition(")")[2].split()[:4]
            if state != "Z":
                yield int(path.name), int(parent), int(session)


def _run(command: list[str]) -> int:
    libc = ctypes.CDLL(None)
    # Orphans then become our children, even those that start a session of their own.
    libc.prctl(_SET_CHILD_SUBREAPER, 1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    is_short = len(tempfile.gettempdir()) <= _MAX_TMPDIR
    scratch = tempfile.mkdtemp(prefix="llmb-", dir=None if is_short else "/tmp")
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            env=os.environ | {"TMPDIR": scratch},
            preexec_fn=lambda: libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
        )
        while child.poll() is None:
            if select.select([0], [], [], 0.1)[0]:
                if not (order := os.read(0, 1)):
                    return 0
                child.send_signal(signal.SIGSTOP if order == HOLD else signal.SIGCONT)
        return child.returncode if child.returncode >= 0 else 128 - child.returncode
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}")
        return 127
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)


def _kill_descendants() -> None:
    """Kill our children, and then theirs as they become ours, until none is left to wait for."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid, parent, _ in processes():
                if parent == os.getpid():
                    os.kill(pid, signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.02)


if __name__ == "__main__":
    sys.exit(_run(sys.argv[1:]))
