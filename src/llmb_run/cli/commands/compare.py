"""`llmb-run compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmb_run.cli import options, sources
from llmb_run.cli.output import print_json, print_out, table, write_output
from llmb_run.results import tables
from llmb_run.results.compare import PASS
from llmb_run.results.filters import Filter


def compare(
    baseline: Annotated[
        Path, Option("--baseline", metavar="FILE", help="A report's JSON, or an archive.")
    ],
    archive: sources.Archive = None,
    threshold: sources.Threshold = 0.95,
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    since: options.Since = None,
    junit: Annotated[
        Path | None, Option("--junit", metavar="FILE", help="Also write JUnit XML, for CI.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Judge the runs against a baseline. Exits with 3 unless every configuration passes."""
    chosen = Filter(workload, model_size, dtype, scale, since=since)
    with sources.runs_of(archive) as runs:
        verdicts = sources.verdicts_of(chosen.applied(runs), baseline, threshold, chosen)
    passed = sum(verdict["verdict"] == PASS for verdict in verdicts)
    if junit:
        write_output(tables.as_junit(verdicts), junit)
    if as_json:
        print_json(verdicts)
    else:
        ending = f"{passed} of {len(verdicts)} pass at a threshold of {threshold:g}."
        print_out(
            "\n".join(
                [table(*tables.verdict_table(verdicts)), "", *tables.remarks(verdicts), ending]
            )
        )
    raise typer.Exit(0 if passed == len(verdicts) else 3)
