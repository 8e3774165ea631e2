"""Giving an ended run its result.json when the trainer could not."""

from llmb_run.config.models import Warn
from llmb_run.contract.events import read_events
from llmb_run.contract.files import Json, write_json
from llmb_run.contract.summary import RESULT_FILE, summarise
from llmb_run.results.diagnosis import diagnose
from llmb_run.results.outside_logs import summarise_log
from llmb_run.runs.run import Run


def finalise(run: Run, again: bool, warn: Warn) -> bool:
    """False if the result could not be stored, and so must be worked out again next time."""
    vars(run).pop("result", None)  # read before the job ended
    if not again and run.result is not None:
        return True
    run.result = _native_result(run) if run.native else summarise_log(run)
    if run.result is not None:
        try:
            write_json(run.dir / RESULT_FILE, run.result)
        except OSError as error:
            warn(f"Cannot store the result in {run.dir}: {error.strerror}.")
            return False
    return True


def _native_result(run: Run) -> Json:
    events = read_events(run.dir)
    result = summarise(events)
    has_own_reason = events and events[-1]["event"] == "end"
    if not result["valid"] and not has_own_reason and (cause := diagnose(run)):
        result["invalid_reason"] += f" ({cause.summary})"
    return result
