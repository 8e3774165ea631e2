"""Reading the state of Slurm jobs: from sacct, then squeue, then the run's exit.json and log."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from llmb_run.contract.grouping import grouped
from llmb_run.runs.attempts import is_being_sent
from llmb_run.runs.logs.reading import tail
from llmb_run.runs.run import (
    CANCELLED,
    COMPLETED,
    FAILED,
    NODE_FAIL,
    NOT_SUBMITTED,
    PREEMPTED,
    PURGED,
    RUNNING,
    SUBMITTING,
    TIMEOUT,
    UNKNOWN,
    Run,
    Status,
)
from llmb_run.schedulers.slurm.controller import Controller, SlurmHandle
from llmb_run.schedulers.slurm.rows import (
    SACCT,
    SQUEUE,
    JobRow,
    JobSearch,
    belongs_to,
    query,
    settle_cluster,
)

_IDS_PER_QUERY = 10_000
_TIMEOUT_MARGIN_S = 5
# slurmstepd writes "CANCELLED AT ... DUE TO <reason>" into the job's log.
_STATE_OF_CANCEL_REASON = {
    "TIME LIMIT": TIMEOUT,
    "PREEMPTION": PREEMPTED,
    "NODE FAILURE": NODE_FAIL,
}


def poll(runs: Sequence[Run], configured_name: str | None) -> list[Status]:
    """Return each run's status, including the job id if sbatch did not return one."""
    statuses = {
        run: Status(SUBMITTING)
        for run in runs
        if run.record.job_id is None and not settle_cluster(run)
    }
    for flags, group in by_cluster([run for run in runs if run not in statuses]):
        statuses |= _ClusterPoll(flags, configured_name).statuses(group)
    return [statuses[run] for run in runs]


def by_cluster(runs: Sequence[Run]) -> Iterator[tuple[list[str], list[Run]]]:
    """Split the runs into groups that fit in one command, each with its cluster's flags."""
    for group in grouped(runs, lambda run: SlurmHandle.of(run).cluster):
        flags = SlurmHandle.of(group[0]).cluster_flags
        for start in range(0, len(group), _IDS_PER_QUERY):
            yield flags, group[start : start + _IDS_PER_QUERY]


class _ClusterPoll:
    """One round of queries to one cluster."""

    def __init__(self, flags: list[str], configured_name: str | None) -> None:
        self._flags = flags
        self._configured_name = configured_name

    def statuses(self, runs: Sequence[Run]) -> dict[Run, Status]:
        job_ids = {run: run.record.job_id for run in runs if run.record.job_id}
        statuses = {}
        if without_id := [run for run in runs if run not in job_ids]:
            search = JobSearch.around(without_id, self._flags)
            # Newest first: a job that matches two runs belongs to the later one.
            for run in sorted(without_id, key=lambda run: -run.record.submitted_at):
                if job_id := search.job_id_of(run, job_ids.values()):
                    job_ids[run] = job_id
                else:
                    statuses[run] = self._status_without_job(run, search)
        if job_ids:
            statuses |= self._statuses_by_id(job_ids)
        return statuses

    def _status_without_job(self, run: Run, search: JobSearch) -> Status:
        if not search.controller_answered:
            return Status(SUBMITTING)
        # An sbatch that has outlived its launcher keeps trying for as long as the site lets it.
        if is_being_sent(run, self._controller.message_timeout_s + _TIMEOUT_MARGIN_S):
            return Status(SUBMITTING)
        if reason := self._controller.why_hidden(run, self._configured_name):
            return Status(UNKNOWN, doubt=reason)
        if SlurmHandle.of(run).workdir is not None:
            return Status(NOT_SUBMITTED)
        reason = "its recipe submits by itself and has not reported a job id"
        if suspects := search.suspects_of(run):
            return Status(UNKNOWN, doubt=f"{reason}; it may be job {', '.join(suspects)}")
        return Status(PURGED, reason=reason)

    def _statuses_by_id(self, job_ids: dict[Run, str]) -> dict[Run, Status]:
        rows, sacct_error = query(*SACCT, *self._flags, f"--jobs={','.join(job_ids.values())}")
        accounted = _match(rows, job_ids)
        statuses = {run: status for run, status in accounted.items() if status.state == COMPLETED}
        # Accounting lags, and shows a job that was requeued as ended. So ask the controller too.
        others = {run: job_id for run, job_id in job_ids.items() if run not in statuses}
        if not others:
            return statuses
        rows, squeue_error = query(*SQUEUE, *self._flags, f"--jobs={','.join(others.values())}")
        queued = _match(rows, others)
        no_answer = f"Could not get the state from Slurm: {squeue_error}" if squeue_error else None
        for run, job_id in others.items():
            if run in queued:
                status = queued[run]
                has_failed = status.ended and status.state != COMPLETED
                status = replace(status, requeueable=has_failed)
            elif doubt := no_answer or self._controller.why_hidden(run, self._configured_name):
                status = _status_in_doubt(run, job_id, accounted.get(run), doubt)
            elif run in accounted and accounted[run].ended:
                status = accounted[run]
            else:
                status = _status_from_files(run, job_id)
                if run.status.was_seen_to_end and status.state != COMPLETED:
                    # Keep the state that the controller reported earlier, which is more precise.
                    status = replace(run.status, requeueable=False, doubt=None)
                elif sacct_error and status.state == PURGED:
                    status = replace(status, settled=False, doubt=sacct_error)
            statuses[run] = _with_reason_for_stop(status, run)
        return statuses

    @cached_property
    def _controller(self) -> Controller:
        return Controller.ask(self._flags)


def _status_in_doubt(run: Run, job_id: str, accounted: Status | None, doubt: str) -> Status:
    """Return the state of a job that squeue does not list but the controller may still have."""
    if accounted and accounted.state == FAILED:
        # Slurm does not requeue a FAILED job by itself.
        return replace(accounted, requeueable=True, doubt=doubt)
    reported = run.script_status()
    if reported and reported.state == COMPLETED:
        return replace(reported, job_id=job_id)
    # A script that ended badly may have been requeued.
    return replace(accounted or Status(UNKNOWN, job_id), settled=False, doubt=doubt)


def _status_from_files(run: Run, job_id: str) -> Status:
    """Work out the end of a job that Slurm has forgotten, from its exit.json and its log."""
    reported = run.script_status()
    # A script that got a TERM cannot know why, but the log may say.
    if reported and reported.state != RUNNING and reported.reason != "terminated":
        return replace(reported, job_id=job_id)
    cancel_reasons = re.findall(
        rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?",
        "\n".join(tail(run.log, 2000)),
    )
    if cancel_reasons:
        return Status(
            _STATE_OF_CANCEL_REASON.get(cancel_reasons[-1], CANCELLED),
            job_id,
            reported.elapsed_s if reported else None,
        )
    if reported and reported.state != RUNNING:
        return replace(reported, job_id=job_id)
    return Status(PURGED, job_id)


def _with_reason_for_stop(status: Status, run: Run) -> Status:
    """Replace FAILED with TIMEOUT or CANCELLED if the script exited because it was asked to."""
    reported = run.script_status() if status.state == FAILED else None
    if reported and reported.state in (TIMEOUT, CANCELLED):
        return replace(status, state=reported.state)
    return status


def _match(rows: Sequence[JobRow], job_ids: dict[Run, str]) -> dict[Run, Status]:
    """Return each run's last attempt."""
    rows_by_id: dict[str | None, list[JobRow]] = {}
    for row in sorted(rows, key=lambda row: row.submitted_at):
        rows_by_id.setdefault(row.status.job_id, []).append(row)
    return {
        run: row.status
        for run, job_id in job_ids.items()
        for row in rows_by_id.get(job_id, ())
        if belongs_to(row, run)
    }
