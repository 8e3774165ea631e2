"""Errors that are shown as a message and an exit code, never as a traceback."""

import difflib
from collections.abc import Iterable


class LlmbError(Exception):
    """One or more problems, each a complete message."""

    exit_code = 2

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class UserError(LlmbError):
    """Something that the user can fix; the message says how."""

    exit_code = 1


class SystemFailure(LlmbError):
    """The scheduler, the machine or the job failed."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
