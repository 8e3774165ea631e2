"""What ended a failed job, from its state, its log and the traces of a full disk."""

import os
import re
import signal
from contextlib import suppress
from dataclasses import replace

from llmb_run.config.cluster.layers import known_secrets
from llmb_run.config.cluster.model import find_config, read_cluster
from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets.masking import secret_values
from llmb_run.jobs.diagnosis import causes
from llmb_run.jobs.diagnosis.causes import UNKNOWN, Cause
from llmb_run.jobs.diagnosis.log import Ending, Error, read_ending, without_label
from llmb_run.runs import state
from llmb_run.runs.logs.full_disk import could_not_record_end, log_ran_out_of_space
from llmb_run.runs.run import Run
from llmb_run.runs.secrets.run_secrets import scrubber_of

__all__ = ["UNKNOWN", "Cause", "diagnose"]

_LINES_SHOWN = 4
_MAX_LINE = 400
_LINES_TO_EXIT = 30

_BY_STATE = {
    "OUT_OF_MEMORY": causes.HOST_MEMORY,
    "BOOT_FAIL": causes.NODE,
    state.TIMEOUT: causes.TIME,
    state.NODE_FAIL: causes.NODE,
    state.PREEMPTED: causes.PREEMPTED,
    state.CANCELLED: causes.CANCELLED,
}
# These say only that there was an error.
_UNSPECIFIC = (causes.EXCEPTION, causes.OUR_ERROR)
# What NCCL's warnings can add to its error.
_BEHIND_NCCL = (causes.SHARED_MEMORY, causes.MEMORY, causes.GPU)

_TORCHRUN_SIGNAL = re.compile(
    r"host\s*: (?P<host>\S+)\s+rank\s*: (?P<rank>\d+).*\s+exitcode\s*: -(?P<signal>\d+)"
)
_MPIRUN_SIGNAL = re.compile(
    r"process rank (?P<rank>\d+) with PID \d+ on node (?P<host>\S+) exited on signal "
    r"(?P<signal>\d+)"
)
_SRUN_SIGNAL = re.compile(r"srun: error: (?P<host>\S+): (?P<tasks>tasks? [\d,-]+): (?P<how>[^(]+)")
# As srun words them. A launcher ends ranks with TERM, and a rank aborts over another error.
_SIGNAL_NUMBERS = {
    "Illegal instruction": signal.SIGILL,
    "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE,
    "Killed": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
}


def diagnose(run: Run) -> Cause | None:
    """The likely cause of a run's failure, or None if nothing shows one."""
    cause = _cause(run)
    if cause is None or not cause.lines:
        return cause
    # Masked before they are shortened, which could leave half of a secret.
    scrubber = scrubber_of(run, run.record.secrets, _secrets_of(run))
    shown = [scrubber.text(line)[:_MAX_LINE] for line in cause.lines]
    return replace(cause, lines=tuple(dict.fromkeys(shown)))


def _secrets_of(run: Run) -> set[str]:
    """The secrets of the config and the user's shell, which the job may have printed."""
    names = run.record.secrets
    values = set(secret_values(os.environ, names))
    # The Python interface needs no config in the usual places, and a pipe has been read already.
    with suppress(UserError):
        path = find_config()
        if path.is_file():
            values |= known_secrets(read_cluster(path, warn=lambda text: None), names)
    return values


def _cause(run: Run) -> Cause | None:
    ending = read_ending(run.log, run.native)
    by_state = _BY_STATE.get(run.status.state)
    if by_state == causes.NODE and could_not_record_end(run):
        # The job fell silent, but its node lived to try the last write.
        return causes.DISK_OF_RUN
    if by_state:
        return _with_errors(by_state, ending)
    # A script may exit with 0 after its trainer has failed, but not after its last step.
    if run.status.state == state.COMPLETED and ending.reached_last_step:
        return None
    logged = _overtaken_death(run, ending) or _first_fatal(ending)
    is_vague = logged is None or replace(logged, lines=()) in (*_UNSPECIFIC, causes.LOST_RANK)
    if is_vague and (could_not_record_end(run) or log_ran_out_of_space(run)):
        return causes.DISK_OF_RUN
    return logged or causes.cause_in(run.status.reason or "")


def _with_errors(cause: Cause, ending: Ending) -> Cause:
    """The scheduler's cause with its lines, and with any error after which the job only hung."""
    own = [error for error in ending.errors if error.cause == cause]
    if cause == causes.TIME:
        ended_at = min(ending.exits, default=len(ending.lines))
        for error in ending.errors:
            if error.position < ended_at and error.is_fatal and error.cause not in (None, cause):
                advice = "It made no progress after the error below, so more time will not help."
                return _shown(replace(cause, advice=advice), [error, *own])
    return _shown(cause, own)


def _overtaken_death(run: Run, ending: Ending) -> Cause | None:
    """A rank's uncaught error just before the last step's line, if only its effects follow.

    A rank may die while another has yet to log the step that they finished together.
    """
    effects = [error.is_echo or error.cause == causes.LOST_RANK for error in ending.errors]
    if not effects or not all(effects) or _deaths_by_signal(ending):
        return None
    for error in read_ending(run.log, run.native, with_last_step=True).errors:
        if error.has_rank and error.has_traceback and error.cause and not error.is_echo:
            return _shown(error.cause, [error])
    return None


def _first_fatal(ending: Ending) -> Cause | None:
    """The first error that a process did not survive, with the most that the log says of it."""
    deaths = _deaths_by_signal(ending)
    errors = sorted([*ending.errors, *deaths], key=lambda error: error.position)
    first = _first_of(errors, ending)
    if first is None or first.cause is None:
        return None

    details: list[Error] = []
    if first.cause == causes.NCCL and "Watchdog" not in first.line:
        details = [each for each in ending.nccl_warnings if each.cause in _BEHIND_NCCL]
    if first.is_signal:
        explaining: tuple[Cause, ...] = (causes.NODE, causes.HOST_MEMORY, causes.SHARED_MEMORY)
        if first.cause.summary.endswith(f"signal {signal.SIGBUS:d}"):
            details = [each for each in ending.nccl_warnings if each.cause == causes.SHARED_MEMORY]
    else:
        explaining = causes.EXPLAINED_BY.get(first.cause, ())
    later = [error for error in errors if error.position > first.position and not error.is_echo]
    for cause in explaining:
        details += [error for error in later if error.cause == cause]
    if first.cause == causes.LOST_RANK and first.line.endswith("died"):
        details += deaths

    cause = details[0].cause if details and details[0].cause else first.cause
    alike = [] if cause in _UNSPECIFIC else [error for error in later if error.cause == cause]
    return _shown(cause, [*details[:1], first, *alike])


def _first_of(errors: list[Error], ending: Ending) -> Error | None:
    first_exit = min(ending.exits, default=len(ending.lines))
    own = _without_survived([error for error in errors if not error.is_echo], first_exit)
    certain = [error for error in own if error.is_fatal or not error.was_followed]
    # A bare "ERROR: ..." may be anyone's remark, so it yields to an error with more to it.
    weighty = [
        error
        for error in certain
        if error.is_fatal or error.has_traceback or error.cause not in _UNSPECIFIC
    ]
    first = next(iter(weighty or certain), None)

    # Other ranks go on printing after one has died, so a traceback may be fatal though followed.
    tracebacks = [error for error in own if error.has_traceback and error.position < first_exit]
    if first and first.cause == causes.RENDEZVOUS:
        # They then wait for it in vain.
        return next((each for each in tracebacks[::-1] if each.position < first.position), first)
    if first and (first.position <= first_exit or first.is_signal):
        return first
    if tracebacks and _is_exit_after(tracebacks[-1], first_exit, ending):
        return tracebacks[-1]
    # With no word from the far end, a lost connection may be the fabric's doing.
    return first or next((error for error in errors if error.cause == causes.NCCL), None)


def _without_survived(errors: list[Error], first_exit: int) -> list[Error]:
    """Drop what may have been caught, if a rank went on to an uncaught error of its own."""
    uncaught = next((error for error in errors if error.has_rank and error.is_fatal), None)
    if uncaught is None or uncaught.position > first_exit or uncaught.cause == causes.RENDEZVOUS:
        return errors
    # An earlier death would also make NCCL fail. But ranks that use NCCL got past their imports.
    return [
        error
        for error in errors
        if error.is_fatal
        or error.position > uncaught.position
        or (uncaught.cause == causes.NCCL and error.cause != causes.MODULE)
    ]


def _is_exit_after(traceback: Error, exit_position: int, ending: Ending) -> bool:
    """Whether a process ended soon after a traceback, and with Python's status for one."""
    report = "".join(ending.lines[exit_position : exit_position + 1])
    is_soon = exit_position - traceback.position <= _LINES_TO_EXIT
    return is_soon and re.search(r"(code:?|status) 1\b", report) is not None


def _deaths_by_signal(ending: Ending) -> list[Error]:
    """The processes that a launcher reports as the first to end, if a signal ended them."""
    deaths = []
    for position, line in enumerate(ending.lines):
        if "Root Cause" in line:
            report = [without_label(each) for each in ending.lines[position : position + 8]]
            found = _TORCHRUN_SIGNAL.search("\n".join(report))
        else:
            found = _MPIRUN_SIGNAL.search(line) if "exited on signal" in line else None
        if found and int(found["signal"]) not in (signal.SIGTERM, signal.SIGABRT):
            host = _host_of(found["rank"], ending) or found["host"]
            cause = causes.died_of(f"rank {found['rank']} on {host}", int(found["signal"]))
            deaths.append(_death(position, " ".join(found[0].split()), cause))
    # After the first exit, srun kills the other tasks itself.
    for position in ending.exits[:1]:
        found = _SRUN_SIGNAL.search(ending.lines[position])
        if found and (number := _SIGNAL_NUMBERS.get(found["how"].strip())):
            cause = causes.died_of(f"{found['tasks']} on {found['host']}", number)
            deaths.append(_death(position, ending.lines[position], cause))
    return deaths


def _host_of(rank: str, ending: Ending) -> str | None:
    """The node as our watchdog names it. torchrun's name for it may be just `localhost`."""
    said = "\n".join(error.line for error in ending.errors if error.cause == causes.LOST_RANK)
    found = re.search(rf"\brank {rank} on ([^\s,]+)", said)
    return found[1] if found else None


def _death(position: int, line: str, cause: Cause) -> Error:
    return Error(position, line, cause, is_fatal=True, is_signal=True)


def _shown(cause: Cause, errors: list[Error]) -> Cause:
    lines = dict.fromkeys(error.line.strip() for error in errors)
    return replace(cause, lines=tuple(lines)[:_LINES_SHOWN])
