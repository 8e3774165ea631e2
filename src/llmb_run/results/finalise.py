"""Giving an ended run its result.json, if the job did not write one."""

from dataclasses import replace

from llmb_run.config.models import Warn
from llmb_run.contract.events import read_events
from llmb_run.contract.files import write_json
from llmb_run.contract.result import RESULT_FILE, Result
from llmb_run.contract.summary import summarise
from llmb_run.results.diagnosis import diagnose
from llmb_run.results.outside_logs import summarise_log
from llmb_run.runs.run import Run


def finalise(run: Run, again: bool, warn: Warn) -> bool:
    """Work the result out and store it. False if it could not be stored."""
    run.forget_result()  # it may have been read before the job ended
    if not again and run.result is not None:
        return True
    run.result = _native_result(run) if run.native else summarise_log(run)
    if run.result is not None:
        try:
            write_json(run.dir / RESULT_FILE, vars(run.result))
        except OSError as error:
            warn(f"Cannot store the result in {run.dir}: {error.strerror}.")
            return False
    return True


def _native_result(run: Run) -> Result:
    events = read_events(run.dir)
    result = summarise(events)
    job_gave_reason = bool(events) and events[-1]["event"] == "end"
    if not result.valid and not job_gave_reason and (cause := diagnose(run)):
        return replace(result, invalid_reason=f"{result.invalid_reason} ({cause.summary})")
    return result
