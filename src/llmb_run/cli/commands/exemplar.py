"""`llmb-run exemplar`."""

from typing import Annotated

from typer import Option

from llmb_run.cli import options
from llmb_run.cli.context import load_cluster
from llmb_run.cli.dispatch import Mode, dispatch
from llmb_run.cli.output import warn
from llmb_run.config.catalog import Catalog
from llmb_run.planning.exemplar import exemplar_entries
from llmb_run.planning.flags import Flags
from llmb_run.planning.planner import Planner


def exemplar(
    repeats: Annotated[
        int | None,
        Option(
            "-r", "--repeats", min=1, metavar="N", help="Runs of each job, in place of the suite's."
        ),
    ] = None,
    dry_run: options.DryRun = False,
    wait: options.Wait = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
) -> None:
    """Submit the certification suite."""
    cluster = load_cluster()
    catalog = Catalog(cluster, warn)
    jobs = Planner(cluster, catalog, Flags(), warn).plan(exemplar_entries(catalog, repeats, warn))
    heading = "Exemplar Certification Jobs"
    dispatch(
        jobs, cluster, Mode(dry_run, wait=wait, resume=resume, as_json=as_json, heading=heading)
    )
