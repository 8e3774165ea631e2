"""`llmb-run exemplar`."""

from typing import Annotated

from typer import Option

from llmb_run.api.planning import plan_exemplar
from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.commands.submit import dispatch
from llmb_run.cli.terminal.output import warn


def exemplar(
    repeats: Annotated[
        int | None,
        Option(
            "-r",
            "--repeats",
            min=1,
            metavar="N",
            help="Run each job N times. Default: the suite's.",
        ),
    ] = None,
    tag: options.NewTag = None,
    dry_run: options.DryRun = False,
    wait: options.Wait = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
) -> None:
    """Submit the certification suite."""
    cluster = load_cluster()
    mode = options.SubmitMode(
        dry_run=dry_run,
        wait=wait,
        resume=resume,
        as_json=as_json,
        tag=tag,
        heading="Exemplar Certification Jobs",
    )
    dispatch(plan_exemplar(cluster, repeats, warn), cluster, mode)
