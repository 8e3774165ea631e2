"""What `report` and `compare` do, for both the commands and the Python interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import Warn
from llmb_run.contract.files import write_output_file
from llmb_run.contract.paths import user_path
from llmb_run.gate.compare import GateSettings, compare
from llmb_run.gate.document import JudgedReportDocument
from llmb_run.gate.published import PUBLISHED, compare_with_published
from llmb_run.render.document import PagePart
from llmb_run.render.formats import Format, render
from llmb_run.report.build import report_of
from llmb_run.report.documents.document import ReportDocument
from llmb_run.report.filters import Filter
from llmb_run.report.model import Comparison, Report
from llmb_run.report.published import with_published
from llmb_run.report.selection import RunSelection
from llmb_run.runs.archive import archived_records
from llmb_run.storage.prune.referrers import remember

FILE_FORMATS: tuple[Format, ...] = ("json", "csv", "markdown", "html", "prometheus")


@contextmanager
def selected_runs(source: Cluster | Path, chosen: Filter, warn: Warn) -> Iterator[RunSelection]:
    """Select runs from an install, or from an archive that stays unpacked inside the context."""
    if isinstance(source, Path):
        with archived_records(source, warn) as records:
            yield RunSelection(records, chosen)
    else:
        yield RunSelection.of_install(source, chosen, warn)


class Reporting:
    """Summarises selected runs, compares them with a baseline if asked, and writes the result."""

    def __init__(self, selection: RunSelection, settings: GateSettings, warn: Warn) -> None:
        self._selection = selection
        self._settings = settings
        self._warn = warn
        self._comparison: Comparison | None = None

    def compare(self, baseline: Path | Report | str) -> Comparison:
        """Compare the runs with a baseline. Call this first, for the output to have verdicts.

        Text is a file's name, or else the word `published`.
        """
        selection = self._selection
        if baseline == PUBLISHED:
            comparison = compare_with_published(selection, self._settings, self._warn)
        else:
            against = baseline if isinstance(baseline, Report) else user_path(baseline)
            comparison = compare(selection, against, self._settings, self._warn)
            self.remember_baseline(against)
        report = with_published(comparison.report, selection.runs)
        self._comparison = replace(comparison, report=report)
        return self._comparison

    @cached_property
    def report(self) -> Report:
        if self._comparison is not None:
            return self._comparison.report
        return with_published(report_of(self._selection), self._selection.runs)

    def document(self) -> ReportDocument:
        parts = self.report, self._selection.runs, self._trends
        if self._comparison is None:
            return ReportDocument(*parts)
        return JudgedReportDocument(*parts, self._comparison.verdicts)

    def text(self, form: Format) -> str:
        if form != "prometheus":
            return render(self.document(), form)
        from llmb_run.watch.prometheus.exposition import prometheus_text  # slow to import

        verdicts = [] if self._comparison is None else self._comparison.verdicts
        return prometheus_text(self._selection, verdicts, self._settings.max_age_s, self._warn)

    def write(self, path: Path, form: Format) -> None:
        if form == "prometheus":
            from llmb_run.watch.prometheus.exposition import write_textfile  # slow to import

            write_textfile(path, self.text(form))
        else:
            write_output_file(path, self.text(form))
        if form == "json":
            self.remember_baseline(path)

    def remember_baseline(self, baseline: Path | Report | None) -> None:
        """Record a baseline's file, so that `prune` keeps what it refers to."""
        remember(self._selection.store, "baseline", baseline, self._warn)

    def _trends(self) -> Sequence[PagePart]:
        from llmb_run.watch.history.documents.document import trend_sections  # slow to import

        return trend_sections(self._selection.runs)
