"""Errors that are shown as a message and an exit code, never as a traceback."""

import difflib
import errno
from collections.abc import Callable, Iterable

from llmb_run.contract.secrets.forms import without_secret_forms

# Receives each warning as a complete message.
Warn = Callable[[str], None]

_DISK_ADVICE = {
    errno.ENOSPC: "Free some space and try again. Existing records are intact.",
    errno.EDQUOT: "Free some space and try again. Existing records are intact.",
    errno.EROFS: "Use a writable file system. Existing records are intact.",
    errno.EACCES: "Check its owner and mode.",
}


class LlmbError(Exception):
    """One or more problems, each a complete message."""

    exit_code = 2

    def __init__(self, *problems: str) -> None:
        # A message may quote what the user gave, or what another program printed.
        self.problems = tuple(map(_without_secrets, problems))
        super().__init__("\n".join(self.problems))


class UserError(LlmbError):
    """Something that the user can fix; the message says how."""

    exit_code = 1


class LaterRelease(UserError):
    """A stored file was written by a later release. It is not damaged, and must be left alone."""

    @classmethod
    def of(cls, path: object) -> "LaterRelease":
        return cls(f"{path} was written by a later llmb-run. Upgrade to read it.")


class SystemFailure(LlmbError):
    """The scheduler, the machine or the job failed."""

    @classmethod
    def of(cls, error: OSError) -> "SystemFailure":
        """An error of the operating system, with the file's name and what to do."""
        where = f"{error.filename}: " if error.filename else ""
        advice = _DISK_ADVICE.get(error.errno or 0, "")
        return cls(f"{where}{error.strerror or error}. {advice}".strip())


def _without_secrets(problem: str) -> str:
    masked = without_secret_forms(problem)
    return problem if masked == problem else masked  # it may be a subclass that has a fix


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def ignore(message: str) -> None:
    """Drop a warning, where another step reports the same problem or nobody could see it."""


class ProblemWithFix(str):
    """A string of the form "DETAIL. FIX", which can be used like any other message."""

    detail: str
    fix: str

    def __new__(cls, detail: str, fix: str) -> "ProblemWithFix":
        problem = super().__new__(cls, f"{detail.removesuffix('.')}. {fix}")
        problem.detail = detail
        problem.fix = fix
        return problem

    def __reduce__(self) -> tuple[type["ProblemWithFix"], tuple[str, str]]:
        # An error that contains one may be copied, or sent to another process.
        return ProblemWithFix, (self.detail, self.fix)
