"""Refreshes the state of runs from their schedulers, and stores the results of finished runs."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import LaterRelease, SystemFailure, UserError, Warn
from llmb_run.contract.files import set_aside, write_json
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.launches import LAUNCHES_FILE
from llmb_run.contract.records.result import RESULT_FILE, Result
from llmb_run.contract.records.summary import Summary
from llmb_run.jobs.diagnosis.diagnose import diagnose
from llmb_run.jobs.secrets import log_scrubber
from llmb_run.recipes.llmb_config import write_llmb_config
from llmb_run.recipes.logs.reading import has_output, outside_result
from llmb_run.runs import ledger
from llmb_run.runs.attempts import SUBMISSION_SETTLES_S, is_being_sent, previous_attempt
from llmb_run.runs.record import Record, read_record
from llmb_run.runs.result_file import check_replaceable, compact
from llmb_run.runs.run import (
    NOT_SUBMITTED,
    PENDING,
    PURGED,
    SUBMITTING,
    UNKNOWN,
    Run,
    Status,
)
from llmb_run.runs.secrets.run_secrets import scrub_logs
from llmb_run.runs.store import Damage, Records, RunCache, Store, with_results
from llmb_run.schedulers.base import Scheduler, scheduler_of


def current_records(cluster: Cluster, warn: Warn, cache: RunCache | None = None) -> Records:
    """Return every job of the install, refreshed, and the records that cannot be read.

    The runs that `cache` already has are left out.
    """
    records = with_results(Store(cluster.config.llmb_install).load(warn, cache), warn)
    failed = refresh(records.runs, cluster, warn)
    unusable = {damage.run for damage in failed}
    runs = [
        run for run in records.runs if run not in unusable and run.status.state != NOT_SUBMITTED
    ]
    runs.sort(key=lambda run: run.record.order)  # a withdrawn resume changes the time
    return Records(runs, [*records.damaged, *failed])


def current_runs(cluster: Cluster, warn: Warn) -> list[Run]:
    """Return every readable job of the install, refreshed, oldest first."""
    return current_records(cluster, warn).runs


def refresh(runs: Sequence[Run], cluster: Cluster, warn: Warn, again: bool = False) -> list[Damage]:
    """Poll the schedulers about these runs, and return those whose files could not be used.

    With `again`, runs that have ended are polled too, and their results are recomputed.
    """
    open_runs = [run for run in runs if again or not run.status.ended or run.status.requeueable]
    return _ask_about(open_runs, cluster, warn, again)


def settle(runs: Sequence[Run], cluster: Cluster, warn: Warn) -> list[Damage]:
    """Refresh runs, and wait briefly for any that are entering or leaving the scheduler.

    Call this before replacing a run. Returns the runs whose files could not be used.
    """
    damaged = refresh(runs, cluster, warn)
    changing = list(runs)
    deadline = time.monotonic() + 2 * SUBMISSION_SETTLES_S
    while time.monotonic() < deadline:
        changing = [run for run in changing if run.is_in_transition]
        if not changing:
            break
        time.sleep(1)
        damaged += refresh(changing, cluster, warn)
    unusable = {damage.run for damage in damaged}
    usable = Records([run for run in runs if run not in unusable], damaged)
    return with_results(usable, warn).damaged


def by_scheduler(
    runs: Sequence[Run], cluster: Cluster, warn: Warn
) -> Iterator[tuple[Scheduler, list[Run]]]:
    """Yield each scheduler that these runs were submitted to, with its runs."""
    for group in grouped(runs, lambda run: run.record.scheduler):
        yield scheduler_of(group[0], cluster, warn), group


def _ask_about(runs: Sequence[Run], cluster: Cluster, warn: Warn, again: bool) -> list[Damage]:
    # Check this before polling. Then, whenever another launcher finishes, we see either that it
    # is still submitting or the job that it submitted.
    submitting = {run for run in runs if run.record.job_id is None and _is_submitting(run)}
    damaged = []
    withdrawn = []
    for run, status in _polled(runs, cluster, warn):
        if isinstance(status, Exception):
            damaged.append(_damage(run, status, warn))
        elif run in submitting and status.job_id is None:
            run.status = Status(SUBMITTING)
        elif status.state == NOT_SUBMITTED and run.record.earlier_job_ids:
            # Only in memory, so that we still look for the job in case it arrives late.
            run.go_back_to(previous_attempt(run))
            withdrawn.append(run)
        else:
            try:
                _update(run, status, cluster, again, warn)
            except (UserError, OSError) as error:
                damaged.append(_damage(run, error, warn))
    if withdrawn:
        damaged += _ask_about(withdrawn, cluster, warn, again)
    return damaged


def _is_submitting(run: Run) -> bool:
    """Whether a launcher is still submitting the run. If it has finished, reload the record."""
    if is_being_sent(run):
        return True
    with contextlib.suppress(UserError, OSError):  # discarded or damaged since it was read
        stored = read_record(run.dir)
        if stored.id == run.record.id and _attempt(stored) != _attempt(run.record):
            run.go_back_to(replace(stored, batch=run.record.batch))
            return stored.job_id is None and is_being_sent(run)
    return False


def _attempt(record: Record) -> tuple[str | None, float]:
    return record.job_id, record.submitted_at


def _polled(
    runs: Sequence[Run], cluster: Cluster, warn: Warn
) -> Iterator[tuple[Run, Status | Exception]]:
    """Yield each run with its status, or with the error that its files cause."""
    for group in grouped(runs, lambda run: run.record.scheduler):
        try:
            statuses = scheduler_of(group[0], cluster, warn).poll(group)
        except (UserError, OSError) as error:
            if len(group) == 1:
                yield group[0], error
            else:
                # Bisect, so that one bad run does not hide the others and costs few queries.
                yield from _polled(group[: len(group) // 2], cluster, warn)
                yield from _polled(group[len(group) // 2 :], cluster, warn)
        else:
            yield from zip(group, statuses, strict=True)


def _damage(run: Run, error: Exception, warn: Warn) -> Damage:
    problem = SystemFailure.of(error) if isinstance(error, OSError) else error
    message = f"Skipped job {run.record.job_id}: {problem}"
    warn(message)
    run.result = None
    return Damage(run.dir, message, run)


def _update(run: Run, status: Status, cluster: Cluster, again: bool, warn: Warn) -> None:
    if run.record.job_id is None and status.job_id is not None:
        _record_job_id(run, status.job_id)
    known = run.status
    # Keep a final state that we saw earlier, even if the scheduler has forgotten the job.
    if known.was_seen_to_end and (status.state in (PURGED, UNKNOWN) or not status.settled):
        status = replace(known, doubt=status.doubt if known.requeueable else None)
    run.status = status
    if not status.ended:
        if known.was_seen_to_end:
            run.remember_status()
        if status.state == PENDING:
            run.result = None  # any result is from before a requeue, or from a wrong poll
        if status.doubt:
            warn(f"The state of some jobs is not certain: {status.doubt.rstrip('.')}.")
    elif run.record.job_id is not None:
        if problem := run.exit_problem():
            warn(problem)
        has_changed = status.was_seen_to_end and status.state != known.state
        # Mask secrets in the logs first, since the result may quote them.
        is_clean = True
        if again or has_changed or not (run.dir / RESULT_FILE).exists():
            is_clean = scrub_logs(run, log_scrubber(run, cluster), warn)
        has_result = finalise(run, again or (has_changed and _may_be_premature(run)), warn)
        if has_result and is_clean and (again or replace(status, doubt=None) != known):
            run.remember_status()


def _may_be_premature(run: Run) -> bool:
    """Whether the stored result may lack something that is known now that the job has ended."""
    run.forget_result()
    if run.result is None:
        return False
    if not (run.native and run.result.valid):
        return True  # the job may have been wrongly seen as ended before
    # The ranks wrote it, so its time breakdown stops short of the script's end.
    has_breakdown = run.result.time_breakdown_s and (run.dir / LAUNCHES_FILE).exists()
    return bool(has_breakdown) and os.access(run.dir, os.W_OK)


def _record_job_id(run: Run, job_id: str) -> None:
    intent = run.record
    run.record = replace(intent, job_id=job_id)
    with contextlib.suppress(UserError, OSError):  # the id is looked up again next time
        # The launcher, or even a resume, may have written a newer record in the meantime.
        if _attempt(read_record(run.dir)) == _attempt(intent):
            run.save()
            ledger.enter(run)
            write_llmb_config(run)


def finalise(run: Run, again: bool, warn: Warn) -> bool:
    """Compute and store the run's result. Return False if it could not be stored.

    Raises UserError if the run's files cannot be read. With `again`, a damaged result is replaced.
    """
    run.forget_result()  # it may have been read before the job ended
    if not again and run.result is not None:
        return True
    try:
        check_replaceable(run.dir)
    except LaterRelease as error:
        _ = run.result  # raises if we cannot even read it
        warn(str(error))
        return True
    try:
        stored = run.result
        is_damaged = False
    except UserError:
        stored = None
        is_damaged = True

    result, has_source = (
        _native_result(run) if run.native else (outside_result(run), has_output(run))
    )
    if stored and stored.valid and not has_source:
        warn(f"Job {run.record.job_id} keeps its result, because its events or log are gone.")
        return True
    was_valid = stored is not None and stored.valid
    run.result = None if result is None else compact(result)
    path = run.dir / RESULT_FILE
    try:
        if is_damaged:
            set_aside(path)
        elif was_valid and not (result and result.valid):
            warn(
                f"Job {run.record.job_id} no longer has a valid result. The earlier one is kept as "
                f"{set_aside(path)}."
            )
        if result is not None:
            write_json(path, vars(result))
    except OSError as error:
        warn(f"Cannot store the result in {run.dir}: {error.strerror}.")
        return False
    return True


def _native_result(run: Run) -> tuple[Result, bool]:
    """Return a native run's result, and whether the run has any events."""
    summary = Summary.of_run(run.dir)
    result = summary.result()
    last = summary.last_event
    job_gave_reason = last is not None and last["event"] == "end"
    if not result.valid and not job_gave_reason and (cause := diagnose(run)):
        result = replace(result, invalid_reason=f"{result.invalid_reason} ({cause.summary})")
    return result, last is not None
