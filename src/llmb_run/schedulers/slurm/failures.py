"""Classifying the errors of Slurm's clients. No other module reads their text."""

import re
from enum import Enum, auto

from llmb_run.schedulers.commands import NOT_FOUND, CommandResult


class SlurmFailure(Enum):
    """Why a Slurm command failed."""

    # There was no answer, but the request may have arrived.
    UNANSWERED = auto()
    NOT_INSTALLED = auto()
    SUBMIT_LIMIT = auto()
    # The request did not arrive, and a retry may succeed.
    TRANSIENT = auto()
    BAD_GPU_REQUEST = auto()
    UNKNOWN_JOB = auto()
    NO_ACCOUNTING = auto()
    JOB_ALREADY_ENDED = auto()
    OTHER = auto()


# The first match wins.
_PATTERNS = {
    SlurmFailure.UNANSWERED: (
        r"timed out|Zero Bytes|Unexpected (message|missing socket)|(send|receive|shutdown) failure"
        r"|Connection (reset|abort)|Broken pipe|Transport endpoint|Interrupted system call"
        r"|Insane message|Header lengths|No route to host|Network (is|dropped)"
    ),
    SlurmFailure.SUBMIT_LIMIT: r"MaxSubmit|GrpSubmit",
    SlurmFailure.TRANSIENT: (
        r"Unable to contact|connection (failure|refused)|temporarily un|try again|standby mode"
    ),
    SlurmFailure.BAD_GPU_REQUEST: r"\bgres\b",
    SlurmFailure.UNKNOWN_JOB: r"Invalid job id",
    SlurmFailure.JOB_ALREADY_ENDED: r"already complet",
}


def classify(result: CommandResult) -> SlurmFailure:
    """Classify a result that failed, or that succeeded without the expected output."""
    # After a signal or garbled output, we cannot tell whether the request was carried out.
    if result.code <= 0:
        return SlurmFailure.UNANSWERED
    if result.code == NOT_FOUND:
        return SlurmFailure.NOT_INSTALLED
    if "storage is disabled" in result.error + result.out:
        return SlurmFailure.NO_ACCOUNTING
    for failure, pattern in _PATTERNS.items():
        if re.search(pattern, result.error, re.IGNORECASE):
            return failure
    return SlurmFailure.OTHER
