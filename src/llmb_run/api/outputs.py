"""Writing what the Python interface gives to a file, in the format of the file's ending."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from llmb_run.contract.errors import Warn
from llmb_run.contract.files import write_output_file
from llmb_run.contract.paths import format_by_ending, output_path
from llmb_run.gate.evidence import RunSelection
from llmb_run.render.formats import FORMAT_BY_SUFFIX, PROMETHEUS_SUFFIX, render
from llmb_run.report.model import Report, Verdict
from llmb_run.storage.prune.referrers import remember
from llmb_run.watch.history.formats import FORMAT_BY_SUFFIX as HISTORY_FORMATS
from llmb_run.watch.history.formats import render_history
from llmb_run.watch.history.model import History
from llmb_run.watch.prometheus.export import prometheus_text, write_textfile


def write_report(
    output: str | Path,
    report: Report,
    evidence: RunSelection,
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
