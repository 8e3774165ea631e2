"""A report and its verdicts as rows and sentences, which every format then lays out."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import place_of, title_of
from llmb_run.contract.records.node_checks import exclusion, is_about_speed
from llmb_run.gate.metrics import describe_measurement
from llmb_run.gate.verdicts import first_few
from llmb_run.report.model import (
    BaselineEntry,
    Comparison,
    Configuration,
    JobFinding,
    LeftOutRun,
    MetricVerdict,
    Report,
    Series,
    Statistic,
    Verdict,
)


@dataclass(frozen=True)
class Table:
    """Rows of text under a header."""

    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Overview:
    """One measurement of a configuration, over all the places where it was made."""

    title: str
    # The best first.
    series: list[Series]

    @property
    def worst(self) -> Series:
        return self.series[-1]

    @property
    def worst_place(self) -> str:
        """Where the worst value was measured. Empty if several places all have the same."""
        if len(self.series) > 1 and self.series[0].mean == self.worst.mean:
            return ""
        return place_of(self.worst.labels)

    @property
    def median(self) -> float:
        return statistics.median(series.mean for series in self.series)


def overviews(configuration: Configuration | BaselineEntry) -> list[Overview]:
    """A configuration's measurements, with the nodes and devices of each taken together."""
    groups = grouped(
        configuration.measurements,
        lambda series: (title_of(series.name, series.labels), series.unit, series.better),
    )
    return [
        Overview(
            title_of(group[0].name, group[0].labels),
            sorted(group, key=lambda series: series.mean, reverse=group[0].better == "higher"),
        )
        for group in groups
    ]


def number(value: float | None) -> str:
    """A figure with about four digits."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def caption(text: str) -> str:
    """Text that fits in a chart's legend."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return printable if len(printable) <= 56 else printable[:55] + "…"


def configuration_table(report: Report) -> Table:
    """A row for each configuration, with its means."""
    header = ["CONFIGURATION", "RUNS", "S/STEP", "TOKENS/S", "TFLOPS/DEVICE", "SPREAD", "95% CI"]
    header += ["MFU", "MEMORY", "SCALING", "NOTE"]
    return Table(header, [_configuration_row(item) for item in report.configurations])


def main_tables(report: Report) -> dict[str, Table]:
    """The configurations by title. Against a baseline, its figures come first and apart."""
    if not report.before:
        return {"Configurations": configuration_table(report)}
    header = ["CONFIGURATION", "RUNS", "S/STEP", "TOKENS/S", "TFLOPS/DEVICE", "MFU", "MEMORY"]
    return {
        "Before: the baseline": Table(header, list(map(_baseline_row, report.before))),
        "After: the judged runs": configuration_table(report),
    }


def measurement_table(configurations: Sequence[Configuration | BaselineEntry]) -> Table:
    """A row for each measurement of each configuration, with its worst place."""
    header = ["CONFIGURATION", "MEASUREMENT", "UNIT", "BETTER", "MEDIAN", "BEST", "WORST"]
    rows = [
        [
            configuration.label,
            overview.title,
            overview.worst.unit,
            overview.worst.better,
            number(overview.median),
            number(overview.series[0].mean),
            number(overview.worst.mean),
            overview.worst_place or "-",
        ]
        for configuration in configurations
        for overview in overviews(configuration)
    ]
    return Table([*header, "WORST ON"], rows)


def breakdown_table(configurations: Sequence[Configuration]) -> Table:
    """A row for each configuration that has a breakdown, with each part's share of the step."""
    header = ["CONFIGURATION", "DATA", "COMPUTE", "COMMUNICATION", "OPTIMIZER", "BOUND BY"]
    rows = [
        [item.label, *map(_percent, item.step_breakdown_s.shares().values()), item.bound_by or "-"]
        for item in configurations
        if item.step_breakdown_s
    ]
    return Table(header, rows)


def further_tables(report: Report) -> dict[str, Table]:
    """The tables that follow the configurations, by title. Empty ones are left out."""
    current_title = "Measurements after" if report.before else "Measurements"
    tables = {
        "Where the step goes": breakdown_table(report.configurations),
        "Measurements before": measurement_table(report.before),
        current_title: measurement_table(report.configurations),
        "Invalid runs, in no average": _left_out_table(report.invalid),
        "Runs with no result yet": _left_out_table(report.unfinished),
    }
    return {title: table for title, table in tables.items() if table.rows}


def verdict_table(verdicts: Sequence[Verdict]) -> Table:
    """A row for each verdict, with the figures of its worst metric."""
    header = ["CONFIGURATION", "VERDICT", "METRIC", "BASELINE", "CURRENT", "RATIO", "95% CI"]
    rows = [
        [
            verdict.label,
            verdict.verdict.upper(),
            verdict.metric or "-",
            number(verdict.baseline),
            number(verdict.current),
            "-" if verdict.ratio is None else f"{verdict.ratio:.3f}",
            "{:.3f}-{:.3f}".format(*verdict.interval) if verdict.interval else "-",
            " ".join((verdict.reason or "").split()),
        ]
        for verdict in verdicts
    ]
    return Table([*header, "REASON"], rows)


def all_notes(report: Report, verdicts: Sequence[Verdict]) -> list[str]:
    """All that goes with a report's tables, the most serious first."""
    notes = [*report_notes(report), *_retest_notes(report), *verdict_notes(verdicts)]
    notes += dict.fromkeys(warning for verdict in verdicts for warning in verdict.warnings)
    notes += [
        f"Step spikes in the latest run of {item.label}: {item.step_spikes.describe()}."
        for item in report.configurations
        if item.step_spikes
    ]
    if report.earlier_job_ids:
        notes.append(
            f"{len(report.earlier_job_ids)} earlier run(s) since the baseline are in neither "
            "table. --all-runs pools them with the latest."
        )
    return notes


def report_notes(report: Report) -> list[str]:
    """What needs the attention of someone accepting the cluster, the most serious first."""
    notes = _open_finding_notes(report)
    if excluded := exclusion(_open(report.findings)):
        name, flag = excluded
        notes.append(f"Leave the {name.lower()} out with {flag}")
    named = {node for finding in report.findings for node in finding.nodes}
    if slow := [item for item in report.node_speeds if item.is_slow and item.node not in named]:
        listed = first_few(
            [f"{item.node} at {item.speed:.0%} in {item.jobs} job(s)" for item in slow]
        )
        notes.append(f"Slower than other nodes in the same work: {listed}. Test with `accept`.")
    if invalid := [run for run in report.invalid if run.retested_by is None]:
        notes.append(f"{len(invalid)} run(s) gave no valid result.")
    for item in report.configurations:
        if item.outliers:
            job_ids = first_few([str(job_id) for job_id in item.outliers])
            notes.append(f"Outlier among the repeats of {item.label}: job {job_ids}.")
    return notes


def verdict_notes(verdicts: Sequence[Verdict]) -> list[str]:
    """What the table of verdicts has no room for, apart from the findings."""
    notes = []
    for verdict in verdicts:
        for outcome, words in (("fail", "Below the baseline"), ("inconclusive", "Inconclusive")):
            names = [_name(metric) for metric in verdict.metrics if metric.verdict == outcome]
            if names and names != [_name(verdict)]:
                notes.append(f"{words} in {verdict.label}: {first_few(names)}.")
        if verdict.not_judged:
            names_text = first_few(verdict.not_judged)
            notes.append(f"Not judged in {verdict.label}, for want of a reference: {names_text}.")
    changes = dict.fromkeys(change for verdict in verdicts for change in verdict.changes)
    return notes + [f"Changed since the baseline: {change}" for change in changes]


def gate_notes(comparison: Comparison) -> list[str]:
    """All that goes with the verdicts when the report's tables are not beside them."""
    report = comparison.report
    return [
        *_open_finding_notes(report),
        *_retest_notes(report),
        *verdict_notes(comparison.verdicts),
        *_exclusion_notes([*report.findings, *_findings_of(comparison.verdicts)]),
    ]


def case_notes(verdict: Verdict) -> list[str]:
    """All that goes with one verdict when it stands alone."""
    return [
        *_finding_notes(_open(verdict.findings)),
        *verdict_notes([verdict]),
        *_exclusion_notes(verdict.findings),
        *verdict.warnings,
    ]


def _findings_of(verdicts: Sequence[Verdict]) -> list[JobFinding]:
    return [finding for verdict in verdicts for finding in verdict.findings]


def _exclusion_notes(findings: Sequence[JobFinding]) -> list[str]:
    excluded = exclusion(_open(findings))
    return [": ".join(excluded)] if excluded else []


def _open_finding_notes(report: Report) -> list[str]:
    """Those of the report's runs, and then the last that earlier runs had in each other place."""
    findings = _open(report.findings_of_runs)
    places = {(finding.check, *finding.nodes) for finding in findings}
    earlier = {(item.check, *item.nodes): item for item in _open(report.earlier_findings)}
    notes = _finding_notes(findings)
    for place, finding in earlier.items():
        if place not in places:
            text = finding.describe(finding.job_id).removeprefix("FAIL: ")
            notes.append(f"Found earlier, and not tested since: {text}")
    return notes


def _retest_notes(report: Report) -> list[str]:
    """A line for each place that had a fault and has since passed, and one for the jobs."""
    last_faults = {
        (" - ".join(finding.nodes) or finding.part, finding.check): finding
        for finding in report.findings
        if finding.retested_by
    }
    notes = [
        f"Retested: {place} failed {check} in job {finding.job_id}, and passed when retested in "
        f"job {finding.retested_by}."
        for (place, check), finding in last_faults.items()
    ]
    jobs = [f"{run.job_id} (by {run.retested_by})" for run in report.invalid if run.retested_by]
    if jobs:
        notes.append(f"Failed, then retested and passed: job {first_few(jobs[::-1])}.")
    return notes


def _open(findings: Sequence[JobFinding]) -> list[JobFinding]:
    return [finding for finding in findings if finding.retested_by is None]


def _baseline_row(entry: BaselineEntry) -> list[str]:
    means = {metric: statistic.mean for metric, statistic in entry.metrics.items()}
    return [
        entry.label,
        str(entry.run_count or "-"),
        number(means.get("step_time_s")),
        number(means.get("tokens_per_s")),
        number(means.get("tflops_per_device")),
        _percent(means.get("mfu")),
        _gigabytes(means.get("peak_memory_gb")),
    ]


def _configuration_row(configuration: Configuration) -> list[str]:
    spread = interval = "-"
    throughput = configuration.throughput
    if throughput and throughput.mean and throughput.stdev is not None and throughput.ci95:
        spread = _percent(throughput.stdev / throughput.mean)
        interval = f"±{throughput.ci95[1] / throughput.mean - 1:.1%}"
    faults = [finding for finding in configuration.findings if finding.is_open_fault]
    notes = {
        "fault": not all(map(is_about_speed, faults)),
        "slow": any(map(is_about_speed, faults)),
        "retested": any(finding.retested_by for finding in configuration.findings),
        "outlier": bool(configuration.outliers),
        "stand-in": bool(configuration.stand_ins),
    }
    return [
        configuration.label,
        str(len(configuration.run_ids)),
        number(_mean(configuration.step_time_s)),
        number(_mean(configuration.tokens_per_s)),
        number(_mean(configuration.tflops_per_device)),
        spread,
        interval,
        _percent(_mean(configuration.mfu)),
        _gigabytes(_mean(configuration.peak_memory_gb)),
        _percent(configuration.scaling_efficiency),
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def left_out_reason(run: LeftOutRun) -> str:
    """Why a run is in no average, on one line, and which job has retested it."""
    reason = " ".join(run.reason.split())
    return f"{reason} (retested: job {run.retested_by} passed)" if run.retested_by else reason


def _left_out_table(runs: Sequence[LeftOutRun]) -> Table:
    rows = [[run.job_id or "-", run.label, run.state, left_out_reason(run)] for run in runs]
    return Table(["JOB", "CONFIGURATION", "STATE", "REASON"], rows)


def _finding_notes(findings: Sequence[JobFinding]) -> list[str]:
    failing_first = sorted(findings, key=lambda finding: finding.severity != "fail")
    return list(dict.fromkeys(finding.describe(finding.job_id) for finding in failing_first))


def _name(verdict: MetricVerdict) -> str:
    return describe_measurement(str(verdict.metric), verdict.labels)


def _gigabytes(amount: float | None) -> str:
    return f"{amount:.1f} GB" if amount else "-"


def _mean(statistic: Statistic | None) -> float | None:
    return statistic.mean if statistic else None


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
