"""Counting what has become of a batch's jobs, so that a resume neither loses nor doubles one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.jobs.tracking import by_scheduler, settle
from llmb_run.runs.batch import Batch
from llmb_run.runs.ledger import ledger_dir
from llmb_run.runs.run import Run
from llmb_run.runs.sending import is_being_sent
from llmb_run.runs.state import SUBMITTING, UNKNOWN, Status
from llmb_run.runs.store import Damage, load_run


@dataclass
class Tally:
    """The runs of one job of a batch. Those that are deleted and over are in no list."""

    # Done or under way.
    kept: list[Run] = field(default_factory=list)
    # For each run that may be live or good: why nobody can tell, and what to do.
    undecided: list[str] = field(default_factory=list)
    failed: list[Run] = field(default_factory=list)

    def missing(self, wanted: int) -> int:
        """How many runs can safely be sent."""
        return max(wanted - len(self.kept) - len(self.undecided), 0)


def tallies(jobs: Sequence[tuple[Batch, str]], cluster: Cluster, warn: Warn) -> list[Tally]:
    """One for each job, which is given by its batch and its identity there."""
    result = [Tally() for _ in jobs]
    present: dict[Run, Tally] = {}
    deleted: dict[Run, Tally] = {}
    for (batch, identity), tally in zip(jobs, result, strict=True):
        for folder in batch.run_dirs(identity):
            found = load_run(folder)
            if isinstance(found, Damage):
                tally.undecided.append(found.message)
            elif found and batch.holds(identity, found.record):
                present[found] = tally
            elif (copy := _ledger_copy(folder)) and batch.holds(identity, copy.record):
                deleted[copy] = tally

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
            is_in_hand = status.job_id is None and is_being_sent(copy)
            copy.status = Status(SUBMITTING) if is_in_hand else status
            if not copy.status.ended:
                deleted[copy].undecided.append(
                    f"{_name(copy)} is {copy.status.state}, though its directory is gone. Restore "
                    "the directory, or end the job with the scheduler's own command."
                )
    return result


def _ledger_copy(run_dir: Path) -> Run | None:
    found = load_run(ledger_dir(run_dir))
    return found if isinstance(found, Run) else None


def doubt_about(run: Run) -> str | None:
    """Why a run that has been settled can be counted neither as failed nor as under way."""
    status = run.status
    if status.doubt or status.state == UNKNOWN:
        reason = (status.doubt or status.reason or "the scheduler cannot be asked").rstrip(".")
        return f"{_name(run)} may not have ended: {reason}."
    if run.is_in_transition:
        return f"{_name(run)} is still {status.state}. Try again later."
    return None


def _name(run: Run) -> str:
    job_id = run.status.job_id
    return f"Job {job_id} ({run.label})" if job_id else f"A job of {run.label}"
