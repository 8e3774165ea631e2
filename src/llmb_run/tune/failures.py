"""Whether a candidate's failed trials are bad luck, or put it out of the tuning."""

from collections.abc import Collection, Sequence

from llmb_run.jobs.diagnosis import causes
from llmb_run.jobs.diagnosis.diagnose import Cause, diagnose
from llmb_run.runs import state
from llmb_run.runs.run import Run
from llmb_run.tune.budget import time_limit_s
from llmb_run.tune.stops import stop_of

# Another job may have left memory in use, and a cold cache may have slowed the start.
_TRIES_AT_A_LIMIT = 2
_FAILURES_IN_A_ROW = 3
# These say nothing about a candidate.
_OF_THE_CLUSTER = {cause.summary for cause in (causes.NODE, causes.PREEMPTED, causes.REQUEUES)}


def cause_of(run: Run) -> Cause:
    """Why a trial gave no result. One that the launcher has ended is not simply cancelled."""
    stop = stop_of(run)
    if stop and stop.reason != "withdrawn":
        return causes.TIME if stop.reason == "time_limit" else causes.REQUEUES
    return diagnose(run) or causes.UNKNOWN


def was_called_off(run: Run) -> bool:
    """Whether a trial without a result was withdrawn, or cancelled by the user."""
    if stop := stop_of(run):
        return stop.reason == "withdrawn"
    return run.status.state == state.CANCELLED


def why_given_up(
    failed: Sequence[Run], good: Sequence[Run], trial_time_s: int, forgiven: Collection[str]
) -> str | None:
    """Why a candidate gets no more trials. Both lists have the oldest first."""
    cause = {run: cause_of(run) for run in failed}
    too_large = [run for run in failed if cause[run].summary == causes.MEMORY.summary]
    if len(too_large) >= _TRIES_AT_A_LIMIT:
        return f"it does not fit: jobs {job_ids(too_large)} ran out of memory."
    timed_out = [run for run in failed if cause[run].summary == causes.TIME.summary]
    too_slow = [run for run in timed_out if time_limit_s(run) >= trial_time_s]
    if len(too_slow) >= _TRIES_AT_A_LIMIT and not good:
        return f"jobs {job_ids(too_slow)} met the time limit. A longer --trial-time tries it again."
    in_a_row = since_last_result(failed, good, forgiven)
    own = [run for run in in_a_row if cause[run].summary not in _OF_THE_CLUSTER]
    if len(own) < _FAILURES_IN_A_ROW:
        return None
    last = own[-1]
    fault = (last.fault or "it counted no tokens").rstrip(".")
    why = fault if cause[last] is causes.UNKNOWN else cause[last].summary
    return (
        f"it failed {len(own)} times in a row ({why}). See `llmb-run jobs show "
        f"{last.record.job_id}`."
    )


def since_last_result(
    failed: Sequence[Run], good: Sequence[Run], forgiven: Collection[str]
) -> list[Run]:
    """The failures in a row. What failed the `forgiven` run ids may have been repaired."""
    return [
        run
        for run in failed
        if run.record.id not in forgiven and not (good and good[-1].record.order > run.record.order)
    ]


def job_ids(runs: Sequence[Run]) -> str:
    """Their ids, for a message."""
    return ", ".join(str(run.record.job_id) for run in runs)
