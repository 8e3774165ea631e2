"""The tables of a report."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import place_of, title_of
from llmb_run.contract.records.result import TimeBreakdown
from llmb_run.contract.records.slow_parts import is_about_speed
from llmb_run.render.document import Table
from llmb_run.render.text import formatted, number, percent
from llmb_run.report.measurements import GOODPUT, JOB_TIME
from llmb_run.report.metrics import METRICS
from llmb_run.report.model import BaselineEntry, Configuration, LeftOutRun, Report, Series

# Means over runs: those of the install, or those that a baseline stores.
Summary = Configuration | BaselineEntry

# The metrics that have a column, and how each is written.
_SPEEDS = dict.fromkeys(("step_time_s", "tokens_per_s", "tflops_per_device"), number)
_USAGE = {"mfu": percent, "peak_memory_gb": lambda gb: formatted(gb or None, ".1f", " GB")}
_JOB_PARTS = tuple(TimeBreakdown.__dataclass_fields__)


@dataclass(frozen=True)
class Overview:
    """One measurement of a configuration, across all its nodes and devices."""

    title: str
    # Sorted from best to worst.
    series: list[Series]

    @property
    def worst(self) -> Series:
        return self.series[-1]

    @property
    def worst_place(self) -> str:
        """Where the worst value was measured. Empty if several places all have the same value."""
        if len(self.series) > 1 and self.series[0].mean == self.worst.mean:
            return ""
        return place_of(self.worst.labels)

    @property
    def median(self) -> float:
        return statistics.median(series.mean for series in self.series)


def overviews(summary: Summary) -> list[Overview]:
    """Return a configuration's measurements, each combined across nodes and devices."""
    groups = grouped(
        summary.measurements,
        lambda series: (title_of(series.name, series.labels), series.unit, series.better),
    )
    return [
        Overview(
            title_of(group[0].name, group[0].labels),
            sorted(group, key=lambda series: series.mean, reverse=group[0].better == "higher"),
        )
        for group in groups
    ]


def main_tables(report: Report) -> list[Table]:
    """Return the table of configurations, preceded by that of the baseline if there is one."""
    start = ["CONFIGURATION", "RUNS", *(METRICS[name].label.upper() for name in _SPEEDS)]
    usage = [METRICS[name].label.upper() for name in _USAGE]
    header = [*start, "SPREAD", "95% CI", *usage, "SCALING", "NOTE"]
    rows = [_configuration_row(item) for item in report.configurations]
    if not report.before:
        return [Table("Configurations", header, rows, is_main=True)]
    baseline_rows = [
        [entry.label, str(entry.run_count or "-"), *_means(entry, _SPEEDS | _USAGE)]
        for entry in report.before
    ]
    return [
        Table("Before: the baseline", [*start, *usage], baseline_rows),
        Table("After: the judged runs", header, rows),
    ]


def detail_tables(report: Report) -> list[Table]:
    """Return the tables that follow the configurations, leaving out empty ones."""
    current_title = "Measurements after" if report.before else "Measurements"
    tables = [
        _breakdown_table(report.configurations),
        _job_time_table("Job time before", report.before),
        _job_time_table("Job time after" if report.before else "Job time", report.configurations),
        _measurement_table("Measurements before", report.before),
        _measurement_table(current_title, report.configurations),
        _left_out_table("Invalid runs, not counted", report.invalid),
        _left_out_table("Runs with no result yet", report.unfinished),
    ]
    return [table for table in tables if table.rows]


def left_out_reason(run: LeftOutRun) -> str:
    """Return one line on why a run is not counted, and on which job retested it."""
    reason = " ".join(run.reason.split())
    return f"{reason} (retested: job {run.retested_by} passed)" if run.retested_by else reason


def _means(summary: Summary, columns: Mapping[str, Callable[[float | None], str]]) -> list[str]:
    means = {name: statistic.mean for name, statistic in summary.metrics.items()}
    return [as_text(means.get(name)) for name, as_text in columns.items()]


def _configuration_row(configuration: Configuration) -> list[str]:
    spread = interval = "-"
    throughput = configuration.throughput
    if throughput and throughput.mean and throughput.stdev is not None and throughput.ci95:
        spread = percent(throughput.stdev / throughput.mean)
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
        *_means(configuration, _SPEEDS),
        spread,
        interval,
        *_means(configuration, _USAGE),
        percent(configuration.scaling_efficiency),
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def _breakdown_table(configurations: Sequence[Configuration]) -> Table:
    header = ["CONFIGURATION", "DATA", "COMPUTE", "COMMUNICATION", "OPTIMIZER", "BOUND BY"]
    rows = [
        [item.label, *map(percent, item.step_breakdown_s.shares().values()), item.bound_by or "-"]
        for item in configurations
        if item.step_breakdown_s
    ]
    return Table("Step time breakdown", header, rows)


def _job_time_table(title: str, summaries: Sequence[Summary]) -> Table:
    """Every training run has these measurements, so they get one row and not nine."""
    rows = []
    for summary in summaries:
        means = {
            series.labels.get("part", GOODPUT): series.mean
            for series in summary.measurements
            if _is_job_time(series)
        }
        if means:
            seconds = [formatted(means.get(part), ",.1f", " s") for part in _JOB_PARTS]
            rows.append([summary.label, percent(means.get(GOODPUT)), *seconds])
    return Table(title, ["CONFIGURATION", "GOODPUT", *map(str.upper, _JOB_PARTS)], rows)


def _is_job_time(series: Series) -> bool:
    if series.name == JOB_TIME:
        return series.labels.get("part") in _JOB_PARTS
    return series.name == GOODPUT and series.unit == "share"


def _measurement_table(title: str, summaries: Sequence[Summary]) -> Table:
    header = ["CONFIGURATION", "MEASUREMENT", "UNIT", "BETTER", "MEDIAN", "BEST", "WORST"]
    rows = [
        [
            summary.label,
            overview.title,
            overview.worst.unit,
            overview.worst.better,
            *map(number, (overview.median, overview.series[0].mean, overview.worst.mean)),
            overview.worst_place or "-",
        ]
        for summary in summaries
        for overview in overviews(summary)
        if not _is_job_time(overview.worst)
    ]
    return Table(title, [*header, "WORST ON"], rows)


def _left_out_table(title: str, runs: Sequence[LeftOutRun]) -> Table:
    rows = [[run.job_id or "-", run.label, run.state, left_out_reason(run)] for run in runs]
    return Table(title, ["JOB", "CONFIGURATION", "STATE", "REASON"], rows)
