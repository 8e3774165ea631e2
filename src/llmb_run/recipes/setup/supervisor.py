"""A program that runs one command of a set-up, and owns every process that the command starts.

Usage: python -I -S supervisor.py wait|leave COMMAND...

With `wait`, the command is finished only when its background processes are. If one fails, or stdin
closes because the installer stopped or died, all are terminated. A failure is one line on stdout.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_STDIN = 0
_STDERR = 2
_TICK_S = 0.02
_GRACE_S = 5
_NOTICE_AFTER_S = 2
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Scripts stop their own helpers with these signals, so these exit codes are not failures.
_STOP_CODES = {code for number in STOP_SIGNALS for code in (-number, 128 + number)}


def supervise(command: list[str], waits: bool) -> str | None:
    """Run the command. If it fails, return the reason as a phrase to put after its name."""
    stop_requests = []
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _: stop_requests.append(received))
    # Orphans become our children, even if they start a session of their own.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        return f"cannot be supervised: {os.strerror(ctypes.get_errno())}."
    try:
        main = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=_STDERR)
    except FileNotFoundError:
        return f"cannot start because {command[0]} is not on the PATH. Install it."
    except OSError as error:
        return f"cannot start: {error.strerror}."
    # The command keeps the terminal. We must outlive a kill of the installer's process group.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    notice_at = None
    while not stop_requests and not select.select([_STDIN], [], [], _TICK_S)[0]:
        ended, any_left = _reap()
        if main.pid in ended:
            main.returncode = ended.pop(main.pid)
            if main.returncode:
                return _describe_exit(main.returncode)
            notice_at = time.monotonic() + _NOTICE_AFTER_S
        if waits and (
            failed := [code for code in ended.values() if code and code not in _STOP_CODES]
        ):
            return f"started a background process, which {_describe_exit(failed[0])}"
        if main.returncode == 0 and not (waits and any_left):
            return None
        if notice_at and time.monotonic() > notice_at:
            notice_at = None
            _announce_background()
    return "was stopped."


def end_descendants() -> None:
    """Send SIGTERM to every descendant, and SIGKILL to those left after a grace period."""
    kill_at = time.monotonic() + _GRACE_S
    asked = set()
    # A process that is stuck in the kernel cannot be killed, and must not block us forever.
    while _reap()[1] and time.monotonic() < kill_at + _GRACE_S:
        for pid in _descendants():
            with suppress(ProcessLookupError, PermissionError):
                if time.monotonic() > kill_at:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    asked.add(pid)
                    os.kill(pid, signal.SIGTERM)
                    os.kill(pid, signal.SIGCONT)
        time.sleep(_TICK_S)


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return f"was killed by signal {-code}, possibly because it ran out of memory."
    if code < 0:
        return f"was killed by signal {-code}."
    return f"exited with {code}; see its output above."


def _reap() -> tuple[dict[int, int], bool]:
    """Return the exit codes of the children that have just ended, and whether any is left."""
    ended: dict[int, int] = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return ended, False
    return ended, True


def _descendants() -> dict[int, str]:
    """Return the program name of each descendant by its pid, parents first."""
    children: dict[int, dict[int, str]] = {}
    for folder in Path("/proc").iterdir():
        if folder.name.isdecimal():
            with suppress(OSError):
                head, _, tail = (folder / "stat").read_text(errors="replace").rpartition(")")
                siblings = children.setdefault(int(tail.split()[1]), {})
                siblings[int(folder.name)] = head.partition("(")[2]
    found: dict[int, str] = {}
    parents = [os.getpid()]
    while parents:
        below = children.pop(parents.pop(), {})
        found |= below
        parents += below
    return found


def _announce_background() -> None:
    names = ", ".join(f"{name} (pid {pid})" for pid, name in _descendants().items())
    with suppress(OSError):
        print(f"  waiting for its background processes: {names}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    if failure := supervise(sys.argv[2:], waits=sys.argv[1] == "wait"):
        end_descendants()
        with suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), os.fsencode(failure))
        sys.exit(1)
