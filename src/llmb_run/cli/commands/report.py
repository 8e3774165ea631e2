"""`llmb-run report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from llmb_run.api.judging import judge
from llmb_run.cli import options
from llmb_run.cli.run_selection import chosen_evidence
from llmb_run.cli.terminal.output import print_err, table, warn, write_output
from llmb_run.contract.errors import UserError
from llmb_run.contract.paths import format_by_ending, output_path
from llmb_run.gate.compare import DEFAULT_THRESHOLD, GateSettings
from llmb_run.gate.evidence import RunSelection
from llmb_run.gate.judge import report_of
from llmb_run.render import tables
from llmb_run.render.formats import (
    FORMAT_BY_SUFFIX,
    PROMETHEUS_SUFFIX,
    TABLE_SUFFIXES,
    render,
)
from llmb_run.report.filters import Filter, parse_max_age
from llmb_run.report.model import Report, Verdict
from llmb_run.storage.prune.referrers import remember

_Format = Literal["table", "json", "csv", "markdown", "html", "prometheus"]
_FORMAT_BY_SUFFIX: dict[str, _Format] = {
    **FORMAT_BY_SUFFIX,
    PROMETHEUS_SUFFIX: "prometheus",
    **TABLE_SUFFIXES,
}


def report(
    archive: options.Archive = None,
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    tag: options.Tags = None,
    batch: options.Batches = None,
    since: options.Since = None,
    until: options.Until = None,
    form: Annotated[
        _Format | None,
        Option("--format", case_sensitive=False, help="Default: by --output's ending, or a table."),
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")
    ] = None,
    baseline: Annotated[
        Path | None, Option("--baseline", metavar="FILE", help="Lead with the verdict against it.")
    ] = None,
    threshold: options.Threshold = DEFAULT_THRESHOLD,
    all_runs: options.AllRuns = False,
    max_age: options.MaxAge = None,
    as_json: options.AsJson = False,
) -> None:
    """Summarise the runs by configuration. As JSON, this is a baseline for `compare`."""
    chosen = Filter.parse(workload, model_size, dtype, scale, tag, batch, since, until)
    rules = GateSettings(threshold, all_runs, parse_max_age(max_age))
    output = output_path(output) if output else None
    if as_json:
        form = "json"
    elif form is None and output:
        form = format_by_ending(output, _FORMAT_BY_SUFFIX, ", or give --format")
    if baseline is None and max_age is not None and form != "prometheus":
        raise UserError("--max-age is a rule of the gate. Give --baseline too, or use --since.")
    with chosen_evidence(archive, chosen) as evidence:
        if form == "prometheus":
            _export(evidence, baseline, rules, output)
            return
        verdicts: list[Verdict] = []
        if baseline is None:
            content = report_of(evidence)
        else:
            comparison = judge(evidence, baseline, rules, warn)
            content = comparison.report
            verdicts = comparison.verdicts
        selected = chosen.with_acceptance().apply(evidence.records.runs)
        if hidden := len(selected) - len(evidence.runs):
            print_err(f"{hidden} run(s) of `accept` or `tune` are left out. --tag shows them.")
        if not content.configurations:
            warn("There is no valid run to report.")
        if form is None or form == "table":
            text = _as_text(content, verdicts)
        else:
            text = render(form, content, verdicts, evidence.runs)
    write_output(text, output)
    if form == "json":
        remember(evidence.store, "baseline", output or _redirected_to(text), warn)


def _redirected_to(text: str) -> Path | None:
    """Standard output, if it is a file that holds this text alone, as after `> base.json`."""
    path = Path("/dev/stdout")
    return path if path.is_file() and path.stat().st_size == len(text.encode()) else None


def _export(
    evidence: RunSelection, baseline: Path | None, rules: GateSettings, output: Path | None
) -> None:
    # prometheus_client is slow to import.
    from llmb_run.watch.prometheus.export import prometheus_text, write_textfile

    verdicts = judge(evidence, baseline, rules, warn).verdicts if baseline else []
    text = prometheus_text(evidence, verdicts, rules.max_age, warn)
    if output is None:
        write_output(text, None)
        return
    write_textfile(output, text)
    print_err(f"Wrote {output}")
    if output.is_file() and output.suffix != PROMETHEUS_SUFFIX:
        warn(f"node-exporter reads only files that end in {PROMETHEUS_SUFFIX}.")


def _as_text(content: Report, verdicts: Sequence[Verdict]) -> str:
    def laid_out(figures: tables.Table) -> str:
        return table(figures.header, figures.rows)

    parts = []
    if verdicts:
        parts.append(laid_out(tables.verdict_table(verdicts)))
    if content.before:
        for title, figures in tables.main_tables(content).items():
            parts.append(f"{title}:\n{laid_out(figures)}")
    else:
        parts.append(laid_out(tables.configuration_table(content)))
    for title, figures in tables.further_tables(content).items():
        parts.append(f"{title}:\n{laid_out(figures)}")
    if notes := tables.all_notes(content, verdicts):
        parts.append("\n".join(notes))
    return "\n\n".join(parts) + "\n"
