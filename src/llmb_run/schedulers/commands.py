"""Running other programs, such as a scheduler's command-line clients."""

import getpass
import logging
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from llmb_run.contract.secrets.masking import is_ordinary, scrubbed, secret_values

# The exit codes that a shell and timeout(1) give.
NOT_FOUND = 127
TIMED_OUT = 124

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CommandResult:
    """A program's exit code, standard output and standard error."""

    code: int
    out: str
    error: str

    @property
    def ok(self) -> bool:
        return self.code == 0

    @property
    def last_error_line(self) -> str:
        return self.error.rpartition("\n")[2]


def run(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    timeout_s: float | None = 120,
    out_file: IO[str] | None = None,
) -> CommandResult:
    """Run a program and wait for it. If it is missing or times out, the result is a failure.

    With `out_file`, the standard output goes there, and not into the result.
    """
    if log.isEnabledFor(logging.DEBUG):
        log.debug("Running %s", _without_secrets(shlex.join(command), env)[:2000])
    try:
        done = subprocess.run(
            command,
            env=env,
            cwd=cwd,
            input=stdin,
            stdout=out_file or subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            timeout=timeout_s,
            # Ctrl-C must not interrupt a submission after the scheduler has accepted the job.
            start_new_session=True,
            check=False,
        )
    except FileNotFoundError:
        return CommandResult(NOT_FOUND, "", f"{command[0]} is not on the PATH.")
    except subprocess.TimeoutExpired:
        return CommandResult(TIMED_OUT, "", f"{command[0]} timed out after {timeout_s:g} s.")
    return CommandResult(
        done.returncode, done.stdout or "", _without_secrets(done.stderr.strip(), env)
    )


def _without_secrets(text: str, env: Mapping[str, str] | None) -> str:
    """Mask secrets, except plain words and numbers: callers classify errors by their text."""
    values = secret_values(os.environ if env is None else env) if text else []
    return scrubbed(text, [value for value in values if not is_ordinary(value)])


def login_name() -> str:
    """Return the user's name, or their uid if it has no passwd entry, as in many containers."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # Python 3.13 changed the type
        return str(os.getuid())
