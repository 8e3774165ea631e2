"""`llmb-run archive`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from llmb_run.cli.app import load_cluster
from llmb_run.cli.terminal.output import print_out, warn
from llmb_run.storage.archive import make_archive


def archive(
    output: Annotated[
        Path | None,
        Option(
            "-o", "--output", metavar="PATH", help="The .tar.zst to write. Default: in the install."
        ),
    ] = None,
) -> None:
    """Pack the run records and logs into one file.

    Checkpoints, traces and secrets are left out.
    """
    path, count = make_archive(load_cluster(), output, warn)
    print_out(f"Archived {count} files in {path}")
