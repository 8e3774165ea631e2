"""Writes result.json for a finished run, if the job did not write it."""

from dataclasses import replace

from llmb_run.contract.errors import LaterRelease, UserError, Warn
from llmb_run.contract.files import set_aside, write_json
from llmb_run.contract.records.events import stream_events
from llmb_run.contract.records.result import RESULT_FILE, Result
from llmb_run.contract.records.summary import Summary
from llmb_run.jobs.diagnosis.diagnose import diagnose
from llmb_run.recipes.logs.reading import has_output, outside_result
from llmb_run.runs.packed_result import compact
from llmb_run.runs.result_file import check_replaceable
from llmb_run.runs.run import Run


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
    summary = Summary(stream_events(run.dir))
    result = summary.result()
    last = summary.last_event
    job_gave_reason = last is not None and last["event"] == "end"
    if not result.valid and not job_gave_reason and (cause := diagnose(run)):
        result = replace(result, invalid_reason=f"{result.invalid_reason} ({cause.summary})")
    return result, last is not None
