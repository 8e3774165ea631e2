"""Classifying the errors of Slurm's clients. No other module reads their text."""

import re
from enum import Enum

from llmb_run.schedulers.commands import NOT_FOUND, CommandResult


class SlurmFailure(Enum):
    """Why a Slurm command failed. Each value is a pattern for the error; the first match wins."""

    # There was no answer, but the request may have arrived.
    UNANSWERED = (
        r"timed out|Zero Bytes|Unexpected (message|missing socket)|(send|receive|shutdown) failure"
        r"|Connection (reset|abort)|Broken pipe|Transport endpoint|Interrupted system call"
        r"|Insane message|Header lengths|No route to host|Network (is|dropped)"
    )
    SUBMIT_LIMIT = r"MaxSubmit|GrpSubmit"
    # The request did not arrive, and a retry may succeed.
    TRANSIENT = (
        r"Unable to contact|connection (failure|refused)|temporarily un|try again|standby mode"
    )
    BAD_GPU_REQUEST = r"\bgres\b"
    UNKNOWN_JOB = r"Invalid job id"
    JOB_ALREADY_ENDED = r"already complet"
    OTHER = ""
    # `classify` recognises these two before it tries the patterns.
    NOT_INSTALLED = "not installed"
    NO_ACCOUNTING = "storage is disabled"


def classify(result: CommandResult) -> SlurmFailure:
    """Classify a result that failed, or that succeeded without the expected output."""
    # After a signal or garbled output, we cannot tell whether the request was carried out.
    if result.code <= 0:
        return SlurmFailure.UNANSWERED
    if result.code == NOT_FOUND:
        return SlurmFailure.NOT_INSTALLED
    if SlurmFailure.NO_ACCOUNTING.value in result.error + result.out:
        return SlurmFailure.NO_ACCOUNTING
    return next(kind for kind in SlurmFailure if re.search(kind.value, result.error, re.IGNORECASE))
