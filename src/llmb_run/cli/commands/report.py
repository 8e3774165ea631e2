"""`llmb-run report`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from llmb_run.api.reporting import FILE_FORMATS, Reporting, selected_runs
from llmb_run.cli import options
from llmb_run.cli.app import load_cluster
from llmb_run.cli.filters import RunFilter
from llmb_run.cli.options import with_option_groups
from llmb_run.cli.terminal.documents import chosen_output, show
from llmb_run.cli.terminal.output import print_err, warn
from llmb_run.contract.errors import UserError
from llmb_run.gate.compare import DEFAULT_THRESHOLD, GateSettings

_Format = Literal["table", "json", "csv", "markdown", "html", "prometheus"]


@with_option_groups
def report(
    archive: options.Archive = None,
    *,
    chosen: RunFilter,
    requested_format: Annotated[_Format | None, options.FORMAT] = None,
    output: options.Output = None,
    baseline: Annotated[
        Path | None,
        Option("--baseline", metavar="FILE", help="Also show the verdicts against this baseline."),
    ] = None,
    threshold: options.Threshold = DEFAULT_THRESHOLD,
    all_runs: options.AllRuns = False,
    max_age: options.MaxAge = None,
    as_json: options.AsJson = False,
) -> None:
    """Summarise the runs by configuration.

    Save the report as JSON to use it as a baseline for `compare`.
    """
    settings = GateSettings.parse(threshold, all_runs, max_age)
    output, form = chosen_output(output, requested_format, as_json, FILE_FORMATS)
    if baseline is None and max_age is not None and form != "prometheus":
        raise UserError("--max-age applies only to a comparison. Add --baseline, or use --since.")
    with selected_runs(archive or load_cluster(), chosen, warn) as selection:
        reporting = Reporting(selection, settings, warn)
        if baseline:
            reporting.compare(baseline)
        if form != "prometheus":
            every_run = chosen.with_acceptance().apply(selection.records.runs)
            if hidden := len(every_run) - len(selection.runs):
                print_err(f"{hidden} run(s) of `accept` or `tune` are left out. --tag shows them.")
            if not reporting.report.configurations:
                warn("There is no valid run to report.")
        if output:
            reporting.write(output, form)
            print_err(f"Wrote {output}")
            if form == "prometheus" and output.is_file() and output.suffix != ".prom":
                warn("node-exporter reads only files that end in .prom.")
        elif form == "table":
            show(reporting.document(), form)
        else:
            text = reporting.text(form)
            print(text, end="", flush=True)
            if form == "json":
                reporting.remember_baseline(_redirected_to(text))


def _redirected_to(text: str) -> Path | None:
    """Return stdout's path if it is a file that has only this text, as after `> base.json`."""
    path = Path("/dev/stdout")
    return path if path.is_file() and path.stat().st_size == len(text.encode()) else None
