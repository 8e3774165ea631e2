"""The `llmb-run` program."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from llmb_run import __version__
from llmb_run.cli.app import new_app, run_app
from llmb_run.cli.terminal import output

# By heading in the help: each command's module, and its function or group of subcommands.
_SECTIONS = {
    "Set up and test a cluster": {
        "doctor": "doctor.doctor",
        "accept": "accept.accept",
        "health": "health.health",
        "examples": "watch.examples",
        "cluster": "cluster.app",
    },
    "Run benchmarks": {
        "list": "listing.list_workloads",
        "submit": "submit.submit",
        "exemplar": "exemplar.exemplar",
        "tune": "tune.tune",
        "jobs": "jobs.app",
    },
    "Analyse results": {
        "report": "report.report",
        "compare": "compare.compare",
        "triage": "watch.triage",
        "history": "history.history",
        "estimate": "estimate.estimate",
    },
    "Manage storage": {"archive": "archive.archive", "prune": "prune.prune"},
    "Deprecated": {
        "single": "deprecated.single",
        "bulk": "deprecated.bulk",
        "submit-all": "deprecated.submit_all",
    },
}
_COMMANDS = {
    name: (heading, place)
    for heading, places in _SECTIONS.items()
    for name, place in places.items()
}


def _show_version(wanted: bool) -> None:
    if wanted:
        output.print_out(f"llmb-run {__version__}")
        raise typer.Exit


def _global_options(
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Print debug messages.")] = False,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    if verbose:
        import logging  # here, to keep it out of every command's start-up

        logging.basicConfig(format="DEBUG: %(message)s")
        logging.getLogger("llmb_run").setLevel(logging.DEBUG)


def build_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """Build the program. Loading only the requested command halves the start-up time."""
    asked = next((word for word in arguments if word not in ("-v", "--verbose")), None)
    app = new_app(
        "Test a GPU cluster with LLM benchmarks, and find the parts that are faulty or slow.",
        add_completion=asked not in _COMMANDS,
    )
    app.callback()(_global_options)
    names = [asked] if asked in _COMMANDS else list(_COMMANDS)
    for name in names:
        heading, place = _COMMANDS[name]
        module, attribute = place.split(".")
        command = getattr(import_module(f"llmb_run.cli.commands.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=heading)
        else:
            app.command(name, rich_help_panel=heading)(command)
    return app


def main() -> None:
    """Run `llmb-run` with this process's arguments."""
    # Imports and thousands of records would trigger the garbage collector often, for no gain.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    run_app(build_app(sys.argv[1:]), "llmb-run", sys.argv[1:])
