"""Writing what the Python interface gives to a file, in the format of the file's ending."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from llmb_run.config.models import Warn
from llmb_run.contract.files import write_output_file
from llmb_run.contract.paths import format_by_ending, output_path
from llmb_run.results.evidence import Evidence
from llmb_run.results.history.model import History
from llmb_run.results.model import Report, Verdict
from llmb_run.results.render.formats import FORMAT_BY_SUFFIX, PROMETHEUS_SUFFIX, render
from llmb_run.results.render.history_formats import FORMAT_BY_SUFFIX as HISTORY_FORMATS
from llmb_run.results.render.history_formats import render_history
from llmb_run.workflows.export import prometheus_text, write_textfile
from llmb_run.workflows.referrers import remember


def write_report(
    output: str | Path,
    report: Report,
    evidence: Evidence,
    warn: Warn,
    verdicts: Sequence[Verdict] = (),
    max_age: timedelta | None = None,
) -> None:
    """Write what `report -o` would."""
    path = output_path(output)
    form = format_by_ending(path, {**FORMAT_BY_SUFFIX, PROMETHEUS_SUFFIX: None})
    if form is None:
        write_textfile(path, prometheus_text(evidence, verdicts, max_age, warn))
    else:
        write_output_file(path, render(form, report, verdicts, evidence.runs))
        if form == "json":
            remember(evidence.store, "baseline", path, warn)


def write_history(output: str | Path, history: History) -> None:
    """Write what `history -o` would."""
    path = output_path(output)
    form = format_by_ending(path, HISTORY_FORMATS)
    write_output_file(path, render_history(form, history))
