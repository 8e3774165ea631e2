"""`llmb-run compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from llmb_run.api.judging import judge
from llmb_run.cli import options
from llmb_run.cli.run_selection import chosen_evidence
from llmb_run.cli.terminal.output import print_json, print_out, table, warn, write_output
from llmb_run.gate.compare import DEFAULT_THRESHOLD, GateSettings
from llmb_run.render import tables
from llmb_run.render.junit import as_junit
from llmb_run.report.filters import Filter, parse_max_age
from llmb_run.report.model import Comparison


def compare(
    baseline: Annotated[
        Path, Option("--baseline", metavar="FILE", help="A report's JSON, or an archive.")
    ],
    archive: options.Archive = None,
    threshold: options.Threshold = DEFAULT_THRESHOLD,
    all_runs: options.AllRuns = False,
    max_age: options.MaxAge = None,
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    tag: options.Tags = None,
    batch: options.Batches = None,
    since: options.Since = None,
    until: options.Until = None,
    junit: Annotated[
        Path | None, Option("--junit", metavar="FILE", help="Also write JUnit XML, for CI.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Judge the latest runs against a baseline. Exits with 3 unless all configurations pass."""
    chosen = Filter.parse(workload, model_size, dtype, scale, tag, batch, since, until)
    rules = GateSettings(threshold, all_runs, parse_max_age(max_age))
    with chosen_evidence(archive, chosen) as evidence:
        comparison = judge(evidence, baseline, rules, warn)
    if junit:
        write_output(as_junit(comparison), junit)
    if as_json:
        print_json(comparison.verdicts)
    else:
        print_out(_as_text(comparison))
    raise typer.Exit(0 if comparison.passed else 3)


def _as_text(comparison: Comparison) -> str:
    verdicts = comparison.verdicts
    figures = tables.verdict_table(verdicts)
    passed = [verdict for verdict in verdicts if verdict.verdict == "pass"]
    total = f"{len(passed)} of {len(verdicts)} pass at a threshold of {comparison.threshold:g}."
    notes = tables.gate_notes(comparison)
    return "\n".join([table(figures.header, figures.rows), "", *notes, total])
