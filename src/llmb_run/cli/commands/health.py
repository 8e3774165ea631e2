"""`llmb-run health`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmb_run.cli import options
from llmb_run.cli.terminal.output import coloured, print_json, print_out
from llmb_run.contract.errors import UserError
from llmb_run.health.check import DEFAULT_LIMIT_S, NodeHealth, check_node
from llmb_run.health.mounts import NeededMount

_MAX_LIMIT_S = 600
_SEVERITY_WIDTH = 6


def health(
    install: Annotated[
        str | None,  # not a Path, which typer would look at, and so hang on a hung mount
        Option(
            metavar="DIR",
            help="Compare the node with its last acceptance in this install. Default: the "
            "current directory or $LLMB_INSTALL, if it is one.",
        ),
    ] = None,
    mount: Annotated[
        list[str] | None,
        Option(
            metavar="DIR[:ro]",
            help="Fail the node if this mount point has a fault. Repeatable.",
        ),
    ] = None,
    warn_only: Annotated[
        list[str] | None,
        Option(metavar="CHECK", help="Turn this check's faults into warnings. Repeatable."),
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="Give up on checks that take longer than this.")
    ] = DEFAULT_LIMIT_S,
    as_json: options.AsJson = False,
) -> None:
    """Check this node's GPUs, ports and mounts in seconds.

    It exits with 3 if the node has a fault, and otherwise with 0. It puts no load on the node,
    and needs no install.
    """
    if not 0 < timeout <= _MAX_LIMIT_S:
        raise UserError(f"--timeout must be above 0 and at most {_MAX_LIMIT_S}, not {timeout:g}.")
    needed = [NeededMount.parse(text) for text in mount or ()]
    result = check_node(Path(install) if install else None, needed, warn_only or (), timeout)
    if as_json:
        print_json(result)
    else:
        _print(result)
    if result.verdict == "fail":
        raise typer.Exit(3)


def _print(result: NodeHealth) -> None:
    for finding in result.findings:
        severity = coloured(finding.severity, _SEVERITY_WIDTH)
        print_out(f"{severity}[{finding.check}] {finding.message} {finding.action or ''}".rstrip())
    for subject, reason in result.not_checked.items():
        print_out(f"Not checked: {subject} ({reason.rstrip('.')})")
    failures = sum(finding.severity == "fail" for finding in result.findings)
    compared = f", compared with {result.acceptance}" if result.acceptance else ""
    print_out(
        f"{result.node}: {coloured(result.verdict.upper(), 0)}. {failures} fault(s) and "
        f"{len(result.findings) - failures} warning(s); read {len(result.gpus)} GPU(s){compared}."
    )
