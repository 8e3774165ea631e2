"""The help of both programs."""

import re

import pytest
import typer.main

from llmb_run.cli import install as installer
from llmb_run.cli.main import build_app


def commands_of(command, words=()):
    """Yield the command and all those under it, each with the words that call it."""
    yield words, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands_of(child, (*words, name))


def test_the_commands_are_grouped_by_task_with_the_deprecated_ones_last(install):
    out = install().call("--help").out
    sections = {
        heading: re.findall(r"^  (\w[\w-]*) ", body, re.M)
        for heading, body in re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", out, re.M)
    }
    assert list(sections.items())[1:] == [
        ("Set up and test a cluster", ["doctor", "accept", "health", "examples", "cluster"]),
        ("Run benchmarks", ["list", "submit", "exemplar", "tune", "jobs"]),
        ("Analyse results", ["report", "compare", "triage", "history", "estimate"]),
        ("Manage storage", ["archive", "prune"]),
        ("Deprecated", ["single", "bulk", "submit-all"]),
    ]


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_no_summary_is_cut_short(install, columns):
    site = install()
    program = typer.main.get_command(build_app())
    groups = [(words, item) for words, item in commands_of(program) if hasattr(item, "commands")]
    assert [words for words, _ in groups] == [(), ("cluster",), ("jobs",)]
    for words, group in groups:
        out = site.call("", *words, "--help", env={"COLUMNS": str(columns)}).out
        assert max(map(len, out.splitlines())) <= columns
        for name, command in group.commands.items():
            summary = command.help.partition("\n\n")[0]
            assert summary.endswith(".")
            # A line may break at a hyphen.
            assert "".join([name, *summary.split()]) in "".join(out.split())


@pytest.mark.parametrize("app", [build_app(), installer.app], ids=["llmb-run", "llmb-install"])
def test_every_command_option_and_argument_has_help(app):
    for words, command in commands_of(typer.main.get_command(app)):
        assert command.help, words
        assert [param.name for param in command.params if not param.help] == [], words
