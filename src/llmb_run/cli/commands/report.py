"""`llmb-run report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from llmb_run.cli import options, sources
from llmb_run.cli.output import table, warn, write_output
from llmb_run.contract.files import Json, to_json
from llmb_run.results import tables
from llmb_run.results.filters import Filter
from llmb_run.results.report import build_report, findings

_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".htm": "html"}


def report(
    archive: sources.Archive = None,
    workload: options.Workload = None,
    model_size: options.ModelSize = None,
    dtype: options.Dtype = None,
    scale: options.Scale = None,
    since: options.Since = None,
    style: Annotated[
        Literal["table", "json", "csv", "markdown", "html"] | None,
        Option("--format", case_sensitive=False, help="Default: by --output's ending, or a table."),
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")
    ] = None,
    baseline: Annotated[
        Path | None, Option("--baseline", metavar="FILE", help="Lead with the verdict against it.")
    ] = None,
    threshold: sources.Threshold = 0.95,
    as_json: options.AsJson = False,
) -> None:
    """Summarise the runs by configuration. As JSON, this is a baseline for `compare`."""
    chosen = Filter(workload, model_size, dtype, scale, since=since)
    form = "json" if as_json else style or _BY_SUFFIX.get(output.suffix.lower() if output else "")
    with sources.runs_of(archive) as everything:
        runs = chosen.applied(everything)
        content = build_report(runs)
        verdicts = sources.verdicts_of(runs, baseline, threshold, chosen) if baseline else []
        if not content["configurations"]:
            warn("There is no valid run to report.")
        if form == "html":
            from llmb_run.results.page import as_html

            text = as_html(content, verdicts, runs)
        elif form == "json":
            text = to_json(content | ({"verdicts": verdicts} if baseline else {}), indent=2) + "\n"
        elif form == "csv":
            text = tables.as_csv(content)
        else:
            text = (tables.as_markdown if form == "markdown" else _as_text)(content, verdicts)
    write_output(text, output)


def _as_text(content: Json, verdicts: Sequence[Json]) -> str:
    parts = [table(*tables.verdict_table(verdicts))] if verdicts else []
    parts.append(table(*tables.configuration_table(content)))
    parts += [
        f"{title}:\n{table(*rows)}" for title, rows in tables.left_out_tables(content).items()
    ]
    parts.append("\n".join([*findings(content), *tables.changes(verdicts)]))
    return "\n\n".join(filter(None, parts)) + "\n"
