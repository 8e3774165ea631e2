"""Classifying the errors of Slurm's clients. No other module reads their text."""

import re
from enum import Enum, auto

from llmb_run.launch.commands import NOT_FOUND, CommandResult


class Failure(Enum):
    """Why a client did not do what it was asked."""

    # The request may have arrived although no answer did.
    UNANSWERED = auto()
    NOT_INSTALLED = auto()
    SUBMIT_LIMIT = auto()
    # The request did not arrive, and may on another try.
    TRANSIENT = auto()
    BAD_GPU_REQUEST = auto()
    UNKNOWN_JOB = auto()
    NO_ACCOUNTING = auto()
    JOB_ALREADY_ENDED = auto()
    OTHER = auto()


# The first that matches counts.
_PATTERNS = {
    Failure.UNANSWERED: (
        r"timed out|Zero Bytes|Unexpected (message|missing socket)|(send|receive|shutdown) failure"
        r"|Connection (reset|abort)|Broken pipe|Transport endpoint|Interrupted system call"
        r"|Insane message|Header lengths|No route to host|Network (is|dropped)"
    ),
    Failure.SUBMIT_LIMIT: r"MaxSubmit|GrpSubmit",
    Failure.TRANSIENT: (
        r"Unable to contact|connection (failure|refused)|temporarily un|try again|standby mode"
    ),
    Failure.BAD_GPU_REQUEST: r"\bgres\b",
    Failure.UNKNOWN_JOB: r"Invalid job id",
    Failure.JOB_ALREADY_ENDED: r"already complet",
}


def classify(result: CommandResult) -> Failure:
    """Classify a result that failed, or that succeeded without the expected output."""
    # A signal or a garbled answer leaves it open whether the request was carried out.
    if result.code <= 0:
        return Failure.UNANSWERED
    if result.code == NOT_FOUND:
        return Failure.NOT_INSTALLED
    if "storage is disabled" in result.error + result.out:
        return Failure.NO_ACCOUNTING
    for failure, pattern in _PATTERNS.items():
        if re.search(pattern, result.error, re.IGNORECASE):
            return failure
    return Failure.OTHER
