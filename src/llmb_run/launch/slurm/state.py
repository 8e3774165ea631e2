"""Reading the state of Slurm jobs: from sacct, then squeue, then the run's exit.json and log."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from llmb_run.config.models import Warn
from llmb_run.config.resources import seconds
from llmb_run.launch.scheduler import SUBMISSION_SETTLES_S
from llmb_run.launch.slurm.client import ask_slurm
from llmb_run.launch.slurm.failures import Failure, classify
from llmb_run.launch.slurm.handle import SlurmHandle
from llmb_run.runs import state
from llmb_run.runs.logs import tail
from llmb_run.runs.run import Run
from llmb_run.runs.state import Status

_IDS_PER_QUERY = 10_000
_CLOCK_SKEW_S = 120
# A requeue moves a job's submission time on by as long as it had waited and run.
_LONGEST_REQUEUE_DELAY_S = 14 * 86400
_SACCT = (
    "sacct",
    "--allocations",
    "--duplicates",
    "--noheader",
    "--parsable2",
    "--format=JobIDRaw,State,Elapsed,Submit,JobName,WorkDir",
)
_SQUEUE = ("squeue", "--noheader", "--all", "--states=all", "--format=%A|%T %r|%M|%V|%j|%Z")
# slurmstepd writes "CANCELLED AT ... DUE TO <reason>" into the job's log.
_STATE_OF_CANCEL_REASON = {
    "TIME LIMIT": state.TIMEOUT,
    "PREEMPTION": state.PREEMPTED,
    "NODE FAILURE": state.NODE_FAIL,
}


@dataclass(frozen=True)
class _Row:
    """One line of sacct or squeue."""

    status: Status
    submitted_at: float
    name: str
    workdir: str


def poll(runs: Sequence[Run], warn: Warn) -> list[Status]:
    """Return each run's status, with the id of a job whose sbatch gave none."""
    job_ids = {run: run.record.job_id for run in runs}
    without_id = [run for run in runs if run.record.job_id is None]
    found, controller_answered = find_job_ids(without_id)
    job_ids |= dict(zip(without_id, found, strict=True))
    statuses = {
        run: _status_without_job(run, controller_answered)
        for run in without_id
        if job_ids[run] is None
    }
    for flags, group in by_cluster([run for run in runs if job_ids[run]]):
        statuses |= _poll_by_id({run: str(job_ids[run]) for run in group}, flags, warn)
    return [statuses[run] for run in runs]


def find_job_ids(runs: Sequence[Run]) -> tuple[list[str | None], bool]:
    """Look for the jobs by name. Return their ids, and whether the controller answered."""
    names = {name for run in runs if (name := SlurmHandle.of(run).name)}
    if not names:
        return [None] * len(runs), True
    since = min(run.record.submitted_at for run in runs) - _CLOCK_SKEW_S
    by_name = f"--name={','.join(sorted(names))}"
    queued, error = _query(*_SQUEUE, by_name)
    accounted, _ = _query(
        *_SACCT, by_name, f"--starttime={datetime.fromtimestamp(since):%Y-%m-%dT%H:%M:%S}"
    )
    return [_job_id_among([*queued, *accounted], run) for run in runs], error is None


def by_cluster(runs: Sequence[Run]) -> Iterator[tuple[list[str], list[Run]]]:
    """Split the runs into groups that one command can name, each with the flags for its cluster."""
    groups: dict[str | None, list[Run]] = {}
    for run in runs:
        groups.setdefault(SlurmHandle.of(run).cluster, []).append(run)
    for cluster, group in groups.items():
        flags = [f"--clusters={cluster}"] if cluster else []
        for start in range(0, len(group), _IDS_PER_QUERY):
            yield flags, group[start : start + _IDS_PER_QUERY]


def _job_id_among(rows: Sequence[_Row], run: Run) -> str | None:
    if reported := run.script_status():
        return reported.job_id
    handle = SlurmHandle.of(run)
    if handle.name is None:
        return None
    candidates = []
    for row in rows:
        job_id = str(row.status.job_id)
        if job_id in run.record.earlier_job_ids or not _belongs_to(row, run):
            continue
        # An outside recipe's repeats share a name and a directory, so only order tells them apart.
        is_new = (
            int(job_id) > handle.after_job_id and row.submitted_at > run.record.submitted_at - 2
        )
        if run.native or is_new:
            candidates.append(int(job_id))
    return str(min(candidates)) if candidates else None


def _status_without_job(run: Run, controller_answered: bool) -> Status:
    if not controller_answered or time.time() - run.record.submitted_at < SUBMISSION_SETTLES_S:
        return Status(state.SUBMITTING)
    if SlurmHandle.of(run).name is None:
        reason = "its recipe submits by itself and has not reported a job id; look in squeue"
        return Status(state.PURGED, reason=reason)
    return Status(state.NOT_SUBMITTED)


def _poll_by_id(job_ids: dict[Run, str], flags: list[str], warn: Warn) -> dict[Run, Status]:
    rows, sacct_error = _query(*_SACCT, *flags, f"--jobs={','.join(job_ids.values())}")
    accounted = _match(rows, job_ids)
    # Accounting lags, and shows a job that was requeued as ended. The controller knows better.
    certain = {
        run for run, status in accounted.items() if status.state in (state.COMPLETED, state.FAILED)
    }
    uncertain = {run: job_id for run, job_id in job_ids.items() if run not in certain}
    queued: dict[Run, Status] = {}
    squeue_error = None
    if uncertain:
        rows, squeue_error = _query(*_SQUEUE, *flags, f"--jobs={','.join(uncertain.values())}")
        queued = _match(rows, uncertain)
    if squeue_error:
        warn(f"Slurm gave no state for {len(uncertain)} job(s): {squeue_error}")

    statuses = {}
    for run, job_id in job_ids.items():
        reported = run.script_status()
        if run in queued:
            status = queued[run]
        elif run in accounted and accounted[run].state in state.ENDED:
            status = accounted[run]
        else:
            status = _status_from_files(run, job_id, reported, squeue_error is None)
        # A script that stops early because it was asked to exits with an error.
        if (
            status.state == state.FAILED
            and reported
            and reported.state in (state.TIMEOUT, state.CANCELLED)
        ):
            status = replace(status, state=reported.state)
        may_be_requeued = squeue_error is not None and run in uncertain
        may_be_accounted = sacct_error is not None and status.state == state.PURGED
        settled = status.state == state.COMPLETED or not (may_be_requeued or may_be_accounted)
        statuses[run] = replace(status, settled=settled)
    return statuses


def _status_from_files(
    run: Run, job_id: str, reported: Status | None, controller_answered: bool
) -> Status:
    """Work out the end of a job that Slurm does not list. `reported` is from its exit.json."""
    # A script that got a TERM cannot know why, but the log may say.
    if reported and reported.state != state.RUNNING and reported.reason != "terminated":
        return replace(reported, job_id=job_id)
    cancel_reasons = re.findall(
        rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?",
        "\n".join(tail(run.log, 2000)),
    )
    if controller_answered and cancel_reasons:
        return Status(
            _STATE_OF_CANCEL_REASON.get(cancel_reasons[-1], state.CANCELLED),
            job_id,
            reported.elapsed_s if reported else None,
        )
    if reported and reported.state != state.RUNNING:
        return replace(reported, job_id=job_id)
    return Status(state.PURGED if controller_answered else state.UNKNOWN, job_id)


def _match(rows: Sequence[_Row], job_ids: dict[Run, str]) -> dict[Run, Status]:
    """Return each run's last attempt. Slurm reuses ids, so an id alone proves nothing."""
    rows_by_id: dict[str | None, list[_Row]] = {}
    for row in sorted(rows, key=lambda row: row.submitted_at):
        rows_by_id.setdefault(row.status.job_id, []).append(row)
    return {
        run: row.status
        for run, job_id in job_ids.items()
        for row in rows_by_id.get(job_id, ())
        if _belongs_to(row, run)
    }


def _belongs_to(row: _Row, run: Run) -> bool:
    submitted_at = run.record.submitted_at
    if row.submitted_at < submitted_at - _CLOCK_SKEW_S:
        return False
    handle = SlurmHandle.of(run)
    if handle.workdir is None:
        # Of a job that a recipe submitted, only the time is known.
        return row.submitted_at < submitted_at + _LONGEST_REQUEUE_DELAY_S
    return row.name == handle.name and _comparable(row.workdir) == _comparable(handle.workdir)


def _comparable(path: str) -> str:
    """Reduce a path to the characters that sacct is sure to keep."""
    return re.sub(r"[^A-Za-z0-9/]", "", path)


def _query(*command: str) -> tuple[list[_Row], str | None]:
    """Return the rows, and an error if the absence of a job from them proves nothing."""
    result = ask_slurm(*command)
    if not result.ok:
        if classify(result) in (Failure.UNKNOWN_JOB, Failure.NO_ACCOUNTING):
            return [], None
        return [], result.error or f"{command[0]} failed."
    rows = []
    for line in result.out.splitlines():
        fields = line.split("|", 5)
        if len(fields) != 6:
            continue
        job_id, state_and_reason, elapsed, submitted, name, workdir = fields
        job_state, _, reason = state_and_reason.partition(" ")
        status = Status(
            job_state.rstrip("+"),
            job_id,
            seconds(elapsed) if elapsed[:1].isdecimal() else None,
            reason if job_state == state.PENDING else None,
        )
        rows.append(_Row(status, _epoch(submitted), name, workdir))
    return rows, None


def _epoch(text: str) -> float:
    return float(text) if text.isdecimal() else datetime.fromisoformat(text).timestamp()
