"""A server or a load generator as a child process that cannot outlive the job."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from llmb_run.checks.serving import guard
from llmb_run.contract.errors import SystemFailure

_EXIT_WAIT_S = 20
_TAIL_BYTES = 256 * 1024
_LINES_SHOWN = 20
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# What marks the line that says why a program ended, the best sign first. The first such line is
# taken, since vLLM's later ones only say that its engine has failed.
_SIGNS = [
    re.compile(r"\b\w+(Error|Exception)(: |\(|$)"),
    re.compile(r"\berror: |\b(ERROR|CRITICAL)\b|^[\d.]+ E |ASSERT|what\(\): "),
]
_WARNING = re.compile(r"\b(WARNING|INFO)\b|^[\d.]+ [WI] ")


class ProgramFailed(SystemFailure):
    """A server or AIPerf has failed. `lines` are the last of its log."""

    def __init__(self, problem: str, lines: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.lines = lines


class GuardedProcess:
    """A command whose output goes to `log`. With `cores`, it runs only on those."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: Path, cores: Collection[int] = ()
    ) -> None:
        self.log = log
        self._relevant_from = 0
        log.parent.mkdir(parents=True, exist_ok=True)
        # A child gets the cores of the thread that starts it.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores or own_cores)
        try:
            with log.open("wb") as output:
                # In a session of its own, the guard survives a kill of our process group.
                self._guard = subprocess.Popen(
                    [sys.executable, "-I", "-S", guard.__file__, *command],
                    env=env,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        finally:
            os.sched_setaffinity(0, own_cores)

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._guard.poll()

    @property
    def ending(self) -> str:
        """How it ended, in words."""
        status = self.status or 0
        is_signal = status < 0 or status - 128 in signal.valid_signals()
        return f"signal {abs(status) % 128}" if is_signal else f"exit status {status}"

    def pids(self) -> list[int]:
        return [pid for pid, _, session in guard.processes() if session == self._guard.pid]

    def hold(self) -> None:
        self._order(guard.HOLD)

    def release(self) -> None:
        self._order(guard.RELEASE)

    def forget_log(self) -> None:
        """Leave what it has logged so far out of any explanation, since it survived that."""
        self._relevant_from = self.log.stat().st_size

    def failure(self, what: str) -> ProgramFailed:
        """Return an error that says `what`, and quotes the log's most telling line."""
        with self.log.open("rb") as file:
            file.seek(max(self._relevant_from, self.log.stat().st_size - _TAIL_BYTES))
            text = _COLOUR.sub("", file.read().decode(errors="replace"))
        lines = [line.strip()[:500] for line in text.splitlines() if line.strip()]
        serious = [line for line in lines if not _WARNING.search(line)]
        telling = next((line for sign in _SIGNS for line in serious if sign.search(line)), None)
        said = f": {telling.rstrip('.')}" if telling else ""
        return ProgramFailed(f"{what}{said}. Its log is {self.log}", lines[-_LINES_SHOWN:])

    def stop(self) -> None:
        """Have it killed with all that it has started, without waiting."""
        assert self._guard.stdin
        self._guard.stdin.close()

    def close(self) -> None:
        """Kill it, and wait until its devices are free."""
        self.stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guard.wait(_EXIT_WAIT_S)
        if (self.status or 0) < 0:  # someone has killed the guard itself
            for pid in self.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def _order(self, order: bytes) -> None:
        assert self._guard.stdin
        with contextlib.suppress(BrokenPipeError):  # its end is reported where it is waited for
            self._guard.stdin.write(order)
