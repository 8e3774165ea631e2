"""Summarising runs, and holding them against a baseline."""

from pathlib import Path

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.paths import user_path
from llmb_run.gate.baseline import Baseline, baseline_of
from llmb_run.gate.baseline_reader import read_baseline
from llmb_run.gate.compare import GateSettings, compare
from llmb_run.gate.evidence import RunSelection
from llmb_run.report.build import report_of as report_of
from llmb_run.report.filters import Filter
from llmb_run.report.model import Comparison, Report
from llmb_run.runs.archive import archived_records


def evidence_of(cluster: Cluster, chosen: Filter, warn: Warn) -> RunSelection:
    """An install's records as they are now."""
    return RunSelection.of_install(cluster, chosen, warn)


def judge(
    evidence: RunSelection, against: Path | Report, rules: GateSettings, warn: Warn
) -> Comparison:
    """Judge runs against a baseline's file, an archive or a report.

    The evidence's filter narrows the baseline too.
    """
    if not 0.01 <= rules.threshold <= 10:
        raise UserError(f"The threshold must be a ratio from 0.01 to 10, not {rules.threshold:g}.")
    chosen = evidence.chosen
    baseline = load_baseline(against, warn, chosen)
    kept = [item for item in baseline.configurations if chosen.admits(item.identity)]
    if not kept:
        name = against if isinstance(against, Path) else "the baseline"
        raise UserError(f"The filters leave no configuration of {name}. Loosen them.")
    if evidence.records.runs and not evidence.runs:
        warn("No run matches the filters. `llmb-run jobs --json` gives each one's tag and batch.")
    return compare(evidence, baseline, kept, rules, warn)


def load_baseline(source: Path | Report, warn: Warn, chosen: Filter | None = None) -> Baseline:
    """A report, its file or an archive as a baseline, of which `chosen` admits the needed part."""
    if isinstance(source, Report):
        return baseline_of(source, "This report")
    if source.suffix.lower() != ".zst":
        return read_baseline(user_path(source))
    # Tags, batches and times choose among the current runs, not among the baseline's.
    needed = chosen.by_identity() if chosen else Filter()
    with archived_records(source, warn) as records:
        if damaged := list(RunSelection(records, needed).damaged()):
            raise UserError(
                f"{source} cannot be a baseline, as {len(damaged)} of its records cannot be read. "
                f"To do without them, make one with `llmb-run report {source} --output FILE.json`."
            )
        report = report_of(RunSelection(records, Filter()))
    if report.unfinished:
        warn(f"{len(report.unfinished)} job(s) in {source} have no result, and set no reference.")
    return baseline_of(report, str(source))
