"""`llmb-run report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from llmb_run.cli import options
from llmb_run.cli.output import table, warn, write_output
from llmb_run.cli.run_selection import chosen_runs, parse_filter
from llmb_run.results.model import Report, Verdict
from llmb_run.results.render import tables
from llmb_run.results.render.formats import format_of, render
from llmb_run.results.report import build_report
from llmb_run.workflows.judge import DEFAULT_THRESHOLD, judge


def report(
    archive: options.Archive = None,
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    tag: options.Tags = None,
    batch: options.Batches = None,
    since: options.Since = None,
    form: Annotated[
        Literal["table", "json", "csv", "markdown", "html"] | None,
        Option("--format", case_sensitive=False, help="Default: by --output's ending, or a table."),
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")
    ] = None,
    baseline: Annotated[
        Path | None, Option("--baseline", metavar="FILE", help="Lead with the verdict against it.")
    ] = None,
    threshold: options.Threshold = DEFAULT_THRESHOLD,
    as_json: options.AsJson = False,
) -> None:
    """Summarise the runs by configuration. As JSON, this is a baseline for `compare`."""
    chosen = parse_filter(workload, model_size, dtype, scale, tag, batch, since)
    if as_json:
        form = "json"
    elif form is None and output:
        form = format_of(output)
    with chosen_runs(archive, chosen) as runs:
        content = build_report(runs)
        verdicts = judge(runs, baseline, threshold, chosen, warn).verdicts if baseline else []
        if not content.configurations:
            warn("There is no valid run to report.")
        if form is None or form == "table":
            text = _as_text(content, verdicts)
        else:
            text = render(form, content, verdicts, runs)
    write_output(text, output)


def _as_text(content: Report, verdicts: Sequence[Verdict]) -> str:
    def laid_out(figures: tables.Table) -> str:
        return table(figures.header, figures.rows)

    parts = []
    if verdicts:
        parts.append(laid_out(tables.verdict_table(verdicts)))
    parts.append(laid_out(tables.configuration_table(content)))
    for title, figures in tables.further_tables(content).items():
        parts.append(f"{title}:\n{laid_out(figures)}")
    if notes := [*tables.report_notes(content), *tables.verdict_notes(verdicts)]:
        parts.append("\n".join(notes))
    return "\n\n".join(parts) + "\n"
