"""`llmb-run history`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from llmb_run.cli import options
from llmb_run.cli.context import load_cluster
from llmb_run.cli.terminal.output import table, warn, write_output
from llmb_run.contract.paths import format_by_ending, output_path
from llmb_run.render.formats import TABLE_SUFFIXES
from llmb_run.report.filters import Filter
from llmb_run.watch.history.formats import FORMAT_BY_SUFFIX, render_history
from llmb_run.watch.history.load import history_of, history_of_archive
from llmb_run.watch.history.model import History
from llmb_run.watch.history.tables import Axis, history_notes, history_tables

_Format = Literal["table", "json", "csv", "html"]
_FORMAT_BY_SUFFIX: dict[str, _Format] = {**FORMAT_BY_SUFFIX, **TABLE_SUFFIXES}


def history(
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
    as_json: options.AsJson = False,
) -> None:
    """Show each configuration and node night by night, and date the lasting changes."""
    chosen = Filter.parse(workload, model_size, dtype, scale, tag, batch, since, until)
    output = output_path(output) if output else None
    if as_json:
        form = "json"
    elif form is None and output:
        form = format_by_ending(output, _FORMAT_BY_SUFFIX, ", or give --format")
    if archive is None:
        content = history_of(load_cluster(), chosen, warn)
    else:
        content = history_of_archive(archive, chosen, warn)
    if not content.runs and not content.nodes:
        warn("There is no run to show. `llmb-run jobs` lists them all.")
    if form is None or form == "table":
        write_output(_as_text(content), output)
    else:
        write_output(render_history(form, content), output)


def _as_text(content: History) -> str:
    axis = Axis(content)
    parts = [
        f"{title}:\n{table(figures.header, figures.rows)}\n"
        for title, figures in history_tables(content, axis).items()
    ]
    notes = [axis.legend] if axis.nights else []
    notes += history_notes(content)
    return "\n".join([*parts, *notes, ""])
