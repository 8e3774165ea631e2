"""Starting a job under a supervisor, and reading its state from the supervisor's files."""

import fcntl
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.records.spec import STOP_FILE
from llmb_run.runs.logs.reading import could_not_record_end
from llmb_run.runs.run import (
    FAILED,
    NODE_FAIL,
    NOT_SUBMITTED,
    PENDING,
    RUNNING,
    UNKNOWN,
    Run,
    Status,
)
from llmb_run.schedulers.base import Handle
from llmb_run.schedulers.local import supervisor

# How long a supervisor may go without touching its state file.
_MAX_SILENCE_S = 15


@dataclass(frozen=True)
class LocalHandle(Handle):
    """The limits that a job's supervisor enforces, and where to check that it is alive."""

    time_limit_s: int | None = None
    stop_grace_s: int | None = None
    # The job's place in the queue: a file on `host` that it keeps locked.
    ticket: str | None = None
    host: str | None = None

    @property
    def cancel_grace_s(self) -> int | None:
        """How long a cancelled job has to end by itself."""
        return self.stop_grace_s


def start(
    run: Run,
    job_id: str,
    handle: LocalHandle,
    script_name: str,
    env: Mapping[str, str],
    queue: Path,
    nodes: Sequence[str] = (),
) -> None:
    """Record the job's id, and start its supervisor.

    A job on this machine waits for all earlier jobs in the queue. One that runs on other `nodes`
    waits only for those that share a node with it.
    """
    ticket = queue / f"{time.time_ns()}-{os.getpid()}.ticket"
    # The job inherits the lock and holds it until it exits.
    with ticket.open("w") as locked, run.log_of(job_id).open("ab") as log:
        fcntl.flock(locked, fcntl.LOCK_EX)
        locked.write(" ".join(nodes))
        locked.flush()
        handle = replace(handle, ticket=str(ticket), host=socket.gethostname())
        run.save(job_id=job_id, handle=handle.to_json())
        limits = [handle.time_limit_s, handle.stop_grace_s, handle.cancel_grace_s]
        arguments = [script_name, job_id, ticket, *limits]
        # The supervisor forks and its parent ends at once, so nothing is left to reap.
        subprocess.run(
            [sys.executable, "-IS", supervisor.__file__, *map(str, arguments)],
            cwd=run.dir,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[locked.fileno()],
            start_new_session=True,
            check=False,
        )


def cancel(run: Run) -> None:
    """Tell the job and its supervisor to stop. This works from any machine that sees the run."""
    # Write the cancel file first, so that the supervisor knows why the job stopped.
    (run.dir / supervisor.cancel_file(str(run.record.job_id))).touch()
    (run.dir / STOP_FILE).write_text("cancelled\n")


def claim_number(claimed: Path) -> int:
    """Claim the next number in this folder, by creating a file that only one launcher can."""
    claimed.mkdir(parents=True, exist_ok=True)
    number = len(list(claimed.iterdir())) + 1
    while True:
        try:
            (claimed / str(number)).touch(exist_ok=False)
            return number
        except FileExistsError:
            number += 1


def queue_dir() -> Path:
    """Return the queue folder that all of this user's installs share, on a disk with locks."""
    folder = Path(tempfile.gettempdir()) / f"llmb-run-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SystemFailure(f"{folder} belongs to another user. Set TMPDIR to a folder of yours.")
    return folder


def status_of(run: Run) -> Status:
    """Read a job's state from its supervisor's files and its lock."""
    job_id = run.record.job_id
    if job_id is None:
        return Status(NOT_SUBMITTED)
    handle = LocalHandle.of(run)
    # The lock is tested first: a job that ends in between writes its state before it unlocks.
    is_held, doubt = _check_ticket(handle)
    supervised = _supervisor_status(run, job_id)
    if supervised.ended or is_held or (is_held is None and _has_heartbeat(run, job_id)):
        return supervised
    reported = run.script_status()
    if reported and reported.state != RUNNING:
        return replace(reported, job_id=job_id)
    if not doubt and could_not_record_end(run):
        return Status(FAILED, job_id, reason="its disk was too full to record its end")
    if doubt:
        return Status(UNKNOWN, job_id, reason=doubt, doubt=doubt)
    return Status(NODE_FAIL, job_id, reason="the machine restarted, or the job was killed")


def _check_ticket(handle: LocalHandle) -> tuple[bool | None, str | None]:
    """Return whether the ticket is locked (None if unreadable), and any reason for doubt."""
    if handle.host is None or handle.ticket is None:
        return None, "its record was rebuilt, and does not name the machine"
    if handle.host != socket.gethostname():
        return None, f"it was started on {handle.host}"
    ticket = Path(handle.ticket)
    try:
        ticket.stat()
        return supervisor.is_held(ticket), None
    except FileNotFoundError:
        return None, None  # the machine has restarted, or this login has another /tmp
    except PermissionError:
        return None, "another user started it, and it has no recent heartbeat"


def _has_heartbeat(run: Run, job_id: str) -> bool:
    try:
        last_beat = (run.dir / supervisor.state_file(job_id)).stat().st_mtime
    except FileNotFoundError:
        last_beat = run.record.submitted_at
    return time.time() - last_beat < _MAX_SILENCE_S


def _supervisor_status(run: Run, job_id: str) -> Status:
    try:
        stored = json.loads((run.dir / supervisor.state_file(job_id)).read_text())
        if stored["started_at"] is None:
            return Status(str(stored["state"]), job_id)
        until = stored["ended_at"] or time.time()
        return Status(str(stored["state"]), job_id, round(until - stored["started_at"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return Status(PENDING, job_id)  # the caller falls back on the lock and exit.json
