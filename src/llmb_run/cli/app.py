"""What both programs do around a command: exit codes, and errors without a traceback."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import typer

from llmb_run.cli.terminal import output
from llmb_run.contract.errors import LlmbError, SystemFailure
from llmb_run.contract.secrets.masking import scrubbed

_MAX_PROBLEMS_SHOWN = 200
# For contexts that last until the command ends.
command_scope = ExitStack()


def new_app(help: str, **settings: Any) -> typer.Typer:
    """A program or a group of commands, with our style of help."""
    return typer.Typer(
        help=help,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        **{"add_completion": False, **settings},
    )


def run_app(app: typer.Typer, name: str, arguments: Sequence[str]) -> NoReturn:
    """Run a program, and exit with its code."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with command_scope:
            code = app(list(arguments), prog_name=name, standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        code = 130
    except typer.TyperException as error:
        problem = scrubbed(error.format_message())  # it quotes what was typed
        output.error(f"{problem} `{name} -h` lists the commands and options.")
        code = 1
    except Exception as error:
        code = report_error(error)
    sys.exit(code or 0)


def report_error(error: Exception) -> int:
    """Print an error without its traceback, and give the exit code for it."""
    import logging  # here, to keep it out of every command's start-up

    logging.getLogger(__name__).debug("Where the error arose:", exc_info=error)
    if isinstance(error, LlmbError):
        for problem in error.problems[:_MAX_PROBLEMS_SHOWN]:
            output.error(problem)
        if (more := len(error.problems) - _MAX_PROBLEMS_SHOWN) > 0:
            output.error(f"... and {more} more.")
        return error.exit_code
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    elif isinstance(error, OSError):
        output.error(str(SystemFailure.of(error)))
    else:
        problem = scrubbed(f"{type(error).__name__}: {error}")
        output.error(f"Unexpected {problem}. Run `llmb-run -v ...` for details.")
    return 2
