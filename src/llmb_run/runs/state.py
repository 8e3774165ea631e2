"""A job's state, in Slurm's words on every scheduler."""

from dataclasses import dataclass

PENDING, RUNNING, COMPLETED, FAILED = "PENDING", "RUNNING", "COMPLETED", "FAILED"
CANCELLED, TIMEOUT, NODE_FAIL, PREEMPTED = "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"
# The scheduler has forgotten the job, and the job did not record how it ended.
PURGED = "PURGED"
# The scheduler could not be asked.
UNKNOWN = "UNKNOWN"
# The intent is on record, but not yet whether the scheduler took the job.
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
    # False while a requeue, or a source that was out of reach, may still change the state.
    settled: bool = True

    @property
    def ended(self) -> bool:
        return self.settled and self.state in ENDED
