"""The formats in which a report can be stored."""

from collections.abc import Sequence
from typing import Literal

from llmb_run.contract.files import to_json
from llmb_run.render.markdown import as_markdown
from llmb_run.render.spreadsheet import as_csv
from llmb_run.report.model import Report, Verdict
from llmb_run.runs.run import Run

Format = Literal["json", "csv", "markdown", "html"]
FORMAT_BY_SUFFIX: dict[str, Format] = {
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
}
# The endings that get a command's own table. /dev/stdout has none.
TABLE_SUFFIXES: dict[str, Literal["table"]] = {".txt": "table", ".log": "table", "": "table"}
# A file for Prometheus is no report: it has the latest results, by `watch.prometheus`.
PROMETHEUS_SUFFIX = ".prom"


def render(form: Format, report: Report, verdicts: Sequence[Verdict], runs: Sequence[Run]) -> str:
    """The report of these runs as text, led by the verdicts if there are any."""
    if form == "html":
        from llmb_run.render.page import as_html  # jinja2 is slow to import

        return as_html(report, verdicts, runs)
    if form == "csv":
        return as_csv(report, verdicts)
    if form == "markdown":
        return as_markdown(report, verdicts)
    content = {**vars(report), "verdicts": verdicts} if verdicts else report
    return to_json(content, indent=2) + "\n"
