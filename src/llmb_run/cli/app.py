"""What the commands share: the install, the layout of help, exit codes and error messages."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from llmb_run.cli.terminal import output
from llmb_run.cli.terminal.output import warn
from llmb_run.config.cluster.model import Cluster, find_config, read_cluster
from llmb_run.contract.errors import LlmbError, SystemFailure
from llmb_run.contract.grouping import grouped
from llmb_run.contract.secrets.masking import scrubbed
from llmb_run.contract.sharing import writing_in

_MAX_PROBLEMS_SHOWN = 200
# For contexts that last until the command ends.
_command_scope = ExitStack()


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands under their headings. A long summary is wrapped, not cut short."""
        width = max(map(len, self.commands))
        headed = [
            (getattr(command, "rich_help_panel", None), name, command.help or "")
            for name, command in self.commands.items()
        ]
        for section in grouped(headed, lambda item: item[0]):
            with formatter.section(section[0][0] or "Commands"):
                rows = [(name.ljust(width), text.partition("\n\n")[0]) for _, name, text in section]
                formatter.write_dl(rows)


def new_app(help: str, **settings: Any) -> typer.Typer:
    """Create a program or a group of commands, with our style of help."""
    return typer.Typer(
        cls=_Commands,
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
        with _command_scope:
            code = app(list(arguments), prog_name=name, standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        code = 130
    except typer.TyperException as error:
        problem = scrubbed(error.format_message())  # it quotes what was typed
        output.error(f"{problem}\n`{name} -h` lists the commands and options.")
        code = 1
    except Exception as error:
        code = report_error(error)
    sys.exit(code or 0)


def report_error(error: Exception) -> int:
    """Print an error without its traceback, and return its exit code."""
    import logging  # here, to keep it out of every command's start-up

    logging.getLogger(__name__).debug("Traceback of the error:", exc_info=error)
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


def load_cluster() -> Cluster:
    """Read the config in the current directory, or else in $LLMB_INSTALL.

    If the install is shared, everything that the command then writes is accessible to its group.
    """
    cluster = read_cluster(find_config(), warn)
    _command_scope.enter_context(writing_in(cluster.config.llmb_install))
    return cluster
