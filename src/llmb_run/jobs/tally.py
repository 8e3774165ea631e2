"""Counts the runs of a batch's jobs, so that no job is lost or submitted twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.jobs.tracking import by_scheduler, settle
from llmb_run.runs.attempts import is_being_sent
from llmb_run.runs.batch import Batch
from llmb_run.runs.ledger import ledger_dir
from llmb_run.runs.run import SUBMITTING, UNKNOWN, Run, Status
from llmb_run.runs.store import Damage, load_run


@dataclass
class Tally:
    """The runs of one job of a batch. A run that has ended and been deleted is not listed."""

    # Succeeded, queued or running.
    kept: list[Run] = field(default_factory=list)
    # For each run that may still be active or valid: why its state is unknown, and what to do.
    undecided: list[str] = field(default_factory=list)
    failed: list[Run] = field(default_factory=list)

    @property
    def runs(self) -> list[Run]:
        """The kept and the failed runs, oldest first."""
        return sorted([*self.kept, *self.failed], key=lambda run: run.record.order)

    def missing(self, wanted: int) -> int:
        """Return how many more runs can safely be submitted."""
        return max(wanted - len(self.kept) - len(self.undecided), 0)


@dataclass(frozen=True)
class DeletedRun:
    """A run whose directory is gone. The scheduler may still have its job."""

    ledger_copy: Run


def stored_runs(batch: Batch, identity: str) -> Iterator[Run | DeletedRun | Damage]:
    """Yield the runs of one job of a batch, oldest first, without polling the scheduler."""
    for folder in batch.run_dirs(identity):
        found = load_run(folder)
        if isinstance(found, Damage) or (found and batch.holds(identity, found.record)):
            yield found
        else:
            copy = load_run(ledger_dir(folder))
            if isinstance(copy, Run) and batch.holds(identity, copy.record):
                yield DeletedRun(copy)


def tallies(jobs: Sequence[tuple[Batch, str]], cluster: Cluster, warn: Warn) -> list[Tally]:
    """Poll the scheduler, and return a tally for each (batch, identity) pair."""
    result = [Tally() for _ in jobs]
    present: dict[Run, Tally] = {}
    deleted: dict[Run, Tally] = {}
    for (batch, identity), tally in zip(jobs, result, strict=True):
        for found in stored_runs(batch, identity):
            if isinstance(found, Damage):
                tally.undecided.append(found.message)
            elif isinstance(found, DeletedRun):
                deleted[found.ledger_copy] = tally
            else:
                present[found] = tally

    damaged = {damage.run: damage for damage in settle(list(present), cluster, warn)}
    for run, tally in present.items():
        if run in damaged:
            tally.undecided.append(damaged[run].message)
        elif doubt := doubt_about(run):
            tally.undecided.append(doubt)
        elif run.failed:
            tally.failed.append(run)
        else:
            tally.kept.append(run)
    for scheduler, group in by_scheduler(list(deleted), cluster, warn):
        for copy, status in zip(group, scheduler.poll(group), strict=True):
            is_submitting = status.job_id is None and is_being_sent(copy)
            copy.status = Status(SUBMITTING) if is_submitting else status
            if not copy.status.ended:
                deleted[copy].undecided.append(
                    f"{_name(copy)} is {copy.status.state}, though its directory is gone. Restore "
                    "the directory, or cancel the job with the scheduler's own command."
                )
    return result


def doubt_about(run: Run, with_advice: bool = True) -> str | None:
    """Return why a run's state is still uncertain after `settle`, or None if it is certain."""
    status = run.status
    if status.doubt or status.state == UNKNOWN:
        reason = (status.doubt or status.reason or "the scheduler cannot be reached").rstrip(".")
        return f"{_name(run)} may not have ended: {reason}."
    if run.is_in_transition:
        advice = " Try again later." if with_advice else ""
        return f"{_name(run)} is still {status.state}.{advice}"
    return None


def _name(run: Run) -> str:
    job_id = run.status.job_id
    return f"Job {job_id} ({run.label})" if job_id else f"A job of {run.label}"
