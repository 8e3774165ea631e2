"""Finds, describes and cancels submitted jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import SystemFailure, UserError, Warn
from llmb_run.contract.records.result import Result
from llmb_run.jobs.tracking import by_scheduler, refresh, settle
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store, find


@dataclass(frozen=True)
class SubmittedJob:
    """The public view of a run, as it was when it was last polled."""

    job_id: str | None
    workload: str
    model_size: str
    dtype: str
    scale: int
    profile: bool
    params: dict[str, object]
    state: str
    run_dir: Path
    result: Result | None
    # In seconds since the epoch.
    submitted_at: float
    elapsed_s: int | None
    # Unlike the job id, this is never reused, and it stays the same when the job is resumed.
    run_id: str
    batch: str | None
    user: str | None
    tag: str | None
    ended: bool
    # Why the job ended without a valid result. None if it has not failed.
    failure: str | None
    # The environment variables set for this job only, with secrets masked.
    env: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run) -> "SubmittedJob":
        record = run.record
        return cls(
            job_id=record.job_id,
            workload=record.workload,
            model_size=record.model_size,
            dtype=record.dtype,
            scale=record.scale,
            profile=record.profile,
            params=record.params,
            state=run.status.state,
            run_dir=run.output_dir,
            result=run.result,
            submitted_at=record.submitted_at,
            elapsed_s=run.status.elapsed_s,
            run_id=record.id,
            batch=record.batch,
            user=record.user,
            tag=record.tag,
            ended=run.status.ended,
            failure=run.fault if run.failed else None,
            env=record.env,
        )


def named_runs(cluster: Cluster, ids: Sequence[str], warn: Warn, again: bool = False) -> list[Run]:
    """Return the runs with these job ids or run ids, refreshed. `again` is as for `refresh`."""
    known = Store(cluster.config.llmb_install).load(warn).runs
    # A launcher may have been killed before it recorded the id that is asked for.
    refresh([run for run in known if run.record.job_id is None], cluster, warn)
    runs = list(dict.fromkeys(find(known, id_) for id_ in ids))
    refresh(runs, cluster, warn, again)
    return runs


def cancel(runs: Sequence[Run], cluster: Cluster, warn: Warn) -> Iterator[Run]:
    """Cancel the runs that have not ended, and yield each once the request has been sent."""
    # A run that is still being submitted has no job id yet.
    settle([run for run in runs if run.record.job_id is None], cluster, warn)
    unfinished = [run for run in runs if not run.status.ended]
    for run in unfinished:
        if run.record.job_id is None:
            raise SystemFailure(f"The scheduler has not confirmed {run.label} yet. Try again.")
        if run.is_copy:
            raise UserError(f"Job {run.record.job_id} runs in {run.origin}. Cancel it from there.")
    for scheduler, group in by_scheduler(unfinished, cluster, warn):
        scheduler.cancel(group)
        for run in group:
            run.mark_cancelled()
        yield from group
