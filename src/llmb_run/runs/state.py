"""A job's state, in Slurm's words on every scheduler."""

from dataclasses import dataclass

PENDING, RUNNING, COMPLETED, FAILED = "PENDING", "RUNNING", "COMPLETED", "FAILED"
CANCELLED, TIMEOUT, NODE_FAIL, PREEMPTED = "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"
COMPLETING = "COMPLETING"
# The scheduler has forgotten the job, and the job did not record how it ended.
PURGED = "PURGED"
# The scheduler could not be asked, or would not show the job to this user.
UNKNOWN = "UNKNOWN"
# The run is recorded, but it is not yet known whether the scheduler accepted the job.
SUBMITTING, NOT_SUBMITTED = "SUBMITTING", "NOT_SUBMITTED"

ENDED = frozenset(
    {COMPLETED, FAILED, CANCELLED, TIMEOUT, NODE_FAIL, PREEMPTED, PURGED, NOT_SUBMITTED}
    | {"OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
)


@dataclass(frozen=True)
class Status:
    """What is known of a job at one moment."""

    state: str
    job_id: str | None = None
    elapsed_s: int | None = None
    reason: str | None = None
    # False while a requeue, or an unreachable source, may still change the state.
    settled: bool = True
    # The job has failed, but the scheduler may still have it, and so it can be requeued by hand.
    requeueable: bool = False
    # Why this poll could not confirm the state. It is never stored.
    doubt: str | None = None

    @property
    def ended(self) -> bool:
        return self.settled and self.state in ENDED

    @property
    def was_seen_to_end(self) -> bool:
        """Whether the state may be stored. A job's absence from the scheduler is never stored."""
        return self.ended and self.state not in (PURGED, NOT_SUBMITTED)
