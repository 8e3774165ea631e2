"""Holding runs against a baseline."""

from collections.abc import Sequence
from pathlib import Path

from llmb_run.config.models import Warn
from llmb_run.contract.errors import UserError
from llmb_run.results.archive_reader import archived_records
from llmb_run.results.baseline import Baseline, baseline_of, read_baseline
from llmb_run.results.compare import compare
from llmb_run.results.filters import Filter
from llmb_run.results.model import Comparison, Report
from llmb_run.results.report import build_report
from llmb_run.runs.run import Run

DEFAULT_THRESHOLD = 0.95


def judge(
    runs: Sequence[Run], against: Path | Report, threshold: float, chosen: Filter, warn: Warn
) -> Comparison:
    """Judge runs against a baseline's file, an archive or a report.

    `chosen` is the filter that the runs have passed. It narrows the baseline too.
    """
    if not 0.01 <= threshold <= 10:
        raise UserError(f"The threshold must be a ratio from 0.01 to 10, not {threshold:g}.")
    baseline = _load(against, warn)
    kept = [item for item in baseline.configurations if chosen.admits(item.identity)]
    if not kept:
        name = against if isinstance(against, Path) else "the baseline"
        raise UserError(f"The filters leave no configuration of {name}. Loosen them.")
    narrowed = baseline.model_copy(update={"configurations": kept})
    verdicts, not_judged = compare(runs, narrowed, threshold)
    for configuration in not_judged:
        warn(f"Not judged, as the baseline has no such work: {configuration.label}")
    return Comparison(verdicts, threshold)


def _load(source: Path | Report, warn: Warn) -> Baseline:
    if isinstance(source, Report):
        return baseline_of(source, "This report")
    if source.suffix.lower() == ".zst":
        with archived_records(source, warn) as records:
            return baseline_of(build_report(records.runs), str(source))
    return read_baseline(source.expanduser())
