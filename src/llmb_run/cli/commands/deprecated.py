"""Deprecated forms of `submit`. In these, -d means --dry-run."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from llmb_run.cli import options
from llmb_run.cli.commands.submit import submit
from llmb_run.cli.terminal.output import warn

_DryRun = Annotated[
    bool, Option("-d", "--dryrun", "--dry-run", help="List the jobs without submitting them.")
]
_SHORT = {"workload": "-w", "model_size": "-s", "file": "-f", "repeats": "-r", "profile": "-p"}


def single(
    workload: Annotated[str, Option("-w", "--workload", metavar="KEY", help="The workload.")],
    model_size: Annotated[
        str, Option("-s", "--model-size", "--model_size", metavar="SIZE", help="Model size.")
    ],
    dtype: Annotated[str, Option("--dtype", metavar="DTYPE", help="Data type, such as bf16.")],
    scale: Annotated[str, Option("--scale", metavar="N", help="Number of devices.")],
    profile: options.Profile = False,
    dry_run: _DryRun = False,
    force: Annotated[bool, Option("-f", "--force", help="Has no effect.")] = False,
) -> None:
    """Deprecated: use `submit`."""
    _forward(
        "single",
        workload=workload,
        model_size=model_size,
        dtype=dtype,
        scale=scale,
        profile=profile,
        dry_run=dry_run,
    )


def bulk(
    file: Annotated[Path, Argument(metavar="FILE", help="A YAML or text job file.")],
    dry_run: _DryRun = False,
) -> None:
    """Deprecated: use `submit -f`."""
    _forward("bulk", file=file, dry_run=dry_run)


def submit_all(
    workloads: Annotated[
        str | None, Option("-w", "--workloads", metavar="KEYS", help="Comma-separated workloads.")
    ] = None,
    scales: Annotated[
        str | None, Option("--scales", metavar="N,...", help="Comma-separated device counts.")
    ] = None,
    max_scale: options.MaxScale = None,
    min_scale: options.MinScale = False,
    dtype: Annotated[
        str | None, Option("--dtype", metavar="DTYPES", help="Comma-separated data types.")
    ] = None,
    repeats: options.Repeats = 1,
    profile: options.Profile = False,
    nice: options.Nice = None,
    dry_run: _DryRun = False,
) -> None:
    """Deprecated: use `submit --max-scale`."""
    _forward(
        "submit-all",
        workload=workloads,
        scale=scales,
        max_scale=max_scale,
        min_scale=min_scale,
        dtype=dtype,
        repeats=None if repeats == 1 else repeats,
        profile=profile,
        nice=nice,
        dry_run=dry_run,
    )


def _forward(old: str, **arguments: Any) -> None:
    """Print the equivalent `submit` command, and run it."""
    given = {
        name: value for name, value in arguments.items() if value is not None and value is not False
    }
    words = ["llmb-run", "submit"]
    for name, value in given.items():
        words.append(_SHORT.get(name, "--" + name.replace("_", "-")))
        if value is not True:
            words.append(str(value))
    warn(f"`{old}` is deprecated. Use: {shlex.join(words)}")
    submit(**given)
