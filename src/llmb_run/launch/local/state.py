"""Reading the state of local jobs from their supervisors' files."""

import json
import socket
import time
from dataclasses import dataclass, replace
from pathlib import Path

from llmb_run.launch.local import supervisor
from llmb_run.launch.scheduler import Handle
from llmb_run.runs import state
from llmb_run.runs.run import Run
from llmb_run.runs.state import Status

_SUBMISSION_SETTLES_S = 5


@dataclass(frozen=True)
class LocalHandle(Handle):
    """The limits that a job's supervisor enforces, and where to see whether it lives."""

    time_limit_s: int | None = None
    stop_grace_s: int | None = None
    # The job's place in the queue: a file on `host` that it keeps locked.
    ticket: str | None = None
    host: str | None = None


def status_of(run: Run) -> Status:
    """Read a job's state from its supervisor's files and its lock."""
    job_id = run.record.job_id
    if job_id is None:
        is_recent = time.time() - run.record.submitted_at < _SUBMISSION_SETTLES_S
        return Status(state.SUBMITTING if is_recent else state.NOT_SUBMITTED)
    handle = LocalHandle.of(run)
    # The lock is tested first: a job that ends in between writes its state before it lets go.
    is_alive = handle.ticket is not None and supervisor.is_held(Path(handle.ticket))
    supervised = _supervisor_status(run, job_id)
    if is_alive or supervised.ended:
        return supervised
    reported = run.script_status()
    if reported and reported.state != state.RUNNING:
        return replace(reported, job_id=job_id)
    if handle.host is None:
        return Status(state.UNKNOWN, job_id, reason="its record was rebuilt, and names no machine")
    if handle.host != socket.gethostname():
        return Status(state.UNKNOWN, job_id, reason=f"it was started on {handle.host}")
    return Status(state.NODE_FAIL, job_id, reason="the machine restarted, or the job was killed")


def _supervisor_status(run: Run, job_id: str) -> Status:
    try:
        stored = json.loads((run.dir / supervisor.state_file(job_id)).read_text())
    except (FileNotFoundError, ValueError):
        return Status(state.PENDING, job_id)
    if stored["started_at"] is None:
        return Status(stored["state"], job_id)
    until = stored["ended_at"] or time.time()
    return Status(stored["state"], job_id, round(until - stored["started_at"]))
