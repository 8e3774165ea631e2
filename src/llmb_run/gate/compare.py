"""The gate's entry point: choose the runs, apply the rules, and put the comparison together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from llmb_run.config.durations import duration_flag
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.text import first_few
from llmb_run.gate.baseline import MeasurementReference, Reference
from llmb_run.gate.baseline_reader import load_baseline
from llmb_run.gate.judged_runs import JudgedRuns
from llmb_run.gate.rules import Gate, Judged
from llmb_run.gate.verdicts import named_jobs
from llmb_run.report.build import build_report
from llmb_run.report.key import with_qualifiers
from llmb_run.report.model import (
    BaselineEntry,
    Comparison,
    Report,
    RunRequest,
    Series,
    Statistic,
    Verdict,
    fields_of,
)
from llmb_run.report.selection import RunSelection

DEFAULT_THRESHOLD = 0.95


@dataclass(frozen=True)
class GateSettings:
    """How strict the gate is."""

    threshold: float = DEFAULT_THRESHOLD
    # Pool every run since the baseline instead of judging the latest batch.
    all_runs: bool = False
    # A configuration fails unless it has a run since the baseline that is at most this old.
    max_age_s: int | None = None

    def __post_init__(self) -> None:
        if not 0.01 <= self.threshold <= 10:
            raise UserError(
                f"The threshold must be a ratio from 0.01 to 10, not {self.threshold:g}."
            )

    @classmethod
    def parse(
        cls, threshold: float, all_runs: bool, max_age: timedelta | str | None
    ) -> "GateSettings":
        """Read the flags, so that a bad --max-age is refused before any run is loaded."""
        max_age_s = None if max_age is None else duration_flag("--max-age", max_age)
        return cls(threshold, all_runs, max_age_s)


def compare(
    selection: RunSelection, against: Path | Report, settings: GateSettings, warn: Warn
) -> Comparison:
    """Judge the selected runs against a baseline file, an archive or a report.

    The selection's filter applies to the baseline's configurations too.
    """
    threshold = settings.threshold
    chosen = selection.chosen
    baseline = load_baseline(against, warn, chosen)
    references = [item for item in baseline.configurations if chosen.admits(item.identity)]
    if not references:
        name = against if isinstance(against, Path) else "the baseline"
        raise UserError(f"No configuration of {name} matches the filters. Loosen them.")
    if selection.records.runs and not selection.runs:
        warn("No run matches the filters. `llmb-run jobs --json` shows each run's tag and batch.")

    runs = JudgedRuns(selection, baseline, references, settings.all_runs)
    judged = list(Gate(runs, threshold, settings.max_age_s).judge(references))
    subjects = with_qualifiers([item.subject for item in judged])
    verdicts = [
        replace(item.verdict, qualifiers=subject.qualifiers)
        for item, subject in zip(judged, subjects, strict=True)
    ]
    report = replace(_report(selection, runs, judged), before=_baseline_entries(references))
    for warning in _warnings(runs, report, verdicts):
        warn(warning)
    return Comparison(verdicts, threshold, report)


def _report(selection: RunSelection, runs: JudgedRuns, judged: Sequence[Judged]) -> Report:
    """Return the report of the judged runs, listing earlier runs and their faults separately."""
    shown = {run for item in judged for run, _ in item.shown}
    shown.update(run for group in runs.unmatched for run, _ in group.runs)
    relevant = [run for run in selection.runs if runs.is_current(run) or runs.is_own(run)]
    earlier = [run for run in relevant if run.fault is None and run not in shown]
    findings = (finding for run in earlier for finding in runs.retests.findings(run))
    return replace(
        build_report([run for run in relevant if run.fault or run in shown], runs.retests),
        earlier_job_ids=[run.record.job_id for run in earlier if runs.is_current(run)],
        earlier_findings=[finding for finding in findings if finding.severity == "fail"],
    )


def _warnings(runs: JudgedRuns, report: Report, verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Yield the verdicts' warnings, and one for all the work that got no verdict."""
    if runs.abandoned:
        jobs = named_jobs(runs.abandoned)
        yield f"Cancelled work that is not in the baseline was not judged: {jobs}"
    if names := [f"job {run.record.job_id} ({run.label})" for run in runs.never_measured()]:
        yield f"Not judged because it completed with no result: {first_few(names)}"
    yield from dict.fromkeys(text for verdict in verdicts for text in verdict.warnings)
    with_verdict = {job_id for verdict in verdicts for job_id in verdict.job_ids}
    unmatched = {group.configuration.run_ids[-1] for group in runs.unmatched}
    for item in report.configurations:
        if item.run_ids[-1] in unmatched and item.job_ids[-1] not in with_verdict:
            yield f"Not judged because it is not in the baseline: {item.label}"


def _baseline_entries(references: Sequence[Reference]) -> list[BaselineEntry]:
    """Return the baseline's values for display. A measurement needs a unit and a direction."""
    setups = with_qualifiers([reference.setup for reference in references])
    return [
        BaselineEntry(
            **fields_of(setup, RunRequest),
            run_count=len(reference.run_ids),
            metrics={name: _statistic(item) for name, item in reference.metrics.items()},
            measurements=[
                Series(**dict(item))
                for item in reference.measurements
                if item.unit is not None and item.better
            ],
        )
        for reference, setup in zip(references, setups, strict=True)
    ]


def _statistic(value: MeasurementReference) -> Statistic:
    return Statistic(value.mean, value.stdev, value.ci95, value.n)
