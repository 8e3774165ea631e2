"""`llmb-run compare`."""

from typing import Annotated

import typer
from typer import Option

from llmb_run.api.reporting import Reporting, selected_runs
from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.filters import RunFilter
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.documents import show
from llmb_run.cli.terminal.output import warn
from llmb_run.gate.compare import DEFAULT_THRESHOLD, GateSettings
from llmb_run.gate.document import ComparisonDocument


@with_option_groups
def compare(
    baseline: Annotated[
        str,
        Option(
            "--baseline",
            metavar="FILE",
            help="Compare with this JSON report or archive. For NVIDIA's recipes, `published` "
            "compares with NVIDIA's figures.",
        ),
    ],
    archive: options.Archive = None,
    threshold: options.Threshold = DEFAULT_THRESHOLD,
    all_runs: options.AllRuns = False,
    max_age: options.MaxAge = None,
    *,
    chosen: RunFilter,
    junit: options.Junit = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare the latest runs with a baseline.

    Exits with 3 unless every configuration passes.
    """
    settings = GateSettings.parse(threshold, all_runs, max_age)
    with selected_runs(archive or load_cluster(), chosen, warn) as selection:
        comparison = Reporting(selection, settings, warn).compare(baseline)
        document = ComparisonDocument(comparison, selection.runs)
    if junit:
        show(document, "junit", junit)
    show(document, "json" if as_json else "table")
    raise typer.Exit(0 if comparison.passed else 3)
