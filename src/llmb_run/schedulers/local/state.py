"""Reading the state of local jobs from their supervisors' files."""

import json
import socket
import time
from dataclasses import dataclass, replace
from pathlib import Path

from llmb_run.runs import state
from llmb_run.runs.logs.full_disk import could_not_record_end
from llmb_run.runs.run import Run
from llmb_run.runs.state import Status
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


def status_of(run: Run) -> Status:
    """Read a job's state from its supervisor's files and its lock."""
    job_id = run.record.job_id
    if job_id is None:
        return Status(state.NOT_SUBMITTED)
    handle = LocalHandle.of(run)
    # The lock is tested first: a job that ends in between writes its state before it unlocks.
    is_held, doubt = _check_ticket(handle)
    supervised = _supervisor_status(run, job_id)
    if supervised.ended or is_held or (is_held is None and _has_heartbeat(run, job_id)):
        return supervised
    reported = run.script_status()
    if reported and reported.state != state.RUNNING:
        return replace(reported, job_id=job_id)
    if not doubt and could_not_record_end(run):
        return Status(state.FAILED, job_id, reason="its disk was too full to record its end")
    if doubt:
        return Status(state.UNKNOWN, job_id, reason=doubt, doubt=doubt)
    return Status(state.NODE_FAIL, job_id, reason="the machine restarted, or the job was killed")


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
        return Status(state.PENDING, job_id)  # the caller falls back on the lock and exit.json
