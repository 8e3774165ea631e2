"""Supervises one job's script: waits for its turn, runs it, and enforces its time limit.

It runs as a plain script in the run directory and imports nothing of ours, so an upgrade while
the job waits cannot change it.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

_TICK_S = 0.1
_HEARTBEAT_S = 2
# How long a script may take to end its ranks on other nodes. A frozen node never answers.
_REMOTE_STOP_S = 3


def state_file(job_id: str) -> str:
    """Return the name of the file in which the supervisor keeps the job's state."""
    return f"local-{job_id}.json"


def cancel_file(job_id: str) -> str:
    """Return the name of the file whose existence cancels the job."""
    return f"local-{job_id}.cancel"


def is_held(ticket: Path) -> bool:
    """Whether the ticket's job is alive. A live job holds a lock on the file."""
    try:
        with ticket.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def _nodes_of(ticket: Path) -> set[str]:
    """Return the nodes that a ticket names. That of a job on this machine names none."""
    try:
        return set(ticket.read_text().split())
    except FileNotFoundError:
        return set()


class LocalSupervisor:
    """Runs one job. Its arguments are strings, straight from the command line."""

    def __init__(
        self, script: str, job_id: str, ticket: str, limit_s: str, grace_s: str, cancel_grace_s: str
    ) -> None:
        self._script = script
        self._job_id = job_id
        self._ticket = Path(ticket)
        self._limit_s = float(limit_s)
        self._grace_s = float(grace_s)
        self._cancel_grace_s = float(cancel_grace_s)
        self._nodes = _nodes_of(self._ticket)
        self._started_at: float | None = None

    def run(self) -> None:
        self._write_state("PENDING")
        threading.Thread(target=self._beat, daemon=True).start()
        final_state = self._run_script() if self._wait_for_turn() else "CANCELLED"
        self._write_state(final_state, ended_at=time.time())
        self._ticket.unlink(missing_ok=True)

    def _beat(self) -> None:
        """Touch the state file regularly, for readers that cannot see the ticket's lock."""
        while True:
            time.sleep(_HEARTBEAT_S)
            with contextlib.suppress(OSError):
                os.utime(state_file(self._job_id))

    def _wait_for_turn(self) -> bool:
        """Return once the earlier jobs have ended, or False if this one is cancelled first."""
        tickets = self._ticket.parent.glob("*.ticket")
        earlier = sorted(ticket for ticket in tickets if ticket < self._ticket)
        if self._nodes:
            earlier = [ticket for ticket in earlier if self._nodes & _nodes_of(ticket)]
        # Tickets keep the order. The lock decides between two jobs on this machine that were
        # created at the same instant.
        turn = os.open(self._ticket.with_name("turn"), os.O_CREAT | os.O_WRONLY, 0o600)
        while not self._is_cancelled():
            while earlier and not is_held(earlier[-1]):
                earlier.pop()
            with contextlib.suppress(BlockingIOError):
                if not earlier:
                    if not self._nodes:
                        fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
            time.sleep(_TICK_S)
        return False

    def _run_script(self) -> str:
        """Run the job's script, and return the state in which it ended."""
        self._started_at = time.time()
        began = time.monotonic()
        self._write_state("RUNNING")
        env = {**os.environ, "LLMB_JOB_ID": self._job_id}
        job = subprocess.Popen(
            ["bash", self._script], env=env, close_fds=False, start_new_session=True
        )
        warn_at = began + self._limit_s - min(self._grace_s, self._limit_s / 4)
        kill_at = began + self._limit_s
        stopped_as = None
        while job.poll() is None:
            now = time.monotonic()
            if stopped_as is None and self._is_cancelled():
                stopped_as = "CANCELLED"
                kill_at = min(kill_at, now + self._cancel_grace_s)
                job.send_signal(signal.SIGUSR2)
            elif stopped_as is None and now > warn_at:
                stopped_as = "TIMEOUT"
                job.send_signal(signal.SIGUSR1)
            elif now > kill_at:
                self._kill(job)
            time.sleep(_TICK_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        if job.returncode == 0:
            return "COMPLETED"
        # A job that watches the stop file may have ended between two polls.
        if stopped_as is None and self._is_cancelled():
            return "CANCELLED"
        return stopped_as or "FAILED"

    def _kill(self, job: "subprocess.Popen[bytes]") -> None:
        # On a TERM, srun kills the ranks on their nodes. A KILL would leave them running. The TERM
        # is repeated, in case the script had not started srun yet.
        for _ in range(_REMOTE_STOP_S if self._nodes else 0):
            os.killpg(job.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(1)
                return
        # Ranks on this machine have sessions of their own, and exit when their parent is gone.
        os.killpg(job.pid, signal.SIGKILL)

    def _is_cancelled(self) -> bool:
        return Path(cancel_file(self._job_id)).exists()

    def _write_state(self, state: str, ended_at: float | None = None) -> None:
        record = {
            "schema_version": 1,
            "state": state,
            "started_at": self._started_at,
            "ended_at": ended_at,
        }
        draft = Path(f".{state_file(self._job_id)}")
        draft.write_text(json.dumps(record))
        draft.replace(state_file(self._job_id))


if __name__ == "__main__" and os.fork() == 0:
    LocalSupervisor(*sys.argv[1:]).run()
