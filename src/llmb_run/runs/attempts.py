"""A run's attempts: the heartbeat of one that is being submitted, and the claim to resume a run."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.runs.artifacts import has_checkpoint, pruning_note
from llmb_run.runs.record import Record
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store, next_logical_time

# A client that outlived its launcher has given up by then, with Slurm's default time-out of 10 s.
SUBMISSION_SETTLES_S = 15
_HEARTBEAT_FILE = ".sending"
_HEARTBEAT_S = 2


def claim_next_attempt(run: Run) -> Path | None:
    """Make the file that lets one command resume the run's job. None if another command has.

    Raises UserError if its checkpoints have been pruned.
    """
    number = 0
    while (claim := _claim_file(run, str(run.record.job_id), number)).exists():
        # An older claim belongs to a resume that never reached the scheduler.
        if time.time() - claim.stat().st_mtime < SUBMISSION_SETTLES_S:
            return None
        number += 1
    try:
        with claim.open("x") as file:
            file.write(f"{run.record.submitted_at!r} {run.record.order!r}")
    except FileExistsError:
        return None
    # Only now: `prune` writes its note, and then looks for a claim.
    if (note := pruning_note(run)).exists():
        claim.unlink()
        job = f"Job {run.record.job_id}"
        if has_checkpoint(run):
            raise UserError(f"{job} is being pruned. If that was interrupted, remove {note}.")
        raise UserError(
            f"{job} cannot be resumed, as `llmb-run prune` has deleted its checkpoints. "
            "`llmb-run submit --resume` sends the batch's failed jobs again from step 1."
        )
    return claim


def has_claim_since(run: Run, since: float) -> bool:
    """Whether a command has begun to resume the run's job since this time."""
    number = 0
    while (claim := _claim_file(run, str(run.record.job_id), number)).exists():
        if claim.stat().st_mtime > since:
            return True
        number += 1
    return False


def next_attempt(record: Record, store: Store) -> Record:
    """Return the record to store just before a resume is submitted."""
    return replace(
        record,
        job_id=None,
        earlier_job_ids=[*record.earlier_job_ids, str(record.job_id)],
        submitted_at=time.time(),
        logical_time=next_logical_time(store),
    )


def previous_attempt(run: Run) -> Record:
    """The record as it was before a resume that the scheduler never took."""
    *earlier_job_ids, job_id = run.record.earlier_job_ids
    record = replace(run.record, job_id=job_id, earlier_job_ids=earlier_job_ids)
    with contextlib.suppress(OSError, ValueError):  # a claim may be empty
        times = _claim_file(run, job_id, 0).read_text().split(" ")
        record = replace(record, submitted_at=float(times[0]), logical_time=float(times[-1]))
    return record


def _claim_file(run: Run, job_id: str, number: int) -> Path:
    suffix = f".{number}" if number else ""
    return run.dir / f".resumed-{job_id}{suffix}"


@contextlib.contextmanager
def sending(run: Run) -> Iterator[None]:
    """Show other commands that the run is being submitted, however long the scheduler takes."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_S):
            with contextlib.suppress(OSError):  # a full disk must not stop the submission
                (run.dir / _HEARTBEAT_FILE).touch()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def is_being_sent(run: Run, settles_s: float = SUBMISSION_SETTLES_S) -> bool:
    """Whether the scheduler may still accept a run that has no job id."""
    last_sign_of_life = run.record.submitted_at
    with contextlib.suppress(OSError):
        last_sign_of_life = max(last_sign_of_life, (run.dir / _HEARTBEAT_FILE).stat().st_mtime)
    return time.time() - last_sign_of_life < settles_s
